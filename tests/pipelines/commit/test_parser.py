"""`_parser.py` reads a dataset with TensorFlow alone, and every write keeps it current."""

import os
import pickle
import py_compile
import runpy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import seqcodecs
import seqrecords
from readers.storage.snapshot import short_digest
from seqcodecs import Error
from seqcodecs.plan import Type
from seqrecords.commands import clean, describe, verify
from seqrecords.commit.parser import parser_source
from tests.helpers.converting import convert, files, ids, rows, tree
from tests.helpers.strategies import tables
from tests.helpers.training import as_list, joined
from tests.pipelines.commit.test_races import check_folder
from tests.services.stores.marks import quick_remote_stores
from tests.services.stores.proxy import Proxy

GOLDEN = Path(__file__).parents[2] / "golden"
HOSTILE = ['"]\nraise SystemExit("run")#', "'''\"\"\"\\", "{x} %s \x1b[31m\r", "日本\u2028", "a/b:0", "tf", " "]
SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}

COLLEAGUE = """
import importlib, pickle, sys
sys.modules.update(dict.fromkeys(["readers", "seqcodecs", "pipelines", "seqrecords", "pyarrow"]))
sys.path.insert(0, "")
import tensorflow as tf
found = {}
for folder in sys.argv[1:]:
    parser = importlib.import_module(folder.replace("/", ".") + "._parser")
    (batch,) = parser.dataset(folder, 100_000)
    found[folder] = {key: v.numpy().tolist() if isinstance(v, tf.Tensor) else v.to_list() for key, v in batch.items()}
with open("found.pickle", "wb") as file:
    pickle.dump(found, file)
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dataset(folder, *arguments, **options):
    return runpy.run_path(f"{folder}/_parser.py")["dataset"](folder, *arguments, **options)


def column(batches, key):
    return joined(as_list(batch[key]) for batch in batches)


def for_each(function, values):
    return [for_each(function, value) for value in values] if isinstance(values, list) else function(values)


def assert_has_the_values(found, folder):
    """Compares the lists of a parsed batch with what seqrecords reads. Doubles are compared by their bits."""
    data = seqrecords.load(folder)
    for leaf in data.spec.plan.leaves:
        key, values = leaf.name, found[leaf.name]
        if leaf.type is Type.DECIMAL and leaf.arrow.scale > 0:  # Only its digits are exact.
            digits = joined(found[f"{key}#exact"])
            assert len(digits) == len(flatten(values))
            assert np.allclose(flatten(values), np.float32([float(text) for text in digits]), atol=1e-37, rtol=1e-6)
            continue
        (batch,) = seqrecords.load(folder, columns=[key]).batches(len(data))
        expected = as_list(batch[key])
        if not leaf.depth and f"{key}.null0" in batch:
            expected = [[] if null else [value] for value, null in zip(expected, batch[f"{key}.null0"], strict=True)]
        stored = {
            Type.DOUBLE: lambda value: np.float64(value).tobytes(),
            Type.FLOAT: repr,
            Type.BYTES: bytes,
        }.get(leaf.type, lambda value: int(value) % 2**64)
        assert for_each(stored, values) == for_each(stored, expected), key


def flatten(values):
    return joined(map(flatten, values)) if isinstance(values, list) else [values]


@pytest.mark.integration
def test_a_moved_folder_gives_every_golden_table_where_there_is_only_tensorflow():
    for flags in GOLDEN.glob("*/flags.txt"):
        folder = shutil.copytree(flags.parent / "records", f"written/{flags.parent.name}")
        assert clean.main([folder, "--quiet"]) == 0
    hostile = pa.table({name: [[[0.1, 0.2]], []] for name in HOSTILE} | {f"{name}!": [0.1, None] for name in HOSTILE})
    convert(hostile, "written/hostile")
    convert(hostile, "written/hostile_example", record="example")
    os.rename("written", "moved")
    folders = sorted(str(spec.parent) for spec in Path("moved").rglob("_spec.json"))
    assert {"moved/nested", "moved/zlib", "moved/splits/eval", "moved/hostile"} < set(folders)
    done = subprocess.run([sys.executable, "-I", "-c", COLLEAGUE, *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "AutoGraph" not in done.stderr
    found = pickle.loads(Path("found.pickle").read_bytes())
    for folder in folders:
        assert_has_the_values(found[folder], folder)


@pytest.mark.integration
@settings(max_examples=15)
@given(table=tables(min_rows=1), layout=st.sampled_from(["default", "example", "sequence"]))
def test_any_table_is_parsed(table, layout, tmp_path_factory):
    leaves = seqrecords.load(table).spec.plan.leaves
    too_large = {leaf.column for leaf in leaves if leaf.type is Type.DECIMAL and leaf.arrow.scale <= 0}
    table = table.drop_columns(list(too_large)).append_column("row", pa.array(range(len(table))))
    lists = sorted({leaf.column for leaf in leaves if leaf.depth == 1} - too_large)
    folder = tmp_path_factory.mktemp("any")
    convert(table, folder, **{"example": {"record": "example"}, "sequence": {"sequence": lists}}.get(layout, {}))
    (batch,) = dataset(folder, len(table))
    assert_has_the_values({key: as_list(value) for key, value in batch.items()}, folder)


def test_each_shard_has_its_own_compression_and_only_listed_shards_are_read():
    for start, compression in enumerate(["gzip", "none", "zlib"]):
        convert(rows(4 * start, 4 * start + 4), "out", mode="append", compression=compression, partition_by="day")
    shutil.copy(next(Path("out").rglob("*.tfrecord")), "out/part-stray.tfrecord")
    batches = dataset(Path("out"), 5)
    assert (len(batches), column(batches, "id")) == (3, ids("out"))


def test_a_seed_mixes_the_shards_anew_in_each_loop():
    convert(rows(0, 400), "out", shards=4)
    batches = dataset("out", 40, seed=0, columns=["id"])
    first, second = column(batches, "id"), column(batches, "id")
    assert sorted(first) == sorted(second) == list(range(400))
    assert {row // 100 for row in first[:40]} == {0, 1, 2, 3}
    assert second != first == column(dataset("out", 40, 0), "id") != column(dataset("out", 40, 1), "id")


@pytest.mark.filterwarnings("ignore:.*empty dataset")
@pytest.mark.parametrize("seed", [None, 0])
def test_no_rows_give_no_batches(seed):
    convert(rows(0, 0), "out")
    assert list(dataset("out", 4, seed)) == []


def test_a_truncated_shard_is_an_error_that_names_it():
    convert(rows(0, 4), "out")
    (shard,) = Path("out").glob("part-*")
    os.truncate(shard, 16 + int.from_bytes(shard.read_bytes()[:8], "little") + 3)
    with pytest.raises(tf.errors.OpError, match=f"{shard.name} has fewer records"):
        list(dataset("out", 4))


def test_ids_that_are_decimals_stay_distinct():
    users = [2**63 - 1, 2**63 - 2, -(2**63)]
    decimals = {"user": users, "hash": [0, 1, 10**30]}
    convert(pa.table({name: pa.array(map(Decimal, v), pa.decimal128(38, 0)) for name, v in decimals.items()}), "out")
    (batch,) = dataset("out", 3, columns=["user"])
    assert (sorted(batch), as_list(batch["user"])) == (["user", "user#exact"], users)
    for _ in range(3):  # Each graph may run its ops in another order.
        with pytest.raises(tf.errors.InvalidArgumentError, match="column hash: a value does not fit int64"):
            list(dataset("out", 3))
    parse = runpy.run_path("out/_parser.py")["parse"]
    (records,) = tf.data.TFRecordDataset(list(map(str, Path("out").glob("part-*")))).batch(3)
    assert as_list(parse(records, columns=["user"])["user"]) == users


def test_a_deep_list_has_no_key_for_its_lengths():
    convert(pa.table({"deep": [[[[1], [2, 3]]], [[], [[4]]]]}), "out")
    assert list(next(iter(dataset("out", 2)))) == ["deep"]


def test_the_text_depends_only_on_the_parse_spec_and_is_what_describe_prints(capsys):
    convert(rows(0, 4), "a")
    written = os.stat("a/_parser.py")
    convert(rows(4, 8), "a", mode="append")
    assert os.stat("a/_parser.py").st_ino == written.st_ino
    convert(rows(10, 30), "b", compression="gzip", partition_by="day", **SPLIT)
    assert describe.main(["a", "--format", "python"]) == 0
    assert {path.read_text() for path in Path().rglob("_parser.py")} == {capsys.readouterr().out}


def test_it_follows_a_widened_spec_and_an_outdated_one_refuses():
    convert(pa.table({"x": [[1, 2]], "steps": [[[1], [2]]]}), "out")
    outdated = runpy.run_path("out/_parser.py")
    assert dataset("out", 1).element_spec["steps"] == tf.TensorSpec([None, 2, 1], tf.int64)
    spec = convert(pa.table({"x": [[3]], "steps": [[[3]]], "y": [0.1]}), "out", mode="append", widen=True)
    assert [column(dataset("out", 2), key) for key in ("x", "y")] == [[[1, 2], [3]], [[], [0.1]]]
    with pytest.raises(ValueError, match="has other features than this parser"):
        outdated["dataset"]("out", 2)
    records = seqcodecs.encode(seqrecords.load("out").to_arrow(), spec)
    with pytest.raises(tf.errors.InvalidArgumentError, match="column steps: a list lacks the length 2"):
        outdated["parse"](records, columns=["steps"])


def test_an_older_dataset_gets_it_at_its_next_write():
    shutil.copytree(GOLDEN / "appends/plain", "out")
    before = tree("out")
    convert(rows(100, 104), "out", mode="ignore")
    assert tree("out") == before
    convert(rows(100, 104), "out", mode="append")
    assert column(dataset("out", 7), "id") == ids("out")


def test_only_the_current_splits_have_one(store):
    for options, paths in [
        ({}, ["_parser.py"]),
        (SPLIT, ["eval/_parser.py", "train/_parser.py"]),
        ({}, ["_parser.py"]),
    ]:
        convert(rows(0, 20), store, mode="overwrite", **options)
        assert [path for path in files(store) if "_parser" in path] == paths


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("left", ["another release's", "empty", "cut short"])
def test_a_file_of_seqrecords_is_replaced(left):
    spec = convert(rows(0, 4), "out")
    texts = {"empty": "", "cut short": parser_source(spec)[:500] + "\0" * 9}
    Path("out/_parser.py").write_text(texts.get(left, f"# Digest: {short_digest(b'old')}\nold"))
    assert clean.main(["out"]) == 0
    check_folder("out")


@pytest.mark.parametrize("is_edited", [True, False])
def test_a_users_file_of_that_name_is_never_destroyed(is_edited):
    text = is_edited * parser_source(convert(rows(0, 4), "out")) + "MINE = 1\n"
    Path("out/_parser.py").write_text(text)
    with pytest.warns(UserWarning, match=r"out/_parser\.py is not as seqrecords wrote it"):
        convert(rows(4, 8), "out", mode="append")
    assert clean.main(["out"]) == 0
    with pytest.raises(Error, match=r"did not write, such as _parser\.py"):
        convert(rows(0, 4), "out", mode="overwrite")
    assert (Path("out/_parser.py").read_text(), ids("out"), os.path.exists("out/_SUCCESS")) == (text, [*range(8)], True)


def test_a_folder_whose_parser_was_imported_is_still_read_and_overwritten():
    convert(rows(0, 20), "out", **SPLIT)
    assert os.path.exists(py_compile.compile("out/train/_parser.py"))
    assert verify.main(["out"]) == 0
    for start in (20, 24):
        convert(rows(start, start + 4), "out", mode="overwrite")
    assert ids("out") == [24, 25, 26, 27]


@quick_remote_stores("gcs")
def test_a_slow_writer_does_not_leave_an_older_one(remote_store):
    """The slow writer is cut off as its request arrives, so it cannot mend anything."""
    is_held, has_arrived = threading.Event(), threading.Event()

    def fault(request):
        if is_held.is_set():
            has_arrived.wait()
            return "deny"
        if request.method.startswith("P") and "_parser.py" in request.target:
            is_held.set()
            return "stall"
        return None

    convert(pa.table({"first": [1]}), remote_store)
    with Proxy(remote_store.server.port, fault=fault) as proxy, ThreadPoolExecutor() as pool:
        slow = pool.submit(convert, pa.table({"slow": [1]}), remote_store.through(proxy), mode="overwrite")
        assert is_held.wait(60)
        convert(rows(0, 4), remote_store, mode="overwrite")
        has_arrived.set()
        proxy.release()
        assert "The new data is committed" in str(slow.exception())
    check_folder(remote_store)

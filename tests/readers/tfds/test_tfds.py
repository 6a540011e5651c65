"""Folders that TFDS wrote load as TFDS reads them. tests/golden/tfds/make.py made the folders and the expected rows."""

import json
import pickle
import re
import shutil
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tensorflow as tf

import seqcodecs
import seqrecords
from readers.tensorflow import features, parse
from seqcodecs import Error
from seqrecords.commands import describe, restore, verify
from tests.helpers.tensors import assert_same_batch
from tests.helpers.tfrecords import example, framed
from tests.helpers.training import plain

GOLDEN = Path(__file__).parents[2] / "golden/tfds"
EPISODES = GOLDEN / "episodes"
ENCODED = ("exact", "flag", "grid", "frames")


def as_bytes(value):
    if isinstance(value, dict):
        return {name: as_bytes(child) for name, child in value.items()}
    if isinstance(value, list):
        return [as_bytes(child) for child in value]
    return value.encode() if isinstance(value, str) else value


def rows_of(source, **options):
    """Returns the rows in the form of the expected files, which have the bytes of all strings as Latin-1."""
    rows = as_bytes(seqrecords.load(source, **options).to_arrow().to_pylist())
    return json.loads(json.dumps(rows, default=lambda data: data.decode("latin-1")))


def expected_rows(name, split="train"):
    """Returns the rows that TFDS read, changed where the manual says that seqrecords differs."""
    rows = json.loads((GOLDEN / f"{name}.{split}.json").read_text())

    def as_structs(columns, depth=1):  # TFDS gives a sequence of dicts as a dict of lists.
        if not depth:
            return columns
        return [
            as_structs(dict(zip(columns, each, strict=True)), depth - 1) for each in zip(*columns.values(), strict=True)
        ]

    for row in rows:
        if "span" in row:
            row |= {f"span/{key}": value for key, value in row.pop("span").items()}
            row |= {
                name: as_structs(row[name], depth) for name, depth in [("objects", 1), ("versions", 1), ("lines", 2)]
            }
        if row.get("maybe") == -(2**31):  # TFDS's value for a missing feature.
            row |= {"maybe": None, "maybe_pair": None}
    return rows


def copy(source, tmp_path, **changes):
    """Copies a folder, and changes fields of its dataset_info.json."""
    folder = Path(shutil.copytree(source, tmp_path / "copy"))
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps(info | changes))
    return folder


def kind(name, **content):
    return {"type": f"tensorflow_datasets.core.features.module.{name}", "content": content}


def tensor(dtype, *shape, **options):
    return kind("Tensor", dtype=dtype, shape=shape, **options)


def sequence(feature, length=None):
    return kind("Sequence", feature=feature, length=length)


def write(folder, top_feature, *rows):
    """Writes a folder by hand, for records that TFDS would not write."""
    splits = [{"name": "all", "shardLengths": [len(rows)]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "x", "splits": splits}))
    (folder / "features.json").write_text(json.dumps(top_feature))
    (folder / "x-all.tfrecord-00000-of-00001").write_bytes(framed(*(example(**row) for row in rows)))
    return folder


@pytest.mark.parametrize(
    ("name", "split"), [("episodes", "train"), ("episodes", "val"), ("kinds", None), ("old", None)]
)
def test_the_rows_are_those_that_tfds_reads(name, split):
    assert rows_of(GOLDEN / name, split=split) == expected_rows(name, split or "train")
    assert "tensorflow_datasets" not in sys.modules


def test_the_layout_between_the_old_and_the_new_one_gives_the_same_spec(tmp_path):
    folder = copy(GOLDEN / "kinds", tmp_path)
    document = json.loads((GOLDEN / "kinds.features-4.5.json").read_text())
    for content in (document["content"], json.dumps(document["content"])):
        (folder / "features.json").write_text(json.dumps(document | {"content": content}))
        assert seqrecords.load(folder).spec.to_json() == seqrecords.load(GOLDEN / "kinds").spec.to_json()


def test_batches_have_the_declared_types_and_shapes():
    (batch,) = seqrecords.load(GOLDEN / "kinds").batches(4)
    expected = {
        "steps.action": ("float32", (4, None, 7)),
        "steps.is_last": ("bool", (4, None)),
        "steps.observation.image": ("object", (4, None)),
        "steps.observation.joints": ("int32", (4, None, 2, 3)),
        "metadata.id": ("int32", (4,)),
        "pair": ("float32", (4, 2, 3)),
        "bytes": ("uint8", (4, 3)),
        "double": ("float64", (4,)),
        "half": ("float16", (4, 2)),
        "huge": ("uint64", (4, 2)),
        "exact": ("float64", (4, None, 2)),
        "frames.depth": ("uint16", (4, None, 2, 2)),
        "flag": ("bool", (4,)),
    }
    assert {key: (str(batch[key].dtype), batch[key].shape) for key in expected} == expected


def test_columns_types_shapes_and_operations_apply():
    rows = expected_rows("kinds")
    data = seqrecords.load(
        GOLDEN / "kinds",
        columns=["steps.action", "metadata.id", "frames.depth"],
        types={"metadata.id": "string", "frames.depth": "int64"},
        shapes={"steps.action": (None, None, 1), "frames.depth": (None, 2, 1, 2), "pair": (2, 3)},
    )
    found = pickle.loads(pickle.dumps(data)).to_arrow().to_pylist()
    for row, expected in zip(found, rows, strict=True):
        assert row["metadata"] == {"id": str(expected["metadata"]["id"])}
        assert row["steps"] == [{"action": [[value] for value in step["action"]]} for step in expected["steps"]]
        assert row["frames"] == [{"depth": [[line] for line in frame["depth"]]} for frame in expected["frames"]]
    train = seqrecords.load(EPISODES, split="train")
    pairs = train.filter(pc.list_value_length(pc.field("steps")) > 1).windows(["steps"], 2, short="drop")
    (batch,) = seqrecords.mix([pairs.shuffle(0), pairs]).batches(8)
    assert batch["steps.action"].shape == (8, 2, 7)
    assert next(iter(seqrecords.load(GOLDEN / "kinds").batches(4, floats="float32")))["exact"].dtype == np.float32


def test_a_saved_spec_reads_the_shards_and_stock_ops_agree():
    names = [name for name in seqrecords.load(GOLDEN / "kinds").schema.names if name not in ENCODED]
    data = seqrecords.load(GOLDEN / "kinds", columns=names)
    spec = seqcodecs.Spec.from_json(seqrecords.load(GOLDEN / "kinds").spec.to_json())
    assert rows_of(GOLDEN / "kinds/*.tfrecord-*", spec=spec) == expected_rows("kinds")
    (records,) = tf.data.TFRecordDataset(sorted(map(str, GOLDEN.glob("kinds/*.tfrecord-*")))).batch(4)
    assert_same_batch(parse(records, spec, columns=names), next(iter(data.batches(4))))
    assert tf.io.parse_example(records, features(spec)[0])["pair"].shape == (4, 6)
    with pytest.raises(Error, match="encoded tensors of exact"):
        parse(records, spec)
    with pytest.raises(Error, match="only for reading"):
        seqcodecs.encode(data.to_arrow(), spec)


def test_a_glob_of_shards_gives_the_stored_keys():
    data = seqrecords.load(EPISODES / "episodes-train*")
    assert len(data) == 9
    assert data.schema.field("steps/is_last").type == pa.list_(pa.int64())


def test_splits_and_folders_are_never_mixed_unasked(tmp_path):
    with pytest.raises(Error, match=f"^{EPISODES} has the splits train, val; choose one with split="):
        seqrecords.load(EPISODES)
    with pytest.raises(Error, match=r"has no split 'train\[:2\]'; its splits are train, val"):
        seqrecords.load(EPISODES, split="train[:2]")
    shutil.copytree(EPISODES, tmp_path / "1.0.0")
    assert len(seqrecords.load(tmp_path, split="val")) == len(seqrecords.load(tmp_path / "1.0.0/*", split="val")) == 3
    (tmp_path / "more").write_bytes(framed(example(id=1)))
    with pytest.raises(Error, match="more cannot be loaded together with the TFDS folder"):
        seqrecords.load(tmp_path, split="val")
    shutil.copytree(EPISODES, tmp_path / "2.0.0")
    with pytest.raises(Error, match="has 2 TFDS folders"):
        seqrecords.load(tmp_path, split="val")


def test_the_counts_need_no_scan_and_show_a_cut_between_records(tmp_path, capsys):
    folder = copy(EPISODES, tmp_path)
    shard = folder / "episodes-train.tfrecord-00001-of-00002"
    shard.write_bytes(shard.read_bytes()[: 16 + int.from_bytes(shard.read_bytes()[:8], "little")])
    data = seqrecords.load(folder, split="train")
    assert len(data) == 9
    assert len(data[:4].to_arrow()) == 4
    with pytest.raises(Error, match=r"00001-of-00002 holds 1 records, and dataset_info\.json says 5"):
        data.to_arrow()
    with pytest.warns(UserWarning, match="skipped 4"):
        assert rows_of(folder, split="train", on_error="skip") == expected_rows("episodes")[:5]
    assert verify.main([str(folder), "--input-split", "train"]) == 1
    assert "dataset_info.json says 5" in capsys.readouterr().out
    shard.unlink()
    with pytest.raises(Error, match="00001-of-00002 is missing"):
        seqrecords.load(folder, split="train")
    assert rows_of(folder, split="val") == expected_rows("episodes", "val")


def test_a_template_names_the_shards_and_stays_in_the_folder(tmp_path):
    def load(template):
        splits = [{"name": "val", "numShards": "2", "filepathTemplate": template}]
        (folder / "dataset_info.json").write_text(json.dumps({"name": "e", "splits": splits}))
        return rows_of(folder)

    folder = copy(EPISODES, tmp_path)
    (folder / "val").mkdir()
    for index, shard in enumerate(sorted(folder.glob("*-val.*"))):
        shutil.copy(shard, tmp_path / f"0000{index}")
        shard.rename(folder / f"val/e.0000{index}.00002")
    assert load("{SPLIT}/{DATASET}.{SHARD_INDEX}.{NUM_SHARDS}") == expected_rows("episodes", "val")
    with pytest.raises(Error, match="missing from the source"):
        load("../{SHARD_INDEX}")
    with pytest.raises(Error, match="not valid: it lacks or misnames"):
        load("{SPLIT.upper}")
    with pytest.raises(Error, match="two shards of val have the path"):
        load("val/e.00000.00002")


@pytest.mark.parametrize("name", ["array_record", "parquet", "riegeli"])
def test_other_file_formats_are_refused_by_name(tmp_path, name):
    with pytest.raises(Error, match=f"in the file format {name}"):
        seqrecords.load(copy(EPISODES, tmp_path / "a", fileFormat=name), split="val")
    both = copy(EPISODES, tmp_path / "b", fileFormat=name, alternativeFileFormats=["tfrecord"])
    assert len(seqrecords.load(both, split="val")) == 3


def test_unknown_features_keep_their_stored_form_and_nothing_is_imported(tmp_path, monkeypatch):
    (tmp_path / "_code").mkdir()
    (tmp_path / "_code/planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path / "_code")
    own = {"type": "planted.Tensor", "content": {"dtype": "bool", "shape": []}}
    steps = sequence(kind("FeaturesDict", own=own, ok=tensor("bool"), two_open=tensor("int8", None)))
    row = {"steps/own": [5, 6, 7], "steps/ok": [1], "steps/two_open": [1, 2], "not_described": 1}
    write(tmp_path, kind("FeaturesDict", steps=steps, absent=own), row)
    expected = {"absent": None, "steps": [{"ok": True}], "steps/own": [5, 6, 7], "steps/two_open": [1, 2]}
    assert rows_of(tmp_path) == [expected]
    (tmp_path / "features.json").unlink()
    assert rows_of(tmp_path) == rows_of(tmp_path / "x-all*")


def test_an_outermost_sequence_gives_a_list_for_each_column(tmp_path):
    write(tmp_path, sequence(kind("FeaturesDict", a=tensor("bool"), b=tensor("int8", 2))), {"a": [1], "b": [2, 3]})
    assert rows_of(tmp_path) == [{"a": [True], "b": [[2, 3]]}]


@pytest.mark.parametrize(
    ("feature", "good", "bad", "message", "in_graph"),
    [
        (tensor("int8", None, 2), {"a": [1, 2]}, {"a": [1]}, r"values do not fill the shape \[N, 2\]", True),
        (tensor("uint8"), {"a": 1}, {"a": 256}, "does not fit the type uint8", True),
        (tensor("int8"), {"a": 1}, {}, "null or missing", True),
        (
            sequence(kind("FeaturesDict", b=tensor("int8"), c=tensor("int8"))),
            {"a/b": [1], "a/c": [1]},
            {"a/b": [1], "a/c": [1, 2]},
            "lengths differ",
            True,
        ),
        *(
            (
                sequence(sequence(tensor("int8"))),
                {"a/ragged_flat_values": [1], "a/ragged_row_lengths_0": [1]},
                {"a/ragged_flat_values": [1], "a/ragged_row_lengths_0": lengths},
                "do not add up",
                True,
            )
            for lengths in ([2], [2, -1], [2**63 - 1, 2**63 - 1, 3])
        ),
        (tensor("int16", encoding="bytes"), {"a": b"12"}, {"a": b"1"}, "not a whole number of int16", False),
        (tensor("int16", encoding="bytes"), {"a": b"12"}, {"a": b"1234"}, "2 values do not fill", False),
        *(
            (tensor("int8", 2, encoding="zlib"), {"a": zlib.compress(b"12")}, {"a": data}, message, False)
            for data, message in [
                (b"12", "not zlib data"),
                (zlib.compress(b"12")[:-2], "cut short"),
                (zlib.compress(bytes(1 << 20)), "more than 2 bytes"),
            ]
        ),
        *(
            (
                tensor("int8", None, None, encoding="bytes"),
                {"a/value": b"12", "a/shape": [1, 2]},
                {"a/value": b"", "a/shape": shape},
                message,
                False,
            )
            for shape, message in [([1, 1], "has 0 values"), ([2**40, 0], "has 0 values"), ([0], "lacks 2 lengths")]
        ),
    ],
)
def test_a_record_that_does_not_fit_its_feature_is_named(tmp_path, feature, good, bad, message, in_graph):
    data = seqrecords.load(write(tmp_path, kind("FeaturesDict", a=feature), good, bad))
    with pytest.raises(Error, match=f"00001, record 1, column a.*{message}"):
        data.to_arrow()
    if in_graph:
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"1, column a.*{message}"):
            parse([example(**good), example(**bad)], data.spec)


def test_compressed_tensors_are_decoded_a_few_rows_at_a_time(tmp_path):
    feature = kind("FeaturesDict", a=tensor("float64", 1 << 15, encoding="zlib"))
    data = seqrecords.load(write(tmp_path, feature, *[{"a": zlib.compress(bytes(1 << 18))}] * 800))
    tracemalloc.start()
    assert sum(len(batch["a"]) for batch in data.batches(4)) == 800
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 << 20  # All rows have 200 MiB.


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"type": 1, "content": {}}',
        json.dumps(kind("FeaturesDict", a=tensor("int8", -2))),
        json.dumps(kind("FeaturesDict", a=tensor("int8", 2**40, 2**40))),
        json.dumps(kind("FeaturesDict", a=kind("Sequence"))),
        '{"type": "tensorflow_datasets.core.features.Sequence", "content": {"feature": ' * 99 + "{}" + "}}" * 99,
    ],
    ids=range(7),
)
def test_an_invalid_features_file_is_named(tmp_path, text):
    (write(tmp_path, {}, {"a": 1}) / "features.json").write_text(text)
    with pytest.raises(Error, match=r"features\.json"):
        seqrecords.load(tmp_path)


def test_the_commands_take_a_split(tmp_path, capsys):
    assert describe.main([str(EPISODES)]) == 2
    assert describe.main([str(EPISODES), "--input-split", "val", "--head", "1"]) == 0
    assert verify.main([str(EPISODES), "--input-split", "val"]) == 0
    output = capsys.readouterr().out
    assert "Example records of TFDS, 3 rows, 2 shards" in output
    assert describe.main([str(EPISODES / "*-val.*")]) == 0
    (share,) = re.findall(r"steps/action .* (\S+%)", capsys.readouterr().out)
    assert re.search(rf"steps\.action +float +\[N, 7\] .* {share}", output)
    assert "All checksums and counts are right: 3 rows" in output
    assert restore.main(["--input", str(GOLDEN / "kinds"), "--input-split", "train", "--output", str(tmp_path)]) == 0
    assert rows_of(tmp_path) == expected_rows("kinds")


def test_a_folder_loads_from_every_store(store):
    for path in EPISODES.iterdir():
        (store / path.name).write(path.read_bytes())
    expected = seqrecords.load(EPISODES, split="val")
    assert plain(seqrecords.load(store, split="val").batches(2)) == plain(expected.batches(2))

"""`describe --history` lists each commit once, truly, and without secrets."""

import hashlib
import os
import re
import shutil
from functools import partial
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from readers.storage.stores.local import LocalClient
from seqcodecs import Error
from seqrecords.commands import describe
from seqrecords.commit import changes
from tests.helpers.converting import contents, convert, history, ids, parquet, rows, tree, upload
from tests.services.stores.marks import quick_stores
from tests.services.stores.servers import SAS, SECRET

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_text(folder, capsys):
    assert describe.main([str(folder), "--history"]) == 0
    return capsys.readouterr().out


def test_each_commit_has_an_entry(capsys):
    source = parquet("in.parquet", rows(0, 8))
    convert([source, f"./{source}"], "out", partition_by="day", shape={"frames": (None, 2)}, keep="7d", note="one\nday")
    convert(rows(8, 12), "out", mode="append")
    convert(rows(12, 13), "out", mode="overwrite-partitions")
    seqrecords.compact_shards("out", shard_size="1MB")
    seqrecords.drop_partitions("out", where="day<b", note="too old")
    entries = history("out")
    assert [(entry["command"], entry["rows_added"], entry["rows_removed"], entry["rows"]) for entry in entries] == [
        ("convert --mode error --partition-by day --shape frames=N,2", 8, 0, 8),
        ("convert --mode append", 4, 0, 12),
        ("convert --mode overwrite-partitions", 1, 6, 7),
        ("compact --shard-size 1000000", 0, 0, 7),
        ("drop 'day<b'", 0, 1, 6),
    ]
    assert [entry["sources"] for entry in entries[:2]] == [[os.path.abspath(source)], ["a table in memory"]]
    digest = hashlib.sha256(Path("out/_spec.json").read_bytes()).hexdigest()
    assert entries[-1]["specs"] == {"": digest}
    text = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", "TIME", as_text("out", capsys))
    assert text.startswith(
        "out: 5 commits\nReplaced shards are kept for 7 days; now kept: 5 shards.\n\n1  TIME  convert"
    )
    assert "  note:     'one\\nday'\n" in text
    assert text.endswith(
        "\n5  TIME  drop 'day<b'\n"
        "  rows:     0 added, 1 removed, 6 in all\n"
        f"  spec:     {digest[:12]}\n"
        f"  release:  {seqrecords.__version__}\n"
        "  note:     too old\n"
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_that_changes_nothing_adds_no_entry():
    convert(rows(0, 4), "out", mode="append", partition_by="day")
    before = history("out")
    for mode in ("ignore", "overwrite-partitions"):
        convert(rows(0, 4), "out", mode=mode, note="again")
    seqrecords.compact_shards("out", note="again")
    seqrecords.drop_partitions("out", where="day=z", note="again")
    with pytest.raises(Error, match="--widen"):
        convert(rows(4, 8).drop_columns("frames"), "out", mode="append")
    assert history("out") == before


def test_the_history_leaves_no_trace_in_the_other_files():
    convert(rows(0, 4), "plain")
    convert(rows(4, 8), "out", note="first")
    for note in ("second", "third"):
        convert(rows(0, 4), "out", mode="overwrite", note=note)
    seqrecords.compact_shards("out", keep="1d")
    assert contents("out") == contents("plain")
    assert [entry["note"] for entry in history("out")] == ["first", "second"]


def test_it_has_no_secrets(remote_store, capsys):
    upload(remote_store / "in.parquet", rows(0, 4))
    convert(remote_store / "in.parquet", output := remote_store / "out")
    transform = partial(lambda table, password: table, password=SECRET)
    convert(remote_store / "in.parquet", output, mode="append", append_id=1, like=output, transform=transform)
    assert [entry["sources"] for entry in history(output)] == [[(remote_store / "in.parquet").shown]] * 2
    texts = b"".join((output / "_log").files().values()).decode() + as_text(output, capsys)
    for secret in (SECRET, SAS["sig"]):
        assert secret not in texts
        assert quote(secret, safe="") not in texts


def test_all_splits_have_one_history():
    convert(rows(0, 20), "out", **SPLIT)
    os.symlink("out/train", "alias")
    (entry,) = history("out")
    assert (entry["rows"], list(entry["specs"])) == (20, ["eval", "train"])
    assert history("out/train") == history("alias") == [entry]


def test_a_dataset_without_a_history_says_so_and_starts_one(capsys):
    convert(rows(0, 4), "out")
    shutil.rmtree("out/_log")
    assert "that kept no history" in as_text("out", capsys)
    convert(rows(4, 6), "out", mode="append")
    assert [(entry["rows_added"], entry["rows"]) for entry in history("out")] == [(2, 6)]


DAMAGE = {
    "empty": lambda text: "",
    "cut": lambda text: text[:100],
    "a list": lambda text: "[]",
    "text for a count": lambda text: text.replace('"rows":4', '"rows":"4"'),
    "a list for the kept shards": lambda text: re.sub(r'"kept":{[^}]*}', '"kept":[]', text),
    "a later format": lambda text: text.replace('{"format_version":1', '{"format_version":2'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_log_that_cannot_be_read_is_named_and_nothing_is_removed(damage):
    convert(rows(0, 4), "out", keep="1d")
    convert(rows(4, 8), "out", mode="overwrite")
    file = min(Path("out/_log").iterdir())
    file.write_text(DAMAGE[damage](file.read_text()))
    before = tree("out")
    for command in (partial(ids, "out"), partial(convert, rows(8, 12), "out", mode="overwrite")):
        with pytest.raises(Error, match=f"{file} (is damaged; .* remove out/_log|has a newer format)"):
            command()
    assert tree("out") == before
    shutil.rmtree("out/_log")
    assert convert(rows(8, 12), "out", mode="append").rows == 8


@pytest.mark.parametrize("layout", [{}, SPLIT], ids=["whole", "split"])
@quick_stores("local", "gcs")
def test_load_opens_a_version_while_its_shards_are_there(layout, store):
    convert(rows(0, 8), store, partition_by="day", **layout)
    convert(rows(8, 16), store, mode="append", keep="1d", **layout)
    part = store / "train" if layout else store
    before = ids(part)
    convert(rows(8, 16), store, mode="append", append_id=1, **layout)
    convert(pa.table({"id": [-1, -2]}), store, mode="overwrite", **layout)
    assert [len(ids(store, version=version)) for version in (1, 2, 3, 4)] == [8, 16, 24, 2]
    assert ids(part, version=2) == ids(store, version=2, split="train" if layout else None) == before
    assert sorted(ids(store, version=1, where=pc.field("day") == "b")) == [1, 3, 5, 7]
    seqrecords.compact_shards(store, keep=0)
    for version, message in [(1, "which a later write removed"), (5, "has no version 5"), (0, "at least 1")]:
        with pytest.raises(Error, match=message):
            seqrecords.load(store, version=version)


def test_old_snapshots_expire_but_keep_their_entries(monkeypatch):
    def append(*numbers, **options):
        for number in numbers:
            convert(rows(4 * number, 4 * number + 4), "out", mode="append", **options)
            with pytest.raises(Error, match="the same rows"):  # That adds two files to the log, but no version.
                convert(rows(0, 4), "out", mode="append")

    monkeypatch.setattr(changes, "_WHOLE_FILES", 6)
    append(*range(6), keep="1d")
    assert [len(ids("out", version=version)) for version in range(1, 7)] == [4, 8, 12, 16, 20, 24]
    append(6, keep=0)
    assert [len(ids("out", version=version)) for version in (5, 6, 7)] == [20, 24, 28]
    with pytest.raises(Error, match="version 4 of out has expired"):
        seqrecords.load("out", version=4)
    assert [entry["rows"] for entry in history("out")] == list(range(4, 32, 4))
    assert sum('"state"' in file.read_text() for file in Path("out/_log").iterdir()) == 8


def test_a_store_that_lists_in_no_order_still_gives_the_newest_commit(monkeypatch):
    for number in range(12):
        convert(rows(4 * number, 4 * number + 4), "out", mode="append")
    os.remove("out/_spec.json")
    monkeypatch.setattr(LocalClient, "first_files", lambda _, path, count: sorted(os.listdir(path))[::-1][:count])
    assert len(ids("out")) == 48


@pytest.mark.parametrize("path", ["in.parquet", "nothing", "."])
def test_only_a_converted_dataset_has_a_history(path, capsys):
    parquet("in.parquet", rows(0, 4))
    assert describe.main([path, "--history"]) == 1
    assert "is not the folder of a converted dataset" in capsys.readouterr().err

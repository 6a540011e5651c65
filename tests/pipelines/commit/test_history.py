"""`describe --history` lists each commit once, truly, and without secrets."""

import hashlib
import json
import os
import re
from functools import partial
from pathlib import Path
from urllib.parse import quote

import pytest

import pipelines
from pipelines import describe
from seqcodecs import Error
from tests.helpers.converting import convert, history, ids, parquet, rows, tree, upload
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
    pipelines.compact_shards("out", shard_size="1MB")
    pipelines.drop_partitions("out", where="day<b", note="too old")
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
    assert text.startswith("out: 5 commits\nReplaced shards are kept for 7 days; now kept: 5 shards.\n\nTIME  convert")
    assert "  note:     'one\\nday'\n" in text
    assert text.endswith(
        "\nTIME  drop 'day<b'\n"
        "  rows:     0 added, 1 removed, 6 in all\n"
        f"  spec:     {digest[:12]}\n"
        f"  version:  {pipelines.__version__}\n"
        "  note:     too old\n"
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_that_changes_nothing_adds_no_entry():
    convert(rows(0, 4), "out", mode="append", partition_by="day")
    before = Path("out/_history.json").read_bytes()
    for mode in ("append", "ignore", "overwrite-partitions"):
        convert(rows(0, 4), "out", mode=mode, note="again")
    pipelines.compact_shards("out", note="again")
    pipelines.drop_partitions("out", where="day=z", note="again")
    with pytest.raises(Error, match="--widen"):
        convert(rows(4, 8).drop_columns("frames"), "out", mode="append")
    assert Path("out/_history.json").read_bytes() == before


def test_the_history_leaves_no_trace_in_the_other_files():
    convert(rows(0, 4), "plain")
    convert(rows(4, 8), "out", note="first")
    for note in ("second", "third"):
        convert(rows(0, 4), "out", mode="overwrite", note=note)
    pipelines.compact_shards("out", keep="1d")
    assert tree("out") == tree("plain")
    assert [entry["note"] for entry in history("out")] == ["first", "second"]


def test_it_has_no_secrets(remote_store, capsys):
    upload(remote_store / "in.parquet", rows(0, 4))
    convert(remote_store / "in.parquet", output := remote_store / "out")
    transform = partial(lambda table, password: table, password=SECRET)
    convert(remote_store / "in.parquet", output, mode="append", like=output, transform=transform)
    assert [entry["sources"] for entry in history(output)] == [[(remote_store / "in.parquet").shown]] * 2
    texts = (output / "_history.json").read().decode() + as_text(output, capsys)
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
    os.remove("out/_history.json")
    assert "that kept no history" in as_text("out", capsys)
    convert(rows(4, 6), "out", mode="append")
    assert [(entry["rows_added"], entry["rows"]) for entry in history("out")] == [(2, 6)]


DAMAGE = {
    "empty": lambda text: "",
    "cut": lambda text: text[:100],
    "a list": lambda text: "[]",
    "text for a count": lambda text: text.replace('"rows": 4', '"rows": "4"'),
    "a list for the specs": lambda text: re.sub(r'"specs": {[^}]*}', '"specs": []', text),
    "no duration": lambda text: text.replace("86400.0", "NaN"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_history_stops_writers_but_not_readers(damage, capsys):
    pin = convert(rows(0, 4), "out", keep="1d")
    convert(rows(4, 8), "out", mode="overwrite")
    file = Path("out/_history.json")
    file.write_text(DAMAGE[damage](file.read_text()))
    before = tree("out")
    assert describe.main(["out", "--history"]) == 1
    assert "_history.json is damaged" in capsys.readouterr().err
    with pytest.raises(Error, match=r"_history\.json is damaged"):
        convert(rows(8, 12), "out", mode="append")
    assert (tree("out"), ids("out"), ids("out", spec=pin)) == (before, [4, 5, 6, 7], [0, 1, 2, 3])
    file.unlink()
    assert convert(rows(8, 12), "out", mode="append").rows == 8


def test_keys_of_a_later_version_are_ignored():
    convert(rows(0, 4), "out")
    document = json.loads(Path("out/_history.json").read_text())
    document["later"] = document["commits"][0]["later"] = 1
    Path("out/_history.json").write_text(json.dumps(document))
    assert len(history("out")) == 1


@pytest.mark.parametrize("path", ["in.parquet", "nothing", "."])
def test_only_a_converted_dataset_has_a_history(path, capsys):
    parquet("in.parquet", rows(0, 4))
    assert describe.main([path, "--history"]) == 1
    assert "is not the folder of a converted dataset" in capsys.readouterr().err

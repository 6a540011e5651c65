"""`delete` erases rows from the shards, from the kept shards and from the history, and changes nothing else."""

import json
import shutil
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from readers.storage.locations import locate
from seqcodecs import Error
from seqrecords.commands import delete, verify
from seqrecords.commit import protocol
from seqrecords.job.options import make_options
from seqrecords.maintenance import deletion
from seqrecords.maintenance.rewrite import open_write
from tests.helpers.converting import assert_globs_are_right, convert, history, ids, parquet, rows
from tests.services.killing import kill  # noqa: F401
from tests.services.spark_sessions import spark  # noqa: F401
from tests.services.stores.marks import quick_stores

# ruff: noqa: F811 (fixtures)

SECRET = "secret-person"
SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def people(start, stop, days="ab"):
    """Every fifth row is that of SECRET."""
    return rows(start, stop, days).append_column(
        "user", [[f"u{i % 5}" if i % 5 else SECRET for i in range(start, stop)]]
    )


def traces(folder):
    (top,) = locate([folder])
    entries = top.list().items()
    return [
        path for path, info in entries if SECRET in path or (info.is_file and SECRET.encode() in (top / path).read())
    ]


@quick_stores("local", "gcs")
def test_nothing_of_a_person_remains(store):
    sources = [parquet("a.parquet", people(0, 20)), parquet("b.parquet", people(20, 21, days="z"))]
    options = SPLIT | {"partition_by": "day", "shape": {"frames": (None, 2)}}
    convert(people(100, 110), store, keep="7d", **options)  # These rows will be only in kept shards.
    convert(sources, store, mode="overwrite", shards=2, **options)
    before = seqrecords.load(store)
    expected = [row for row in before if row["user"] != SECRET]
    assert traces(store)

    spec = seqrecords.delete_rows(store, where=f"user={SECRET}", note="a request")
    assert list(seqrecords.load(store)) == expected
    assert (spec.rows, spec.schema, spec.profile) == (16, before.spec.schema, before.spec.profile)
    assert not traces(store)
    assert_globs_are_right(store)
    assert verify.main([str(store)]) == 0
    entry = history(store)[-1]
    assert (entry["command"], entry["rows_removed"], entry["note"]) == ("delete by user", 5, "a request")
    with pytest.raises(Error, match="has expired"):  # It named the partition z.
        seqrecords.load(store, version=2)
    convert(sources, store, mode="append", **options)
    assert list(seqrecords.load(store)) == expected


@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
@pytest.mark.parametrize("where", [f"user={SECRET}", pc.field("user") == SECRET], ids=["text", "expression"])
def test_only_the_shards_with_such_rows_change(compression, where):
    table = people(1, 13)
    old = convert(table, "out", shards=6, compression=compression)
    new = seqrecords.delete_rows("out", where=where)
    assert [shard in old.shards for shard in new.shards] == [True, True, False, True, False, True]
    assert seqrecords.load("out").to_arrow().equals(table.filter(pc.field("user") != SECRET))


@pytest.mark.parametrize("engine", ["spark", "beam"])
@pytest.mark.integration
def test_every_engine_gives_the_same_rows(engine, request, tmp_path):
    if engine == "spark":
        request.getfixturevalue("spark")
    convert(people(0, 20), "out", shards=4)
    assert delete.main([str(tmp_path / "out"), f"user={SECRET}", "--engine", engine, "--workers", "2"]) == 0
    assert ids("out") == [i for i in range(20) if i % 5]
    assert not traces("out")


@pytest.mark.parametrize("where", [f"user={SECRET}", pc.field("user").isin([SECRET, "x"])], ids=["text", "expression"])
def test_the_log_loses_the_name_of_a_partition(where):
    for start, user in enumerate([SECRET, "other", SECRET]):
        source = parquet(f"in/user={user}/{start}.parquet", rows(start, start + 1))
        options = {"replace": f"user={user}", "note": f"for user={user}", "keep": "7d", "nullable": "frames"}
        convert(source, "out", partition_by="user", mode="overwrite-partitions", **options)
    seqrecords.delete_rows("out", where=where)
    assert ids("out") == [1]
    assert not traces("out")
    assert [entry["note"] for entry in history("out")] == ["for user=...", "for user=other", "for user=...", None]


def test_kept_shards_stay_unless_they_may_have_such_rows():
    convert(pa.table({"id": [1], "name": [SECRET]}), "out", keep="7d")
    convert(people(1, 4), "out", mode="overwrite")
    convert(people(4, 8), "out", mode="overwrite")
    convert(people(8, 10), "out", mode="overwrite")
    seqrecords.delete_rows("out", where=f"user={SECRET}")
    assert not traces("out")
    assert (ids("out", version=2), len(history("out"))) == ([1, 2, 3], 4)


def test_a_condition_on_partition_keys_opens_no_other_folder():
    convert(people(0, 20), "out", partition_by="day")
    for shard in Path("out/day=b").iterdir():
        shard.write_bytes(bytes(shard.stat().st_size))
    assert seqrecords.delete_rows("out", where=["day=a", "id<10"]).rows == 15
    assert seqrecords.delete_rows("out", where=(pc.field("day") == "a") & (pc.field("id") == 10)).rows == 14
    with pytest.raises(Error, match=r"day=b/part-.*checksum"):
        seqrecords.delete_rows("out", where="id=12")
    assert seqrecords.delete_rows("out", where="day=b").rows == 4
    assert ids("out") == [12, 14, 16, 18]


def test_a_long_list_of_ids_works():
    convert({"id": list(range(300_000))}, "out", shards=3)
    seqrecords.delete_rows("out", where=pc.field("id").isin(range(0, 300_000, 3)))
    assert ids("out") == [i for i in range(300_000) if i % 3]


KEY = uuid.UUID(int=5)


@pytest.mark.parametrize(
    ("column", "condition"),
    [
        (pa.array([17, 18, None], pa.uint8()), "x=17"),
        (pa.array([17, 18, None]), "x!=18"),
        (pa.array([None, 18, 19]), "x=__HIVE_DEFAULT_PARTITION__"),
        (pa.array([0.1, 0.2, None], pa.float32()), "x=0.1"),
        (pa.array([Decimal(17), Decimal(18), None], pa.decimal128(38, 0)), "x<=17"),
        (pa.array([datetime(year, 1, 1, tzinfo=UTC) for year in (2024, 2025, 2026)]), "x<2025-01-01"),
        (pa.array(["2024-9-1", "2024-10-1", None]), "x<2024-10-01"),
        (pa.array(["a b", "a", None]).dictionary_encode(), "x=a b"),
        (pa.array(["a", "b", None], pa.string_view()), "x=a"),
        (pa.array([b"a", b"b", None]), "x=a"),
        (pa.array([True, False, None]), "x=true"),
        (pa.array([KEY.bytes, bytes(16), None], pa.uuid()), f"x={KEY}"),
        (pa.array([{"user": 17}, {"user": 18}, None]), "x.user=17"),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value.type),
)
def test_a_condition_works_on_any_scalar_column(column, condition):
    convert({"id": [0, 1, 2], "x": column}, "out")
    seqrecords.delete_rows("out", where=condition)
    assert ids("out") == [1, 2]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("usr=17", "The scalar columns are id, day, user"),
        ("frames=1", "The scalar columns are"),
        ("id=x", "'x' is not a value of type int64"),
        (["id=1", "id=2"], "cannot have two values"),
        ("user!=nobody", "hold for every row"),
        (pc.field("usr") == 1, "delete cannot use .* missing column"),
        (pc.scalar(True), "names no column"),
        (17, "where: it is a pyarrow expression"),
    ],
    ids=range(8),
)
def test_a_wrong_condition_deletes_nothing(where, message):
    convert(people(0, 5), "out")
    with pytest.raises(Error, match=message):
        seqrecords.delete_rows("out", where=where)
    assert len(ids("out")) == 5
    assert Path("out/_SUCCESS").exists()


def test_the_summary_says_what_is_not_reached(capsys):
    convert(people(0, 10), "out")
    assert delete.main(["out", f"user={SECRET}"]) == delete.main(["out", f"user={SECRET}"]) == 0
    printed = capsys.readouterr()
    assert "Deleted 2 rows from out; 8 remain" in printed.out
    assert "ends the pins to 1 shard. Readers' caches" in printed.out
    assert "nothing was deleted" in printed.err
    assert len(history("out")) == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_other_writes_commit_meanwhile_is_searched_too():
    options = {"mode": "append", "shards": 2, "shape": {"frames": (None, 2)}, "keep": "7d"}
    convert(people(0, 10), "out", **options)
    others = [lambda: seqrecords.compact_shards("out"), lambda: convert(people(10, 20), "out", **options)]
    commit = protocol.commit

    def commit_late(write, *arguments, **keywords):
        if write.lease.command.startswith("delete") and others:
            others.pop()()
        return commit(write, *arguments, **keywords)

    with mock.patch.object(deletion.protocol, "commit", commit_late):
        seqrecords.delete_rows("out", where=f"user={SECRET}")
    assert ids("out") == [i for i in range(20) if i % 5]
    assert not traces("out")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_killed_delete_is_finished_by_running_it_again(kill, tmp_path):
    for step in range(0, 200, 5):
        output = tmp_path / str(step)
        convert(people(0, 10), output, partition_by="user", keep="7d")
        convert(people(10, 20), output, partition_by="user", mode="overwrite")
        was_killed = kill(step, "delete", output, {"where": [f"user={SECRET}", "id<99"]}) is not None
        assert len(ids(output)) in (8, 10)
        seqrecords.delete_rows(output, where=[f"user={SECRET}", "id<99"])
        assert (len(ids(output)), traces(output)) == (8, [])
        if not was_killed:
            break
    assert 8 < step < 195


def test_the_log_loses_a_partition_that_the_condition_does_not_name():
    convert(people(0, 3), "out", partition_by="user", keep="7d")
    convert(people(3, 4), "out", mode="append")
    seqrecords.delete_rows("out", where="id=0")
    assert (ids("out"), traces("out"), len(history("out"))) == ([1, 2, 3], [], 3)


@pytest.mark.parametrize("name", [f"o'{SECRET}", f"a/{SECRET}", f'a "b" {SECRET}'])
@pytest.mark.parametrize(
    "form", ["user={}".format, pc.field("user").__eq__, lambda name: pc.field("user").isin([name])]
)
def test_the_history_loses_the_value_of_an_earlier_drop(name, form):
    convert(pa.table({"id": [0, 1, 2], "user": [name, "other", "third"]}), "out", partition_by="user")
    seqrecords.drop_partitions("out", where=form("other"))
    seqrecords.drop_partitions("out", where=form(name))
    with pytest.warns(UserWarning, match="no row"):
        seqrecords.delete_rows("out", where=f"user={name}")
    assert not traces("out")
    assert "other" in history("out")[1]["command"]


def test_the_sources_of_an_earlier_release_lose_the_value_and_are_still_known():
    source = parquet(f"in/user={SECRET}/a.parquet", rows(0, 1))
    convert(people(0, 3), "out")
    (entry,) = history("out")
    shutil.rmtree("out/_log")
    commits = [entry | {"sources": [str(Path(source).parent.resolve())]}]
    Path("out/_history.json").write_text(json.dumps({"commits": commits, "kept": {}, "keep_seconds": 0}))
    seqrecords.delete_rows("out", where=f"user={SECRET}")
    assert not traces("out")
    with pytest.raises(Error, match="an earlier release of seqrecords has read"):
        convert("in", "out", mode="append")


def test_appending_a_file_whose_partition_was_emptied_changes_nothing():
    convert(people(1, 3), "out", partition_by="day")
    convert(source := parquet("a.parquet", people(5, 6, days="z")), "out", mode="append")
    seqrecords.delete_rows("out", where=f"user={SECRET}")
    with pytest.warns(UserWarning, match="already appended"):
        convert(source, "out", mode="append")
    assert sorted(ids("out")) == [1, 2]


def test_what_cannot_be_removed_is_named():
    users = pa.DictionaryArray.from_arrays([0, 1], [SECRET, "other"], ordered=True)
    convert(pa.table({"id": [0, 1], "user": users}), "out", mode="append", append_id=f"user={SECRET}")
    other, _ = open_write("out", "compact", make_options({}))
    with protocol.under_lease(other, resumable=False), pytest.warns(UserWarning, match="out") as caught:
        seqrecords.delete_rows("out", where=f"user={SECRET}")
    messages = " ".join(str(warning.message) for warning in caught)
    for words in ("files may have such rows", "ordered categories of user", "in an --append-id"):
        assert words in messages
    convert("out", "new", types={"user": "string"})
    assert not traces("new")

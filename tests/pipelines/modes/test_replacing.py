"""A write replaces rows only where that is certainly meant, and keeps the layout that it finds."""

import re
import shlex
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from seqcodecs import Error
from seqrecords.commands.convert import main
from tests.helpers.converting import convert, history, ids, parquet, rows, tree

DAILY = {"mode": "overwrite-partitions", "partition_by": "day"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refused(message, source, **options):
    before = tree("out"), history("out")
    with pytest.raises(Error, match=message) as raised:
        convert(source, "out", **options)
    assert (tree("out"), history("out")) == before
    return str(raised.value)


@pytest.mark.parametrize("key", [str, date.fromisoformat])
def test_one_late_row_does_not_replace_the_day_before(key):
    def table(start, *days):
        return pa.table({"id": range(start, start + len(days)), "day": [key(f"2026-01-0{day}") for day in days]})

    convert(table(0, *[4] * 20), "out", **DAILY)
    late = table(20, 5, 5, 4)
    parquet("events/day=2026-01-05/0.parquet", late)
    refused("0.parquet has a row of day=2026-01-04, though its folder says otherwise", "events/day=2026-01-05", **DAILY)
    refused("day=2026-01-04 of out would go from 20 rows to 1.*--replace day=2026-01-04", late, **DAILY)
    refused("a row of the partition day=2026-01-04, which --replace", late, replace="day=2026-01-05", **DAILY)
    convert(late, "out", replace="day>=2026-01-04", **DAILY)
    assert sorted(ids("out")) == [20, 21, 22]


def test_a_day_may_shrink_to_a_tenth_and_further_if_its_folder_names_it(capsys):
    convert(rows(0, 300, days="a"), "out", quiet=False, **DAILY)
    assert "Removed" not in capsys.readouterr().out
    convert(rows(0, 30, days="a"), "out", quiet=False, **DAILY)
    assert capsys.readouterr().out.endswith("Removed 300 rows; the dataset has 30.\n")
    parquet("table/day=a/0.parquet", rows(1, 2).drop_columns("day"))
    convert("table/day=a", "out", **DAILY)
    assert ids("out") == [1]


def test_one_hour_does_not_replace_its_whole_day():
    for hour in range(24):
        parquet(f"table/day=a/hour={hour}/0.parquet", pa.table({"id": [hour]}))
    convert("table/day=a", "out", columns=["id", "day"], **DAILY)
    for part in ("table/day=a/hour=23", "table/day=a/hour=23/0.parquet"):
        refused("would go from 24 rows to 1", part, **DAILY)


@pytest.mark.parametrize("replace", ["day<c", ["day>=a", "day!=c"], pc.field("day").isin(["a", "b"])], ids=str)
def test_replace_also_empties_a_partition_that_gets_no_rows(replace):
    convert(rows(0, 6, days="abc"), "out", **DAILY)
    convert(rows(6, 7, days="a"), "out", replace=replace, **DAILY)
    assert ids("out") == [2, 5, 6]


@pytest.mark.parametrize(
    "folder", ["2026-01-05", "it%27s%20a%2Fb", "%3Dx", "%3Cunknown%3E", "%20x", "", "__HIVE_DEFAULT_PARTITION__"]
)
def test_an_empty_backfill_is_refused_with_the_flag_that_empties_only_its_partition(folder):
    table = rows(0, 4).drop_columns("day")
    parquet(f"table/day={folder}/0.parquet", table[:2])
    parquet("table/day=x/0.parquet", table[2:])
    convert("table", "out", **DAILY)
    parquet(f"table/day={folder}/0.parquet", table[:0])
    flag = re.search("--replace .*", refused("the input has no rows for", f"table/day={folder}", **DAILY))[0]
    command = ["--input", f"table/day={folder}", "--output", "out", "--mode", "overwrite-partitions"]
    assert main([*command, *shlex.split(flag)]) == 0
    assert (ids("out"), main(command)) == ([2, 3], 0)


@pytest.mark.parametrize("options", [{}, {"transform": lambda table: table.slice(0, 0)}], ids=["input", "transform"])
def test_an_input_with_no_rows_replaces_nothing(options):
    convert(rows(0, 4), "out", **DAILY)
    source = rows(4, 8) if options else rows(0, 0)
    refused("the input has no rows, so it does not replace the 4 of out", source, mode="overwrite", **options)
    with pytest.warns(UserWarning, match="no partition of out was replaced"):
        assert convert(source, "out", **DAILY, **options).rows == 4


def test_an_overwrite_with_the_same_rows_changes_nothing():
    convert(rows(0, 4), "out", partition_by="day")
    before = tree("out"), history("out")
    convert(rows(0, 4), "out", mode="overwrite", partition_by="day")
    assert (tree("out"), history("out")) == before


def layout_of(spec):
    return spec.partition_by, spec.layout.sequence, {shard.path.partition(".tfrecord")[2] for shard in spec.shards}


@pytest.mark.parametrize("source", [lambda: "out", lambda: seqrecords.load("out").filter(pc.field("id") < 9)])
@pytest.mark.parametrize("transform", [None, lambda table: table.append_column("new", table["id"])])
def test_a_conversion_in_place_inherits_the_layout_and_the_compression(source, transform):
    table = rows(0, 4).append_column("tags", [[["x"]] * 4])
    before = convert(table, "out", partition_by="day", sequence="tags", compression="gzip")
    after = convert(source(), "out", mode="overwrite", transform=transform, shards=2)
    assert layout_of(after) == layout_of(before) == (("day",), ("tags",), {".gz"})


def test_options_say_otherwise():
    convert(rows(0, 4).append_column("tags", [[["x"]] * 4]), "out", partition_by="day", sequence="tags")
    flags = "--input out --output out --mode overwrite --partition-by --sequence --compression zlib"
    assert main(flags.split()) == 0
    assert layout_of(seqrecords.load("out").spec) == ((), (), {".zlib"})


def test_new_shards_have_the_compression_of_the_newest():
    convert(rows(0, 2, days="a"), "out", partition_by="day", compression="gzip", shape={"frames": (None, 2)})
    convert(rows(2, 4, days="b"), "out", mode="append")
    convert(rows(4, 6, days="c"), "out", mode="append", compression="none")
    spec = convert(rows(6, 8, days="d"), "out", mode="overwrite-partitions")
    assert [shard.path.endswith(".gz") for shard in spec.shards] == [True, True, False, False]

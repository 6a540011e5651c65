"""The convert command and to_records: options, messages, paths and shards."""

import fcntl
import os
import pickle
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from readers.storage.locations import locate
from seqcodecs import Error
from seqcodecs.plan import make_plan
from seqrecords.commands.convert import main
from seqrecords.job.options import make_options
from seqrecords.tasks.inputs import open_input, read_fragments
from seqrecords.tasks.plan import group_into_tasks, plan_parts
from tests.helpers.converting import convert, ids, parquet, rows, tree

TABLE = rows(0, 1000)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parquet("table/a.parquet", TABLE[:700], row_group_size=300)
    parquet("table/b.parquet", TABLE[700:])


def run(line):
    try:
        return main(line.split())
    except SystemExit as stop:
        return stop.code


def test_the_command_converts_and_prints_a_summary(capsys):
    assert run("--input table --output out") == 0
    data, (out, err) = seqrecords.load("out"), capsys.readouterr()
    assert data.to_arrow().to_pylist() == TABLE.to_pylist()
    size = data.spec.shards[0].bytes
    assert re.match(rf"Wrote 1,000 rows to out in 1 shard, {size / 1000:.1f} kB \(.* s, .* rows/s, .*B/s\)", out)
    narrow = convert("table", "narrow", doubles="float32").shards[0].bytes
    share = int(re.search(r"Exact doubles take .*, (\d+)% of the size", out)[1])
    assert share == pytest.approx(100 * (size - narrow) / size, abs=1.5)
    assert err == ""  # There is no progress bar, since stderr is not a terminal.


def test_quiet_prints_nothing(capsys):
    assert run("--input table --output out --quiet") == 0
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar_and_no_framework_is_imported():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    script = (
        "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules));"
        "runpy.run_module('pipelines.convert', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--input", "table", "--output", "out", "--shards", "2"]
    variables = os.environ | {"TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, text=True, env=variables) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # A terminal raises this at the end of its output.
            while more := os.read(ours, 4096):
                shown += more
        os.close(ours)
        modules = set(process.communicate()[0].split())
    assert process.returncode == 0
    assert re.search(rb" 0%\|.*100%\|.*1.00k/1.00k", shown, re.S)
    assert "pyarrow" in modules
    assert not modules & {"tensorflow", "pyspark", "apache_beam", "torch", "jax"}


def test_flags_and_keywords_write_the_same():
    flags = (
        "--columns id frames day --doubles float32 --compression gzip --shard-size 10kB --shape frames=N,2"
        " --nullable id --record example --partition-by day --split a=0.5 b=0.5 --split-by id --workers 2"
    )
    assert run(f"--input table/a.parquet --input table/b.parquet --output flags {flags}") == 0
    convert(
        Path("table"),
        Path("keywords"),
        columns=["id", "frames", "day"],
        doubles="float32",
        compression="gzip",
        shard_size=10_000,
        shape={"frames": (None, 2)},
        nullable="id",
        record="example",
        partition_by="day",
        split={"b": 0.5, "a": 0.5},
        split_by="id",
    )
    assert tree("flags") == tree("keywords")
    batch = next(iter(seqrecords.load("flags/a").batches(4)))
    assert set(batch) == {"id", "id.null0", "frames", "day"}
    assert (batch["frames"].flat_values.dtype, batch["frames"].flat_values.shape[1:]) == (np.float32, (2,))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shards 0", "--shards: it is a whole number of at least 1"),
        ("--workers many", "--workers: it is a whole number"),
        ("--shards 2 --shard-size 1MB", "not both"),
        ("--shard-size big", "'big' is not a size"),
        ("--compression lz4", "invalid choice"),
        ("--shape frames", "as in frames=N,128"),
        ("--shape frames=N,0", "frames needs a length of at least 1"),
        ("--split a=0.5 b=0.6 --split-by id", "add up to 1"),
        ("--split a=0.5 a=0.5 --split-by id", "each name once"),
        ("--split ../a=1 --split-by id", "cannot name a folder"),
        ("--split a=1", "--split and --split-by go together"),
        ("--transform function", "module:function"),
        ("--mode overwrite-partitions", "needs --partition-by"),
        ("--shard 2", "unrecognized arguments: --shard 2"),
        ("--output file://elsewhere/out", "names another machine"),
    ],
)
def test_wrong_usage_exits_with_2(flags, message, capsys):
    assert run(f"--input table --output out {flags}") == 2
    assert message in capsys.readouterr().err
    assert os.listdir() == ["table"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": 2}, "is it shards"),
        ({"shards": True}, "whole number"),
        ({"columns": [1]}, "list of strings"),
        ({"shape": {"frames": 3}}, "for each list"),
        ({"mode": "replace"}, "one of error, overwrite"),
        ({"output": 7}, "path or URL is needed"),
        ({"source": 7}, "not int"),
    ],
)
def test_wrong_keywords_are_named(options, message):
    with pytest.raises(Error, match=message):
        seqrecords.to_records(**{"source": "table", "output": "out"} | options)


@pytest.mark.parametrize(("text", "size"), [("256MB", 256e6), ("1.5kb", 1500), ("2GiB", 2**31), ("100", 100)])
def test_sizes_have_units(text, size):
    assert make_options({"shard_size": text}).shard_size == size


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input missing", "missing does not exist"),
        ("--input table/*.orc", r"table/\*.orc matches no files"),
        ("--input empty", "no data files in empty"),
        ("--input table notes.txt", "notes.txt is not a valid Parquet file"),
        ("--input cut.parquet", "cut.parquet is not a valid Parquet file"),
        ("--input table damaged.parquet --shards 4", "damaged.parquet is not a valid Parquet file"),
        ("--input clash.parquet", r"a\.b"),
        ("--input huge.parquet --doubles float32 --shards 3", r"huge.parquet, row 8, column x: 1e\+300 does not fit"),
        ("--input table --columns idd", "idd"),
        ("--input table --shape frames=1,2", "table/a.parquet, row 0, column frames: a list has 0 elements"),
        ("--input table --shape frames=2", "needs 2 lengths"),
        ("--input table --sequence id", "id is not a column that has any"),
        ("--input table --sequence nothing", "nothing"),
        ("--input table --partition-by frames", "--partition-by needs a string"),
        ("--input table --like table", "neither a spec nor a dataset"),
        ("--input table --transform nowhere:f", "cannot import --transform nowhere:f"),
        ("--input table --output notes.txt", "is a file, not a folder"),
        ("--input table --output notes.txt/out", "notes.txt/out"),
        ("--input links", "links/gone.parquet is a link to nowhere"),
        ("--input delta", "Delta"),
        ("--input table --output caf\udce9", "not UTF-8"),
        ("--input latin", "not UTF-8"),
    ],
    ids=ascii,
)
def test_bad_input_gives_one_message_and_no_dataset(flags, message, capsys):
    for name in ("empty", "links", "latin", "delta/_delta_log"):
        os.makedirs(name)
    os.symlink("nowhere", "links/gone.parquet")
    os.symlink("../table/a.parquet", "links/a.parquet")
    valid = Path("table/b.parquet").read_bytes()
    Path("notes.txt").write_text("These are not rows.")
    Path("cut.parquet").write_bytes(valid[:-100])
    Path("damaged.parquet").write_bytes(valid[:4] + bytes(200) + valid[204:])
    Path("latin/caf\udce9.parquet").write_bytes(valid)
    parquet("clash.parquet", pa.table({"a.b": [1], "a": [{"b": 2}]}))
    parquet("huge.parquet", pa.table({"x": [1.0] * 8 + [1e300]}))
    before = sorted(os.listdir())
    assert run(f"--output out {flags}") == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(f"error: .*{message}.*\n", err)
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("flags", ["", "--shards 3", "--partition-by day"])
def test_no_rows_give_an_empty_dataset_and_a_warning(flags, capsys):
    parquet("none.parquet", TABLE[:0])
    assert run(f"--input none.parquet --output out {flags}") == 0
    assert capsys.readouterr().err == "warning: out is an empty dataset: there were no rows to write\n"
    assert set(tree("out")) == {"_spec.json", "_parser.py", "_SUCCESS"}
    assert seqrecords.load("out").to_arrow().schema.names == TABLE.schema.names
    assert list(seqrecords.load("out").batches(2)) == []


@pytest.mark.parametrize(
    "options",
    [{"shards": 7}, {"shard_size": "4kB", "compression": "gzip"}, {"shards": 3, "partition_by": "day"}],
    ids=str,
)
def test_the_bytes_do_not_depend_on_the_workers(options):
    for workers in (1, 2, 5):
        convert("table", f"by{workers}", workers=workers, **options)
    assert tree("by1") == tree("by2") == tree("by5")


@pytest.mark.parametrize("source", ["table", TABLE], ids=["files", "table"])
@pytest.mark.parametrize("count", [1, 3, 7, 40])
def test_shards_divide_the_rows_evenly_across_row_groups_and_files(source, count):
    sizes = [shard.rows for shard in convert(source, "out", shards=count).shards]
    assert len(sizes) == count
    assert max(sizes) - min(sizes) <= 1
    assert ids("out") == list(range(1000))


def test_no_shard_is_empty():
    assert [shard.rows for shard in convert(TABLE[:3], "out", shards=10).shards] == [1, 1, 1]


def test_a_shard_stays_within_its_size_unless_one_record_is_larger():
    table = pa.table({"id": range(300), "text": ["x" * (5000 if i == 100 else 50) for i in range(300)]})
    shards = convert(parquet("text.parquet", table), "out", shard_size="2kB").shards
    assert [shard.rows for shard in shards if shard.bytes > 2000] == [1]
    assert sum(shard.bytes < 1850 for shard in shards) <= 2  # The last shard, and the one before the large record.
    assert ids("out") == list(range(300))


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_compressed_shards_of_several_blocks_read_back(compression):
    table = pa.table({"id": range(3000), "text": ["x" * 1000] * 3000})
    (shard,) = convert(table, "out", compression=compression, shards=1).shards
    assert shard.bytes == os.path.getsize(f"out/{shard.path}") < 300_000
    assert seqrecords.load("out")[2500]["id"] == 2500
    assert seqrecords.load("out").to_arrow().equals(table)


@pytest.mark.parametrize("name", ["a b", "a%20b", "[x]", "a*", "what?x=1", "a#b", "a:b", "größe", "k=v", "_x", "a\nb"])
def test_paths_are_taken_as_they_are_written(name):
    parquet(f"{name}/in{name}.parquet", TABLE[:5])
    convert(name, f"out/{name}")
    convert(f"{name}/*.parquet", Path(f"url/{name}").absolute().as_uri())
    assert ids(f"out/{name}") == ids(f"url/{name}") == ids(Path(name).absolute().as_uri()) == list(range(5))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("table/?.parquet", range(1000)),
        ("t*/[b-c].parquet", range(700, 1000)),
        ("**/b.parquet", range(700, 1000)),
        ("tab*", range(1000)),
        (["table/b.parquet", "table"], [*range(700, 1000), *range(700)]),
        ("file:{}/table/", range(1000)),
        ("file://localhost{}/table", range(1000)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_globs_lists_and_urls_name_each_file_once(source, expected):
    for name in ("_SUCCESS", ".a.parquet.crc", "_temporary/c.parquet"):
        parquet(f"table/{name}", TABLE[:1])
    convert(source.format(os.getcwd()) if isinstance(source, str) else source, "out")
    assert ids("out") == list(expected)


def test_folders_of_the_input_become_columns():
    for day in ("007", "a%2Fb"):
        parquet(f"days/day={day}/part.parquet", pa.table({"id": [1]}))
    convert("days", "out")
    assert seqrecords.load("out").to_arrow()["day"].to_pylist() == ["007", "a/b"]


def test_the_parent_of_a_link_is_that_of_its_target():
    os.makedirs("elsewhere")
    os.symlink("../table", "elsewhere/link")
    convert("elsewhere/link/../table", "out")
    assert len(seqrecords.load("out")) == 1000


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("table", "."),
        ("table", "table"),
        ("table/*", "table"),
        ("link", "table"),
        ("table", "link"),
        ("links", "table"),
    ],
)
@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_an_output_that_holds_the_input_is_refused(source, output, mode):
    os.symlink("table", "link")
    parquet("links/b.parquet", TABLE)
    os.symlink("../table/a.parquet", "links/a.parquet")
    before = tree("table")
    with pytest.raises(Error, match="holds the input"):
        convert(source, output, mode=mode)
    assert tree("table") == before


@pytest.mark.parametrize("output", ["table/out", "link/out"])
def test_an_output_inside_the_input_is_not_more_input(output):
    os.symlink("table", "link")
    for _ in range(2):
        convert("table", output, mode="overwrite")
    assert ids(output) == list(range(1000))


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_task_carries_only_its_own_part_of_the_plan(in_memory):
    def last_task(parts):
        table, options = rows(0, 10 * parts), make_options({"shards": parts})
        source = table if in_memory else parquet(f"{parts:03}.parquet", table, row_group_size=10)
        given = open_input(source, *locate(["out"]), options)
        pickled = pickle.dumps(group_into_tasks(plan_parts(given, options))[-1])
        read = list(read_fragments(pickle.loads(pickled)[0].fragments, make_plan(given.schema)))
        assert (read[0][0]["id"].to_pylist(), read[0][2]) == (table["id"][-10:].to_pylist(), 10 * parts - 10)
        return len(pickled)

    assert last_task(500) < 1.2 * last_task(5)

"""--transform, with Arrow and with pandas."""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from seqcodecs import Error
from seqrecords.commands.convert import main
from tests.helpers.converting import convert, ids, parquet, parts_written, rows


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    """Writes the user's module into the working directory, as a new process would find it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text):
        Path("steps.py").write_text(text)
        sys.modules.pop("steps", None)
        sys.path_importer_cache.pop(os.getcwd(), None)

    yield write
    sys.modules.pop("steps", None)


def run(flags=""):
    return main(f"--input in.parquet --output out --transform steps:f {flags}".split())


def test_a_pandas_function_reshapes_with_nothing_declared(module):
    values = np.arange(200, dtype=np.float32).reshape(20, 10)
    parquet("in.parquet", pa.table({"id": range(20), "v": list(values)}))
    module("def f(df):\n    df['v'] = df['v'].map(lambda v: v.reshape(2, 5))\n    df['id'] += 10000\n    return df")
    assert run("--transform-format pandas --shards 2") == 0
    batches = list(seqrecords.load("out").batches(4))
    assert {(batch["v"].shape, batch["v"].dtype.name) for batch in batches} == {((4, 2, 5), "float32")}
    assert np.array_equal(np.concatenate([batch["v"] for batch in batches]), values.reshape(20, 2, 5))
    assert ids("out") == list(range(10000, 10020))


def last_with_arrow(table):
    kept = [i for i in table["id"].to_pylist() if i >= 990]
    return {"id": kept, "new": [["a"]] * len(kept)}


def last_with_pandas(df):
    return df[df["id"] >= 990].assign(new=lambda df: df["day"].map(lambda day: [day]))


@pytest.mark.parametrize(("format", "function"), [("arrow", last_with_arrow), ("pandas", last_with_pandas)])
def test_dropping_all_but_the_last_rows_keeps_their_types_and_leaves_no_empty_shard(format, function, capsys):
    source = parquet("in.parquet", rows(0, 1000, days="a"), row_group_size=10)
    spec = convert(source, "out", transform=function, transform_format=format, shards=4, quiet=False)
    assert [shard.rows for shard in spec.shards] == [10]
    assert ids("out") == list(range(990, 1000))
    assert seqrecords.load("out").to_arrow()["new"].to_pylist() == [["a"]] * 10
    assert "The transform was given 1,000 rows." in capsys.readouterr().out


def test_dropping_every_row_gives_an_empty_dataset():
    with pytest.warns(UserWarning, match="empty dataset"):
        spec = convert(rows(0, 10), "out", transform=lambda table: table.select(["id"])[:0])
    assert (spec.rows, spec.schema.names) == (0, ["id"])


def test_columns_selects_the_transforms_input_and_other_options_apply_to_its_result():
    def parity(table):
        assert table.column_names == ["id"]
        return {"id": table["id"], "odd": pc.bit_wise_and(table["id"], 1), "v": np.ones((len(table), 3))}

    convert(rows(0, 6), "out", columns="id", transform=parity, partition_by="odd", doubles="float32", shape="v=3")
    assert ids("out", where=pc.field("odd") == 1) == [1, 3, 5]


def late(result):
    """Returns a transform that applies `result` only to the batch with row 505, which is in no sampled row group."""
    return lambda table: result(table) if 505 in table["id"].to_pylist() else table.select(["id"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda table: None, "must return a Table, a DataFrame or a dict"),
        (lambda table: {"id": [object()] * len(table)}, "column id that Arrow cannot hold"),
        (late(lambda table: table), "in.parquet, rows .*other columns"),
        (late(lambda table: {"id": np.full(len(table), 0.5)}), "in.parquet, rows .*column id cannot be read as int64"),
        (late(lambda table: {"id": ["1"] * len(table)}), "column id cannot be read as int64"),
        (late(lambda table: 1 / 0), r"in.parquet, rows .* raised ZeroDivisionError at .*test_transforms.py, line"),
    ],
)
def test_a_wrong_result_is_named_and_leaves_nothing(function, message):
    with pytest.raises(Error, match=message):
        convert(parquet("in.parquet", rows(0, 1000), row_group_size=10), "out", transform=function, shards=4)
    assert os.listdir() == ["in.parquet"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f = undefined", "NameError"),
        ("def f(:", "SyntaxError"),
        ("g = 1", "no attribute 'f'"),
        ("f = 1", "not a function"),
    ],
)
def test_a_module_that_cannot_be_used_gives_one_message(module, text, message, capsys):
    parquet("in.parquet", rows(0, 4))
    module(text)
    assert run() == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


FAILING = """
import os
def f(table):
    if os.path.exists("outage") and 505 in table["id"].to_pylist():
        raise ConnectionError("the service is down")
    return table
"""


@pytest.mark.parametrize(("edit", "redone"), [("", [2, 3]), ("# edited", [0, 1, 2, 3])])
def test_a_run_resumes_after_the_function_failed_unless_its_module_changed(module, edit, redone, capsys):
    parquet("in.parquet", rows(0, 1000), row_group_size=10)
    module(FAILING)
    Path("outage").touch()
    assert run("--shards 4 --workers 1") == 1
    assert "steps.py, line 5: the service is down. Nothing is committed; run this again" in capsys.readouterr().err
    os.remove("outage")
    module(FAILING + edit)
    with parts_written() as written:
        assert run("--shards 4 --workers 1") == 0
    assert written == redone
    assert ids("out") == list(range(1000))


@pytest.mark.parametrize("statement", ["import offsets", "offsets = __import__('offsets')"])
@pytest.mark.parametrize("is_imported_again", [True, False])
def test_results_of_two_versions_of_an_imported_module_are_never_mixed(module, is_imported_again, statement):
    parquet("in.parquet", rows(0, 1000), row_group_size=10)
    module(FAILING.replace("return table", statement + "\n    return {'id': [offsets.VALUE] * len(table)}"))
    Path("offsets.py").write_text("VALUE = 1")
    Path("outage").touch()
    assert run("--shards 4 --workers 1") == 1
    Path("offsets.py").write_text("VALUE = 22")
    if not is_imported_again:  # As in a notebook, this run has the new file and the old code.
        assert run("--shards 4 --workers 1") == 1
    os.remove("outage")
    del sys.modules["offsets"]
    assert run("--shards 4 --workers 1") == 0
    del sys.modules["offsets"]
    assert set(ids("out")) == {22}


def test_a_named_index_in_the_result_is_a_column(tmp_path):
    table = pa.table({"k": ["a", "b", "a"], "n": [1, 2, 3]})
    convert(table, tmp_path, transform=lambda frame: frame.set_index("k"), transform_format="pandas")
    assert seqrecords.load(tmp_path).to_arrow().to_pydict() == table.to_pydict()


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ({"a": 1}, {"a": 1, "b": 2}, "a field x.b"),
        (False, 7, r"x as int64, which bool|7 \(int64\) cannot be cast to bool"),
        (np.float32(0.1), 0.1, "x as double, which float would round"),
    ],
)
def test_a_later_result_is_refused_rather_than_truncated_or_rounded(first, later, message, tmp_path):
    def changing(table):
        return {"x": pa.array([later if table["id"][0].as_py() else first] * len(table))}

    source = parquet(tmp_path / "in.parquet", rows(0, 600), row_group_size=300)
    with pytest.raises(Error, match=message):
        convert(source, tmp_path / "out", transform=changing, per_batch=True, shards=2)
    with pytest.raises(Error, match=message):
        seqrecords.load(source).map(changing, per_batch=True)[300:].to_arrow()

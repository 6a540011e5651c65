"""`restore` writes the table again, and leaves nothing half-written."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seqrecords.commands import restore
from seqrecords.inspection import to_parquet
from tests.helpers.comparing import assert_same_table
from tests.helpers.converting import convert
from tests.helpers.strategies import make_table
from tests.helpers.tfrecords import example, framed

EVENT = pa.struct({"at": pa.timestamp("ns", "UTC"), "price": pa.decimal128(20, 3), "big": pa.uint64()})
SCHEMA = pa.schema(
    {
        "frames": pa.list_(pa.field("element", pa.list_(pa.field("element", pa.float64())))),
        "event": EVENT,
        "text": pa.string(),
    }
)
TABLE = make_table(SCHEMA, 60)


def run(source, output):
    return restore.main(["--input", str(source), "--output", str(output)])


@pytest.mark.parametrize("exists", [False, True])
def test_the_table_comes_back_bit_for_bit(tmp_path, capsys, exists):
    convert(TABLE, tmp_path / "records", shards=3, compression="gzip")
    output = tmp_path / "new" / "table"
    if exists:
        output.mkdir(parents=True)
    assert run(tmp_path / "records", output) == 0
    assert "Wrote 60 rows" in capsys.readouterr().out
    assert_same_table(pq.read_table(output), TABLE)
    assert sorted(path.name for path in output.parent.rglob("*")) == ["_SUCCESS", "part-00000.parquet", "table"]


def test_types_that_parquet_lacks_keep_their_values(tmp_path):
    table = pa.table(
        {
            "pair": pa.array([[1, 2], None], pa.list_(pa.int8(), 2)),
            "views": pa.array([["a", None], []], pa.list_(pa.string_view())),
            "thousands": pa.array([Decimal("12e3"), None], pa.decimal128(2, -3)),
        }
    )
    convert(table, tmp_path / "records")
    assert run(tmp_path / "records", tmp_path / "table") == 0
    assert pq.read_table(tmp_path / "table").to_pylist() == table.to_pylist()


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Returns a folder of records that `restore` writes as several row groups and files."""
    monkeypatch.setattr(to_parquet, "_ROW_GROUP_BYTES", 1)
    monkeypatch.setattr(to_parquet, "_FILE_BYTES", 100)
    convert(pa.table({"id": range(100), "blob": [bytes(500_000)] * 100}), tmp_path / "records")
    return tmp_path / "records"


def test_rows_are_written_as_they_are_read_and_keep_their_order(tmp_path, large):
    assert run(large, tmp_path / "table") == 0
    assert len(list((tmp_path / "table").glob("part-*"))) > 2
    assert pq.read_table(tmp_path / "table")["id"].to_pylist() == list(range(100))


def test_a_late_failure_leaves_nothing(tmp_path, large, capsys):
    shard = next(large.glob("part-*"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    (tmp_path / "empty").mkdir()
    assert (run(large, tmp_path / "table"), run(large, tmp_path / "empty")) == (1, 1)
    assert "does not match its checksum" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "records"]
    assert not list((tmp_path / "empty").iterdir())


def test_an_existing_output_and_parquet_input_are_refused(tmp_path, capsys):
    convert(TABLE, tmp_path / "records")
    pq.write_table(TABLE, tmp_path / "file")
    for output in (tmp_path / "file", tmp_path / "records", tmp_path):
        assert run(tmp_path / "records", output) == 1
        assert "exists and is not an empty folder" in capsys.readouterr().err
    assert run(tmp_path / "file", tmp_path / "table") == 1
    assert "is Parquet already" in capsys.readouterr().err


def test_no_rows_keep_their_schema(tmp_path):
    with pytest.warns(UserWarning, match="empty dataset"):
        convert(TABLE[:0], tmp_path / "records")
    assert run(tmp_path / "records", tmp_path / "table") == 0
    assert pq.read_table(tmp_path / "table") == TABLE[:0]


def test_the_schema_of_other_tools_files_is_inferred_from_all_records(tmp_path):
    (tmp_path / "records").mkdir()
    for n in range(40):
        (tmp_path / "records" / f"{n:02d}").write_bytes(framed(example(id=n, **{"late": b"x"} if n == 39 else {})))
    assert run(tmp_path / "records", tmp_path / "table") == 0
    assert pq.read_table(tmp_path / "table").to_pydict() == {"id": list(range(40)), "late": [None] * 39 + [b"x"]}

"""seqrecords.load on Parquet: its sources, its batches, the shapes that it infers, and its memory."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seqrecords
from seqcodecs import Error, decode, encode
from tests.helpers.comparing import assert_same_table
from tests.helpers.specs import spec_of
from tests.helpers.strategies import make_table

SCHEMA = pa.schema(
    {
        "x": pa.float64(),
        "text": pa.string(),
        "price": pa.decimal128(9, 2),
        "kind": pa.dictionary(pa.int32(), pa.string()),
        "frames": pa.list_(pa.list_(pa.float64())),
        "events": pa.list_(pa.struct({"at": pa.timestamp("ms"), "ids": pa.list_(pa.uint16())})),
        "scores": pa.map_(pa.string(), pa.float32()),
    }
)
ROWS = 300


@pytest.fixture(scope="module")
def table():
    """Returns a random table, rebuilt through the codec: older pyarrow cannot write lists with values under a null."""
    made = make_table(SCHEMA, ROWS, seed=3, trainable=True)
    return decode(encode(made, spec_of(made)), spec_of(made)).append_column("id", pa.array(range(ROWS)))


@pytest.fixture(scope="module")
def folder(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    (folder / "table").mkdir()
    pq.write_table(table, folder / "whole.parquet", row_group_size=128)
    pq.write_table(table[:110], folder / "table/a.parquet", row_group_size=25)
    pq.write_table(table[110:], folder / "table/b.parquet")
    seqrecords.to_records(folder / "table", folder / "records", quiet=True)
    return folder


SOURCES = {
    "file": lambda folder: folder / "whole.parquet",
    "folder": lambda folder: str(folder / "table"),
    "glob": lambda folder: f"{folder}/t*/*.parquet",
    "list": lambda folder: [folder / "table/a.parquet", folder / "table/b.parquet"],
    "url": lambda folder: (folder / "table").as_uri(),
    "bytes": lambda folder: (folder / "whole.parquet").read_bytes(),
    "Table": lambda folder: pq.read_table(folder / "whole.parquet"),
}


def bits(batch):
    def one(value):
        if isinstance(value, seqrecords.Ragged):
            return one(value.flat_values), [splits.tolist() for splits in value.nested_row_splits]
        return value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()

    return [(key, one(value)) for key, value in batch.items()]


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_table_and_the_batches_of_records(folder, table, source):
    data, records = seqrecords.load(SOURCES[source](folder)), seqrecords.load(folder / "records")
    assert (len(data), data.schema, data[-1]["id"]) == (ROWS, table.schema, ROWS - 1)
    assert_same_table(data.to_arrow(), table)
    assert_same_table(data[100:200].to_arrow(), table[100:200])
    for options in ({}, {"floats": "float32"}, {"pad": True, "remainder": "pad"}, {"start": 2, "epochs": 2}):
        assert list(map(bits, data.batches(64, **options))) == list(map(bits, records.batches(64, **options)))


def test_shuffled_shares_hold_each_row_once_and_resume(folder):
    data = seqrecords.load(folder / "table").shuffle(5, buffer_bytes=20_000)
    shares = [data.shard(index, 3).batches(16) for index in range(3)]
    ids = np.concatenate([batch["id"] for share in shares for batch in share]).tolist()
    assert sorted(ids) == list(range(ROWS)) != ids
    resumed = data.shard(1, 3).batches(16, start=shares[1].state(4))
    assert list(map(bits, resumed)) == list(map(bits, shares[1]))[4:]


def test_a_file_in_memory_whole_and_in_part(folder):
    data = seqrecords.load((folder / "whole.parquet").read_bytes())
    assert data.schema.names == [*SCHEMA.names, "id"]
    (whole,), (part,) = data.batches(len(data)), data[100:200].batches(100)
    assert (whole["id"].tolist(), part["id"].tolist()) == (list(range(ROWS)), list(range(100, 200)))


def test_length_and_schema_come_from_the_footer_alone(folder, table):
    content = (folder / "whole.parquet").read_bytes()
    footer = 8 + int.from_bytes(content[-8:-4], "little")
    data = seqrecords.load(b"PAR1" + bytes(len(content) - 4 - footer) + content[-footer:])
    assert (len(data), data.schema, len(data.shard(0, 2))) == (ROWS, table.schema, ROWS // 2)
    with pytest.raises(Error, match="not a valid Parquet file"):
        data.to_arrow()


def test_a_file_that_changes_after_loading_is_an_error(tmp_path):
    pq.write_table(pa.table({"x": [1, 2]}), tmp_path / "a")
    data = seqrecords.load(tmp_path)
    pq.write_table(pa.table({"x": [3, 4, 5]}), tmp_path / "a")
    with pytest.raises(Error, match="has changed"):
        data.to_arrow()


def test_writing_to_a_batch_leaves_the_table_alone():
    table = pa.table({"x": np.arange(4)})
    for batch in seqrecords.load(table).batches(4):
        batch["x"][:] = -1
    assert table["x"].to_pylist() == [0, 1, 2, 3]


LONG, LATE = 60_000, 23_456


def write_long(path, lengths=None, null=None, **options):
    """Writes a file too large to scan for shapes. Any other lengths or null are in a row group that is not sampled."""
    sizes = np.full(LONG, 10)
    sizes[LATE : LATE + len(lengths or ())] = lengths or ()
    offsets = np.cumsum([0, *sizes])
    values = pa.array(np.arange(offsets[-1]), mask=np.arange(offsets[-1]) == (10 * LATE if null else -1))
    table = pa.table({"it's": pa.ListArray.from_arrays(offsets, values)})
    pq.write_table(table, path, row_group_size=LONG // 6, use_dictionary=False, compression="none", **options)
    return path


def test_a_list_of_one_length_is_dense(tmp_path):
    data = seqrecords.load(write_long(tmp_path / "a"))
    assert data.spec.inferred == "sample"
    assert {batch["it's"].shape for batch in data.batches(1000)} == {(1000, 10)}


def test_footers_show_lengths_and_nulls_that_the_sample_missed(tmp_path):
    assert isinstance(
        next(iter(seqrecords.load(write_long(tmp_path / "a", [9])).batches(4)))["it's"], seqrecords.Ragged
    )
    batch = next(iter(seqrecords.load(write_long(tmp_path / "b", null=True)).batches(4)))
    assert batch["it's"].shape == batch["it's.null1"].shape == (4, 10)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("oddity", [{"lengths": [9, 11]}, {"null": True, "write_statistics": False}])
def test_a_mismatch_outside_the_sample_names_its_row_and_a_fix_that_works(tmp_path, oddity, shuffled):
    def batches(**declared):
        data = seqrecords.load(tmp_path / "a", **declared)
        return list((data.shuffle(0) if shuffled else data).batches(1000))

    write_long(tmp_path / "a", **oddity)
    with pytest.raises(Error, match=rf"/a, row ({LATE}|{LATE + shuffled}), column it's: ") as raised:
        batches()
    remedy = re.search(r"load\(\.\.\., (.*)\)$", str(raised.value))[1]
    assert len(batches(**eval(f"dict({remedy})"))) == LONG // 1000


def test_small_data_is_scanned_for_its_shapes(tmp_path):
    pq.write_table(pa.table({"v": [[1, 2]] * 5000 + [[1], [1, 2, 3]] + [[1, 2]] * 9000}), tmp_path / "a", 1000)
    assert seqrecords.load(tmp_path).spec.inferred == "scan"
    assert isinstance(next(iter(seqrecords.load(tmp_path).batches(4)))["v"], seqrecords.Ragged)


def test_a_declared_shape_is_enforced(tmp_path):
    pq.write_table(pa.table({"v": [[1, 2], [3, 4]]}), tmp_path / "a")
    assert next(iter(seqrecords.load(tmp_path, shapes={"v": (None,)}).batches(2)))["v"].to_list() == [[1, 2], [3, 4]]
    with pytest.raises(Error, match="row 0, column v: a list has 2 elements, where the shape says 3"):
        list(seqrecords.load(tmp_path, shapes={"v": (3,)}).batches(2))


def test_a_shape_may_be_an_int_and_a_filesystem_may_not_be_a_string():
    assert seqrecords.load(pa.table({"v": [[1, 2]]}), shapes={"v": 2}).spec.profile.lengths == {("v", 0): 2}
    with pytest.raises(Error, match="filesystem is one of pyarrow or fsspec"):
        seqrecords.load("table", filesystem="s3")

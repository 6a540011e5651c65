"""Single rows and short lists of rows are read without their blocks, and are the same rows with the same errors."""

import os
import pickle
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings

import seqrecords
from readers.storage.stores import local
from readers.tfrecord import picking
from seqcodecs import Error
from tests.helpers.strategies import tables
from tests.helpers.tfrecords import example, framed

COUNT = 3000
TABLE = pa.table({"id": range(COUNT), "text": [f"row {i:05} " + "x" * (i % 7 * 600) for i in range(COUNT)]})
ROWS = TABLE.to_pylist()
SOME = [2999, 0, 1500, 1499, 7, 1500, 2000]


@pytest.fixture
def folder(tmp_path):
    seqrecords.to_records(TABLE, tmp_path / "records", shards=2, quiet=True)
    return tmp_path / "records"


@pytest.fixture
def sizes_read(monkeypatch):
    found, read_ranges = [], local.read_ranges

    def record(path, memory, starts, sizes):
        found.extend(sizes)
        return read_ranges(path, memory, starts, sizes)

    monkeypatch.setattr(local, "read_ranges", record)
    return found


def outcome(read):
    """The text of a value tells types, NaNs and the signs of zeros apart."""
    try:
        return repr(read())
    except (ValueError, OverflowError) as error:  # Python's dates and times have smaller ranges than Arrow's.
        return type(error)


@settings(max_examples=settings().max_examples // 2)
@given(tables(min_rows=1, max_rows=4))
def test_a_row_of_any_table_has_the_values_that_pyarrow_gives(table):
    with tempfile.TemporaryDirectory() as folder:
        seqrecords.to_records(table, folder, quiet=True)
        data = seqrecords.load(folder)
        for i in range(len(table)):
            assert outcome(lambda i=i: data[i]) == outcome(lambda i=i: data[i : i + 1].to_arrow().to_pylist()[0])


@pytest.mark.parametrize("zone", [None, "UTC", "Europe/Berlin"])
@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_timestamps_are_those_of_pyarrow(tmp_path, unit, zone):
    table = pa.table({"at": pa.array([[-1, None, 1_720_000_000], [2**62]], pa.list_(pa.timestamp(unit, zone)))})
    seqrecords.to_records(table, tmp_path, quiet=True)
    data = seqrecords.load(tmp_path)
    assert data[0] == table[:1].to_pylist()[0]
    for i in range(2):
        assert outcome(lambda i=i: data[i]) == outcome(lambda i=i: table[i : i + 1].to_pylist()[0])


@pytest.mark.parametrize(
    "shape",
    [
        lambda data: data,
        lambda data: data[5:][:-5].shard(1, 2),
        lambda data: data.shuffle(3, buffer_bytes=2_000_000),
        lambda data: data.filter(pc.field("id") > 100)[10:],
        lambda data: data[list(range(2999, 0, -3))].map(lambda rows, seeds: {"id": rows["id"], "seed": seeds}, seed=1),
    ],
)
def test_positions_mean_the_same_as_in_a_loop(folder, shape):
    data = shape(seqrecords.load(folder))
    rows, positions = list(data), [position % len(data) for position in SOME]
    assert [data[i] for i in positions] == data[positions].to_arrow().to_pylist() == [rows[i] for i in positions]
    assert np.concatenate([batch["id"] for batch in data[positions].batches(3)]).tolist() == [
        rows[i]["id"] for i in positions
    ]


def test_a_block_is_read_once_and_then_only_its_records(folder, sizes_read):
    data = seqrecords.load(folder)
    assert [data[i] for i in SOME] == [ROWS[i] for i in SOME]
    sizes_read.clear()
    assert data[8] == ROWS[8]
    assert data[SOME].to_arrow().to_pylist() == [ROWS[i] for i in SOME]
    assert len(sizes_read) == 1 + len(set(SOME))
    assert max(sizes_read) < 4000
    assert pickle.loads(pickle.dumps(data))[8] == ROWS[8]


def test_a_record_that_fills_its_block_is_read_once(tmp_path, sizes_read):
    seqrecords.to_records(pa.table({"x": [b"a" * 1_000_000, b"b" * 1_000_000]}), tmp_path, quiet=True)
    assert seqrecords.load(tmp_path)[1] == {"x": b"b" * 1_000_000}
    assert len(sizes_read) == 1


def test_the_oldest_frames_are_forgotten(folder, sizes_read, monkeypatch):
    monkeypatch.setattr(picking, "_MAX_REMEMBERED_BYTES", 4000)  # Enough for one block.
    data = seqrecords.load(folder)
    assert [data[i]["id"] for i in (0, 1, 2000, 0)] == [0, 1, 2000, 0]
    assert sum(size > 4000 for size in sizes_read) == 3


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_compressed_shards_are_read_in_blocks(tmp_path, compression):
    seqrecords.to_records(TABLE, tmp_path, compression=compression, quiet=True)
    data = seqrecords.load(tmp_path)
    assert [data[i] for i in SOME] == data[SOME].to_arrow().to_pylist() == [ROWS[i] for i in SOME]


@pytest.mark.parametrize("is_remembered", [False, True])
@pytest.mark.parametrize("part", ["record", "length"])
def test_damage_is_found_in_a_picked_record(folder, part, is_remembered):
    strict, skipping = seqrecords.load(folder), seqrecords.load(folder, on_error="skip")
    if is_remembered:
        assert strict[0] == skipping[0] == ROWS[0]
    shard = min(folder.glob("part-*"))
    content = bytearray(shard.read_bytes())
    second_frame = int.from_bytes(content[:8], "little") + 16
    content[content.index(b"row 00001") if part == "record" else second_frame] ^= 1
    shard.write_bytes(content)
    for read in (lambda: strict[1], strict[[2000, 1]].to_arrow):
        with pytest.raises(Error, match=f"{shard.name}, byte {second_frame}: .* does not match its checksum"):
            read()
    with pytest.warns(UserWarning, match="skipped 1 damaged"):
        assert skipping[[2000, 1, 2]].to_arrow()["id"].to_pylist() == [2000, 2]
    with pytest.raises(Error, match="row 1 is a damaged record"):
        skipping[1]
    assert (skipping[2], skipping.skipped) == (ROWS[2], 1)


def test_a_shard_that_is_cut_later_is_noticed(folder):
    data = seqrecords.load(folder)
    assert data[0] == ROWS[0]
    os.truncate(min(folder.glob("part-*")), 100_000)
    with pytest.raises(Error, match="is cut short"):
        data[0]


def test_a_replaced_shard_is_read_where_it_is_kept(folder):
    data = seqrecords.load(folder)
    assert data[0] == ROWS[0]
    seqrecords.to_records(TABLE[:1], folder, mode="overwrite", keep="1d", quiet=True)
    assert [data[1], data[2000]] == [ROWS[1], ROWS[2000]]


def test_another_tools_file_that_is_rewritten_is_noticed(tmp_path):
    (path := tmp_path / "data.tfrecord").write_bytes(framed(example(a=1), example(a=2)))
    data = seqrecords.load(path)
    assert data[1] == {"a": 2}
    path.write_bytes(framed(example(a=3), example(a=4)))
    os.utime(path, (1, 1))
    with pytest.raises(Error, match="has changed since it was opened"):
        data[1]

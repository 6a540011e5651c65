"""Damaged files give the right rows or an error, never a wrong value or a silent short read."""

import codecs
import gzip
import itertools
import json
import re
import shutil
import tracemalloc
import warnings

import numpy as np
import pyarrow as pa
import pytest
from isal import igzip

import seqrecords
from readers.storage.locations import locate
from readers.tfrecord.index import Index
from readers.tfrecord.shards import DamagePolicy, ShardFile, find_index
from seqcodecs import Error
from tests.helpers.tfrecords import COMPRESS, example, framed, header

TABLE = pa.table({"id": [1, 2, 3, 4], "x": [[0.1], None, [], [2.5]]})
ROWS = TABLE.to_pylist()
compressions = pytest.mark.parametrize("compression", list(COMPRESS))


def convert(table, folder, **options):
    seqrecords.to_records(table, folder, quiet=True, **options)
    return sorted(folder.rglob("part-*"))[0]


def cuts(data):
    return [data[:at] for at in range(len(data))]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ (0xFF if at % 2 else 1 << at // 2 % 8)]) + data[at + 1 :]


def flips(data):
    return [flipped(data, at) for at in range(len(data))]


def read_or_error(source, **options):
    try:
        return seqrecords.load(source, **options).to_arrow().to_pylist()
    except Error as error:
        return str(error)


def reported_offset(found, source):
    """The offset in an error that names `source` and a position in it, or None for any other result."""
    places = (
        r", byte (\d+)(?: \+ \d+ after decompression)?: the ",
        r" is cut short: it ends at byte (\d+),",
        r" is neither Parquet nor TFRecord nor Arrow IPC, or is damaged at byte (0)$",
    )
    matches = (re.match(re.escape(str(source)) + place, str(found)) for place in places)
    return next((int(match[1]) for match in matches if match), None)


def first_difference(data, intact):
    return next((i for i, (a, b) in enumerate(zip(data, intact, strict=False)) if a != b), len(data))


def read_skipping(source, **options):
    with warnings.catch_warnings(record=True) as reports:
        warnings.simplefilter("always")
        data = seqrecords.load(source, on_error="skip", **options)
        rows = data.to_arrow().to_pylist()
    assert bool(reports) == bool(data.skipped)
    assert len(rows) + data.skipped == len(data)
    return rows, data.skipped


@compressions
@pytest.mark.parametrize("indexed", [True, False])
def test_every_cut_and_flip_of_a_shard(tmp_path, monkeypatch, compression, indexed):
    monkeypatch.setattr("readers.tfrecord.index.BLOCK_BYTES", 80)
    shard = convert(TABLE, tmp_path, compression=compression)
    if not indexed:
        shutil.rmtree(tmp_path / "_index")
    intact = shard.read_bytes()
    for data in cuts(intact) + flips(intact):
        shard.write_bytes(data)
        found = read_or_error(tmp_path)
        # Some bytes of a compressed file, such as gzip's timestamp, have no bearing on the records.
        harmless = compression != "none" and len(data) == len(intact) and found == ROWS
        offset = reported_offset(found, shard)
        assert harmless or (offset is not None and offset <= first_difference(data, intact)), found
        rows, skipped = read_skipping(tmp_path)
        assert rows == [row for row in ROWS if row in rows]
        assert len(rows) + skipped == len(ROWS)
        assert skipped == 1 or compression != "none" or len(data) < len(intact)


@compressions
def test_every_cut_and_flip_of_another_tools_file(compression):
    rows = [{"id": n, "x": [0.5] * (n + 2)} for n in range(3)]
    records = [example(**row) for row in rows]
    intact = COMPRESS[compression](framed(*records))
    spec = seqrecords.load(intact).spec
    starts = [len(framed(*records[:count])) for count in range(3)] if compression == "none" else [0]
    for data in cuts(intact)[1:] + flips(intact):
        # Nothing in the format tells a cut between two plain records from the end of a file.
        whole = [rows[:count] for count in range(3) if data == framed(*records[:count])]
        # An error names the start of the damaged record, or that of the compressed stream.
        expected = max(start for start in starts if start <= first_difference(data, intact))
        for found in (read_or_error(data), read_or_error(data, spec=spec)):
            harmless = compression != "none" and len(data) == len(intact) and found == rows
            offset = reported_offset(found, "the given bytes")
            assert harmless or found in whole or offset == expected, found
        if "neither Parquet nor TFRecord" not in found:
            kept, skipped = read_skipping(data, spec=spec)
            assert kept == [row for row in rows if row in kept]
            assert skipped or kept == rows or whole


@pytest.fixture(scope="module")
def blocks():
    """Some blocks' worth, with what looks like the end of a zlib flush in its incompressible bytes."""
    random = np.random.default_rng(0)
    return pa.table({"id": range(350), "blob": [random.bytes(10_000) + b"\0\0\xff\xff" for _ in range(350)]})


@compressions
def test_a_lost_or_damaged_index_is_rebuilt_to_the_same_blocks(tmp_path, blocks, compression):
    shard = convert(blocks, tmp_path, compression=compression)
    (path,) = (tmp_path / "_index").iterdir()
    stored, size = path.read_bytes(), shard.stat().st_size
    assert len(Index.from_bytes(stored, size, 350).blocks) == 4
    assert not any(Index.from_bytes(data, size, 350) for data in cuts(stored) + flips(stored))
    order = seqrecords.load(tmp_path).shuffle(3, buffer_bytes=1 << 20).to_arrow()
    for spoil in (lambda: path.write_bytes(flipped(stored, 20)), path.unlink):
        spoil()
        place, index = locate([shard, path])
        assert find_index(ShardFile(place, size, 350, index), DamagePolicy()).to_bytes() == stored
        assert seqrecords.load(tmp_path).shuffle(3, buffer_bytes=1 << 20).to_arrow() == order


@compressions
def test_skipping_loses_no_more_than_a_block_in_any_epoch(tmp_path, blocks, compression):
    shard = convert(blocks, tmp_path, compression=compression)
    shard.write_bytes(flipped(shard.read_bytes(), 1_500_001))
    data = seqrecords.load(tmp_path, on_error="skip", columns=["id"])
    with pytest.warns(UserWarning, match=f"skipped .* damaged record.*{shard.name}, byte") as reports:
        ids = [n for batch in data.shuffle(0).batches(64, epochs=3) for n in batch["id"].tolist()]
    lost = set(range(350)) - set(ids)
    assert lost <= set(range(100, 200))
    assert len(lost) == data.skipped == (1 if compression == "none" else len(lost)) > 0
    assert (len(ids), len(reports)) == (3 * (350 - len(lost)), 1)


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_damaged_length_before_a_large_record_counts_once(tmp_path):
    blobs = [b"a", b"b" * 3_000_000, b"c", b"d"]
    shard = convert(pa.table({"blob": blobs}), tmp_path / "ours")
    shard.write_bytes(flipped(shard.read_bytes(), len(framed(example(blob=b"a"))) + 5))
    shutil.rmtree(tmp_path / "ours" / "_index")
    for source in (tmp_path / "ours", shard.read_bytes()):
        assert read_skipping(source) == ([{"blob": blob} for blob in (b"a", b"c", b"d")], 1)


@compressions
@pytest.mark.filterwarnings("ignore:skipped")
def test_endless_epochs_end_when_all_is_damaged(tmp_path, compression):
    shard = convert(TABLE, tmp_path, compression=compression)
    shard.write_bytes(bytes(shard.stat().st_size))
    data = seqrecords.load(tmp_path, on_error="skip")
    assert list(data.batches(2, epochs=2)) == []
    with pytest.raises(Error, match="all records of an epoch are damaged"):
        list(itertools.islice(data.batches(2, epochs=None), 1))


@pytest.fixture
def peak_memory(monkeypatch):
    """Python's own allocator is the one that tracemalloc sees."""
    monkeypatch.setattr("readers.tfrecord.decompress.allocate", lambda size: np.empty(size + 64, np.uint8)[:size])
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.fixture(scope="module")
def zeros():
    """200 MB of them, as gzip."""
    return gzip.compress(bytes(10_000_000)) * 20


@compressions
@pytest.mark.parametrize(("claim", "cause"), [(2**31 - 1, "cut short"), (2**31, "2 GB"), (2**64 - 1, "2 GB")])
def test_a_length_that_claims_too_much_is_refused(peak_memory, compression, claim, cause):
    data = COMPRESS[compression](framed(example(id=1)) + header(claim) + bytes(100))
    assert cause in read_or_error(data)
    assert peak_memory() < 10e6


def test_a_claimed_length_is_not_allocated_even_if_the_gzip_data_could_be_that_long(zeros, peak_memory):
    noise = igzip.compress(np.random.default_rng(0).bytes(2_000_000))  # By its size, the file could hold 2 GB.
    assert "cut short" in read_or_error(gzip.compress(framed(example(id=1)) + header(2 * 10**9)) + zeros + noise)
    assert peak_memory() < 30e6


def test_a_gzip_bomb_is_refused(tmp_path, blocks, zeros, peak_memory):
    assert "checksum" in read_or_error(zeros)
    shard = convert(blocks[:90], tmp_path, compression="gzip")
    shard.write_bytes(zeros.ljust(shard.stat().st_size, b"\0"))
    assert "damaged" in read_or_error(tmp_path)
    assert read_skipping(tmp_path) == ([], 90)
    assert peak_memory() < 60e6


@pytest.mark.parametrize("path", ["../secret", "/secret", "a/../../secret", "..\\secret", "file:///secret"])
def test_a_shard_path_that_leaves_the_folder_is_refused(tmp_path, path):
    shutil.copy(convert(TABLE, tmp_path / "data"), tmp_path / "secret")
    spec = json.loads((tmp_path / "data" / "_spec.json").read_text())
    spec["shards"][0]["path"] = path
    (tmp_path / "data" / "_spec.json").write_text(json.dumps(spec))
    assert "leaves the dataset's folder" in read_or_error(tmp_path / "data")


def test_a_missing_shard_is_noticed_from_its_partitions_folder_too(tmp_path):
    convert(pa.table({"day": [1] * 4, "id": range(4)}), tmp_path, partition_by="day", shards=2).unlink()
    for source in (tmp_path, tmp_path / "day=1"):
        assert "is missing" in read_or_error(source)


@pytest.mark.parametrize("options", [{}, {"partition_by": "id"}, {"split": ["a=0.5", "b=0.5"], "split_by": "id"}])
def test_a_half_written_folder_never_loads(tmp_path, monkeypatch, options):
    spec = seqrecords.to_records(TABLE, tmp_path / "whole", quiet=True)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("seqrecords.conversion.commit", interrupt)
    monkeypatch.setattr("seqrecords.commit.protocol.give_up", interrupt)  # As after a kill, nothing is removed.
    with pytest.raises(KeyboardInterrupt):
        convert(TABLE, tmp_path / "half", **options)
    shard = next((tmp_path / "half").rglob("part-*"))
    for source in (tmp_path / "half", shard.parent, shard, shard.parent / "part-*"):
        assert "did not finish" in read_or_error(source)
        assert "did not finish" in read_or_error(source, spec=spec)


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")])
def test_a_spec_saved_on_windows_is_taken(tmp_path, mark, encoding):
    data = framed(example(größe=1))
    text = seqrecords.load(data).spec.to_json().replace("\n", "\r\n")
    (tmp_path / "spec.json").write_bytes(mark + text.encode(encoding))
    assert read_or_error(data, spec=tmp_path / "spec.json") == [{"größe": 1}]

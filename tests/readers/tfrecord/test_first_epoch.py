"""A plain loop over another tool's compressed files counts the rows as it reads them."""

import gzip

import numpy as np
import pytest

import seqrecords
from readers.sources import records as record_source
from readers.tfrecord import shards
from seqcodecs import Error
from tests.helpers.tfrecords import example, framed

ROWS_BY_FILE = [700, 0, 1, 450]


def frames(ids):
    return framed(*(example(id=n, blob=bytes([n % 256]) * (n * 7 % 5000)) for n in ids))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    for number, rows in enumerate(ROWS_BY_FILE):
        first = sum(ROWS_BY_FILE[:number])
        (folder / f"{number}.gz").write_bytes(gzip.compress(frames(range(first, first + rows)), 1))
    return folder


@pytest.fixture
def scans(monkeypatch):
    """Has an item for each file that was read only to find its index."""
    calls, scan_index = [], shards.scan_index
    monkeypatch.setattr(shards, "scan_index", lambda *arguments: calls.append(1) or scan_index(*arguments))
    return calls


def as_lists(batches):
    return [{key: value.tolist() for key, value in batch.items()} for batch in batches]


@pytest.mark.parametrize("size", [1, 100, 1151, 2000])
@pytest.mark.parametrize("options", [{}, {"remainder": "drop"}, {"remainder": "pad", "epochs": 2}])
def test_it_gives_the_same_batches_and_indexes_as_a_scan_and_needs_none(folder, scans, monkeypatch, size, options):
    for limit in "_MAX_READ_BYTES", "_MAX_UNSTREAMED_BYTES":
        monkeypatch.setattr(record_source, limit, 1 << 20)
    data = seqrecords.load(folder)
    batches = data.batches(size, **options)
    found, state = as_lists(batches), batches.state(0)
    assert (len(batches), len(data), scans) == (len(found), sum(ROWS_BY_FILE), [])
    scanned = seqrecords.load(folder)
    assert (len(scanned), len(scans)) == (len(data), len(ROWS_BY_FILE))
    assert found == as_lists(scanned.batches(size, **options))
    assert state == scanned.batches(size, **options).state(0)


def test_a_loop_that_is_left_early_spoils_nothing(folder):
    batches = seqrecords.load(folder).batches(10)
    assert next(iter(batches))["id"].tolist() == list(range(10))
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == list(range(sum(ROWS_BY_FILE)))


def test_files_that_have_blocks_are_scanned_so_that_threads_can_share_them(tmp_path, scans):
    (tmp_path / "a.gz").write_bytes(gzip.compress(frames(range(5))) + gzip.compress(frames(range(5, 9))))
    assert [batch["id"].tolist() for batch in seqrecords.load(tmp_path).batches(6)] == [[0, 1, 2, 3, 4, 5], [6, 7, 8]]
    assert len(scans) == 1


def test_damage_and_mismatches_name_their_file(folder, tmp_path):
    spec = seqrecords.load(folder).spec
    (tmp_path / "a.gz").write_bytes((folder / "0.gz").read_bytes())
    (tmp_path / "b.gz").write_bytes(gzip.compress(frames(range(9)))[:-12])
    with pytest.raises(Error, match=r"b\.gz, byte .* damaged or cut short"):
        as_lists(seqrecords.load(tmp_path, spec=spec).batches(10))
    (tmp_path / "b.gz").write_bytes(gzip.compress(frames(range(9)) + framed(example(id=0.5))))
    with pytest.raises(Error, match=r"b\.gz, record 9, column id"):
        as_lists(seqrecords.load(tmp_path, spec=spec).batches(10))

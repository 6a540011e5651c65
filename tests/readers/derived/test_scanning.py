"""The scan of lengths decodes one column, shows its progress, and is kept in the cache."""

import io
import shutil
import sys

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from readers.derived import scanning
from readers.sources.decoders import RecordDecoder
from readers.sources.records import RecordSource
from tests.helpers.training import ids_of, store
from tests.readers.derived.packing_rules import documents

TABLE = documents([2 * (i * 7 % 13) for i in range(300)])
TABLE = TABLE.append_column("mask", TABLE["tokens"])
OPERATIONS = {
    "pack": lambda data: data.pack(["tokens", "mask"], 40).batches(3),
    "windows": lambda data: data.windows("tokens", 5).batches(3),
    "max_elements": lambda data: data.batches(8, bucket_by="tokens", max_elements=40),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return store(TABLE, "records", tmp_path_factory.mktemp("scanned"), 5)


@pytest.fixture
def scans(monkeypatch):
    """Has an entry for each time that records are read."""
    calls, scan = [], RecordSource.scan
    monkeypatch.setattr(RecordSource, "scan", lambda source, spans: calls.append(spans) or scan(source, spans))
    return calls


@pytest.mark.parametrize("name", OPERATIONS)
def test_it_decodes_one_column_and_shows_progress(name, folder, monkeypatch):
    decoded, for_view = set(), RecordDecoder._for_view
    monkeypatch.setattr(
        RecordDecoder, "_for_view", lambda self, view: decoded.update(view.schema.names) or for_view(self, view)
    )
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    OPERATIONS[name](seqrecords.load(folder)[1:13])  # No list is empty, or `pack` would check that row's other one.
    assert decoded == {"tokens"}
    assert f"{name}:" in terminal.getvalue()


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(
    "choose",
    [
        lambda data: data,
        lambda data: data[70:250],
        lambda data: data.shuffle(0)[:100],
        lambda data: data[range(0, 300, 2)],
        lambda data: data.windows(["tokens", "mask"], 9),
    ],
)
def test_a_later_run_reads_no_record_to_start(name, choose, folder, scans, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "_CACHED_PART_BYTES", 10_000)
    expected = ids_of(OPERATIONS[name](choose(seqrecords.load(folder))))
    assert ids_of(OPERATIONS[name](choose(seqrecords.load(folder, cache=tmp_path)))) == expected
    scans.clear()
    batches = OPERATIONS[name](choose(seqrecords.load(folder, cache=tmp_path)))
    assert (len(batches), scans) == (len(expected), [])
    assert ids_of(batches) == expected


def test_the_lengths_of_other_rows_are_not_taken(folder, tmp_path):
    def halve(table):
        return pa.table({"tokens": pc.list_slice(table["tokens"], 0, 3)})

    replaced = shutil.copytree(folder, tmp_path / "records")
    variants = [
        lambda **options: seqrecords.load(replaced, **options),
        lambda **options: seqrecords.load(replaced, **options)[10:],
        lambda **options: seqrecords.load(replaced, **options)[:290],
        lambda **options: seqrecords.load(replaced, **options).filter(pc.field("id") >= 10),
        lambda **options: seqrecords.load(replaced, **options).filter(pc.field("id") < 290),
        lambda **options: seqrecords.load(replaced, **options).map(halve),
        lambda **options: seqrecords.load(replaced, shapes={"tokens": (None, 2)}, **options),
    ]
    for _ in range(2):
        for load in variants:
            assert list(load(cache=tmp_path / "cache").pack("tokens", 30)) == list(load().pack("tokens", 30))
        shutil.rmtree(replaced)
        store(documents([2 * (i * 5 % 13) for i in range(300)]), "records", tmp_path, 5)

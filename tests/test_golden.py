"""What a release wrote is still read, and is still what is written. Golden files are added to, never made again.

Each folder of tests/golden holds input.parquet, the flags that converted it in flags.txt, and the dataset in records/.
Where flags change the values or the order of the rows, output.parquet has the table that comes back.
"""

import gzip
import json
import zlib
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import seqrecords
from seqrecords.commands import convert, verify
from tests.helpers.comparing import assert_same_table
from tests.helpers.converting import files, without_parsers

CASES = sorted(path.parent for path in Path(__file__).parent.glob("golden/*/flags.txt"))
INFLATE = {".tfrecord": bytes, ".gz": gzip.decompress, ".zlib": zlib.decompress}

pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def contents(folder):
    """The compressor's output may change with its version, and with it a shard's name, size and index."""
    specs = {path.parent: json.loads(path.read_bytes()) for path in sorted(folder.glob("**/_spec.json"))}
    shards = [above / shard["path"] for above, spec in specs.items() for shard in spec["shards"]]
    if shards[0].suffix == ".tfrecord":
        return without_parsers(files(folder))
    unnamed = [spec | {"shards": [shard["rows"] for shard in spec["shards"]]} for spec in specs.values()]
    return unnamed, [INFLATE[path.suffix](path.read_bytes()) for path in shards]


def test_converting_gives_the_golden_bytes(case, tmp_path):
    flags = (case / "flags.txt").read_text().split()
    assert convert.main(["--input", str(case / "input.parquet"), "--output", str(tmp_path), *flags]) == 0
    assert contents(tmp_path) == contents(case / "records")


def test_reading_gives_the_golden_table(case):
    found = seqrecords.load(case / "records").to_arrow()
    expected = pq.read_table(case / ("output.parquet" if (case / "output.parquet").exists() else "input.parquet"))
    assert_same_table(found, expected)


def test_the_golden_indexes_and_checksums_are_sound(case, capsys):
    assert verify.main([str(case / "records"), "--against", str(case / "input.parquet")]) == 0
    assert "note" not in capsys.readouterr().out

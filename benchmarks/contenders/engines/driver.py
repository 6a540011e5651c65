"""The driver's work in a conversion of many tasks. The tasks run beforehand, so they are not timed."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pyarrow as pa

import seqrecords
from benchmarks.child import Trial
from benchmarks.values import Mismatch
from readers.parquet.footers import read_footers
from readers.storage.listing import list_files
from readers.storage.locations import locate
from seqrecords import conversion


def plan_and_commit(source: str, output: str) -> Trial:
    files, uncommitted = len(list(Path(source).glob("*.parquet"))), f"{output}-uncommitted"

    def convert() -> None:
        seqrecords.to_records(source, output, shard_size=1, quiet=True)

    with mock.patch.object(conversion, "commit", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        convert()
    os.rename(output, uncommitted)

    def check() -> None:
        if (shards := len(seqrecords.load(output).spec.shards)) != files:
            raise Mismatch(f"{shards} shards instead of {files}")

    return Trial(convert, check, output, lambda: shutil.copytree(uncommitted, output, copy_function=os.link))


def footers(source: str) -> Trial:
    files = [file for file in list_files(locate([source])) if not file.hidden]

    def read() -> int:
        return sum(sum(footer.rows) for footer in read_footers(files, pa.schema([]), None, {}).footers)

    def check() -> None:
        if (rows := read()) != len(files):
            raise Mismatch(f"{rows} rows instead of {len(files)}")

    return Trial(read, check)

"""The work that no implementation can avoid: decoding the Parquet, writing the output, reading the records."""

import os
import shutil
from pathlib import Path

import pyarrow as pa

from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.tuning import drain, fastest_decoder

CHUNK_BYTES = 1 << 20


def decode_parquet(source: str) -> Trial:
    decode = fastest_decoder(source)

    def check() -> None:
        values.compare(values.leaves(pa.Table.from_batches(decode())), values.expected(source, float32=False))

    return Trial(lambda: drain(decode()), check)


def convert(source: str, output: str, like: list[str]) -> Trial:
    """Decode the Parquet, and write files as large as those in `like`."""
    decoding = decode_parquet(source)
    sizes = [os.path.getsize(path) for path in like]
    chunk = memoryview(os.urandom(CHUNK_BYTES))

    def run() -> None:
        decoding.run()
        os.mkdir(output)
        for index, size in enumerate(sizes):
            with open(Path(output, str(index)), "wb", buffering=0) as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(chunk[: size - offset])

    def check() -> None:
        decoding.check()
        _same_size(sum(path.stat().st_size for path in Path(output).iterdir()), like)

    return Trial(run, check, output)


def copy_shards(folder: str, output: str) -> Trial:
    shards = sorted(Path(folder).glob("part-*"))

    def run() -> None:
        os.mkdir(output)
        for shard in shards:
            shutil.copyfile(shard, Path(output, shard.name))

    def check() -> None:
        _same_size(sum(path.stat().st_size for path in Path(output).iterdir()), list(map(str, shards)))

    return Trial(run, check, output, os.sync)


def _same_size(actual: int, files: list[str]) -> None:
    if actual != (wanted := sum(map(os.path.getsize, files))):
        raise values.Mismatch(f"{actual} bytes instead of {wanted}")

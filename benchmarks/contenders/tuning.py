"""Find a peer's best settings by trying them, since they differ by table and by machine."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

Choice = TypeVar("Choice")
TRIES = 2


def drain(items: Iterable[object]) -> None:
    for _ in items:
        pass


def fastest(choices: Sequence[Choice], run: Callable[[Choice], object]) -> Choice:
    """Return the choice with which `run` took the fewest CPU seconds."""

    def seconds(choice: Choice) -> float:
        start = time.process_time()
        run(choice)
        return time.process_time() - start

    return min(list(choices) * TRIES, key=seconds)


def fastest_iterable(choices: Sequence[Callable[[], Iterable[Choice]]]) -> Callable[[], Iterable[Choice]]:
    """Return the function whose items took the fewest CPU seconds. A try ends once it is slower than the best."""
    best, best_seconds = choices[0], math.inf
    for choice in list(choices) * TRIES if len(choices) > 1 else []:
        start = time.process_time()
        for _ in choice():
            if time.process_time() - start > best_seconds:
                break
        if (seconds := time.process_time() - start) < best_seconds:
            best, best_seconds = choice, seconds
    return best


@cache
def fastest_decoder(
    source: str, use: Callable[[pa.RecordBatch], object] = len
) -> Callable[[], Iterator[pa.RecordBatch]]:
    """Return a function that decodes a Parquet folder on one thread.

    It has the settings with which decoding the first file and passing its batches to `use` was fastest.
    """
    files = sorted(Path(source).glob("*.parquet"))

    def decode(paths: list[Path], rows: int, options: dict[str, int]) -> Iterator[pa.RecordBatch]:
        for path in paths:
            with pq.ParquetFile(path, pre_buffer=False, **options) as file:
                yield from file.iter_batches(rows, use_threads=False)

    ways: list[dict[str, int]] = [{}, {"buffer_size": 1 << 20}, {"memory_map": True}]
    choices = list(itertools.product([64, 256, 1024, 4096, 65536], ways))
    return partial(decode, files, *fastest(choices, lambda choice: drain(map(use, decode(files[:1], *choice)))))

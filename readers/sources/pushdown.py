"""Asks a source for a cheaper way to read. A source has only those of these methods that save it some work."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from readers.sources.base import Source
from readers.storage.cache import Cache
from readers.storage.partitions import PartitionValues
from readers.tfrecord.picking import RecordPicker
from seqcodecs.columns import Array

ChooseFiles = Callable[[Sequence[PartitionValues], Sequence[int], pa.Schema], Array]
"""Gets each file's partition and number of rows, and the schema of the keys. Returns the positions of some files."""


def project(source: Source, columns: Sequence[str]) -> Source:
    """Returns a source with the same rows, which has at least these top-level columns."""
    return source.project(columns) if hasattr(source, "project") else source


def select_files(source: Source, choose: ChooseFiles) -> Source:
    """Returns a source with only the chosen files, if it has files whose partition keys give columns."""
    return source.select_files(choose) if hasattr(source, "select_files") else source


def narrow(source: Source, start: int, stop: int) -> tuple[Source, int]:
    """Returns a source from which to read the rows `start:stop`, and the number of its first row.

    It may have fewer blocks, so that it needs less metadata. Its rows keep their numbers.
    """
    return source.narrow(start, stop) if hasattr(source, "narrow") else (source, 0)


def find_picker(source: Source) -> RecordPicker | None:
    """Returns a reader that is faster for single rows than `scan`, if the rows are records in local files."""
    return getattr(source, "picker", None)


def find_cache(source: Source) -> Cache | None:
    """Returns the cache that the source was loaded with, if its `identity` stands for all of its values."""
    return getattr(source, "cache", None)

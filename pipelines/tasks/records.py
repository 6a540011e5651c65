"""Divides TFRecord files, written by seqrecords or by another tool, into fragments."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.sources.records import RecordSource
from readers.storage.files import OpenedFile
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.columns import offsets_of
from seqcodecs.plan import Plan
from seqcodecs.wire.encoder import BATCH_BYTES, split_by_size
from seqcodecs.wire.records import group_by_size


@dataclass(frozen=True, slots=True)
class RecordRange:
    """The rows [start, stop) of one TFRecord file."""

    file: OpenedFile
    source: RecordSource  # It has only this file, so that its pickle is small.
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> "RecordRange":
        return replace(self, start=self.start + start, stop=min(self.start + stop, self.stop))

    @property
    def read_start(self) -> Hashable:
        return self.file, int(np.searchsorted(offsets_of(self.source.block_rows), self.start, "right"))

    @staticmethod
    def read(ranges: Sequence["RecordRange"], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
        # Ranges of one file are read in one scan, because a compressed block can be read only from its start.
        for file, file_ranges in groupby(ranges, lambda record_range: record_range.file):
            first, *others = file_ranges
            source = first.source
            chain = Chain(source)
            for work_item in source.scan(np.concatenate([each._spans() for each in (first, *others)])):
                rows = work_item()
                with chain.locate_errors(rows):
                    table = source.table(rows)
                first_row = int(rows.numbers[0])
                for batch in split_by_size(table):
                    yield cast_batch(batch, plan), str(file.location), first_row
                    first_row += len(batch)

    def _spans(self) -> np.ndarray:
        offsets = offsets_of(self.source.block_rows)
        blocks = np.arange(np.searchsorted(offsets, self.start, "right") - 1, np.searchsorted(offsets, self.stop))
        starts = np.maximum(self.start, offsets[blocks]) - offsets[blocks]
        stops = np.minimum(self.stop, offsets[blocks + 1]) - offsets[blocks]
        return np.column_stack([blocks, starts, stops])


def list_record_ranges(source: RecordSource) -> tuple[list[OpenedFile], list[tuple[RecordRange, int]]]:
    """Returns the files of a source, and its ranges of complete blocks with their sizes before compression."""
    files = []
    ranges = []
    for file, file_source in source.split_by_file():
        files.append(file)
        offsets = offsets_of(file_source.block_rows).tolist()
        for blocks in group_by_size(file_source.block_bytes, BATCH_BYTES):
            size = int(file_source.block_bytes[blocks].sum())
            ranges.append((RecordRange(file, file_source, offsets[blocks.start], offsets[blocks.stop]), size))
    return files, ranges

"""Divides TFRecord files, written by seqrecords or by another tool, into fragments."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.batching.order import Slice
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
        # Adjacent ranges are read together, because a compressed block can be read only from its start.
        merged: list[RecordRange] = []
        for current in ranges:
            if merged and (merged[-1].source, merged[-1].stop) == (current.source, current.start):
                merged[-1] = replace(merged[-1], stop=current.stop)
            else:
                merged.append(current)
        for current in merged:
            first_row = current.start
            for table in Chain(current.source).then(Slice(current.start, current.stop)).tables():
                for batch in split_by_size(table):
                    yield cast_batch(batch, plan), str(current.file.location), first_row
                    first_row += len(batch)


def list_record_ranges(source: RecordSource) -> tuple[list[OpenedFile], list[RecordRange], list[int]]:
    """Returns the files of a source, its ranges of complete blocks, and their sizes before compression."""
    files, ranges, sizes = [], [], []
    for file, file_source in source.split_by_file():
        files.append(file)
        offsets = offsets_of(file_source.block_rows).tolist()
        for blocks in group_by_size(file_source.block_bytes, BATCH_BYTES):
            ranges.append(RecordRange(file, file_source, offsets[blocks.start], offsets[blocks.stop]))
            sizes.append(int(file_source.block_bytes[blocks].sum()))
    return files, ranges, sizes

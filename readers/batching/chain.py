"""A source together with the operations that have been applied to it."""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from readers.batching.map import Map
from readers.batching.order import Ordering, Shuffle
from readers.sources.base import RowDecoder, Rows, Source
from seqcodecs.errors import MismatchError

Operation = Ordering | Map


@dataclass(frozen=True, eq=False)
class Chain:
    source: Source
    operations: tuple[Operation, ...] = ()

    def then(self, operation: Operation) -> "Chain":
        return Chain(self.source, (*self.operations, operation))

    @cached_property
    def ordering(self) -> list[Ordering]:
        """The operations that choose and order rows. A shuffle that follows another one replaces it."""
        ordering: list[Ordering] = []
        for operation in self.operations:
            if isinstance(operation, Shuffle) and ordering and isinstance(ordering[-1], Shuffle):
                ordering.pop()
            if not isinstance(operation, Map):
                ordering.append(operation)
        return ordering

    @cached_property
    def maps(self) -> list[Map]:
        return [operation for operation in self.operations if isinstance(operation, Map)]

    @property
    def decoder(self) -> RowDecoder:
        """The decoder for the result of `apply_maps`."""
        return self.maps[-1] if self.maps else self.source

    def apply_maps(self, rows: Rows) -> Rows:
        if self.maps and not len(rows):
            return self.decoder.no_rows()
        decoder: RowDecoder = self.source
        for operation in self.maps:
            rows, decoder = operation.apply(_decode_table(decoder, rows), rows.numbers), operation
        return rows

    def table(self, rows: Rows) -> pa.Table:
        return _decode_table(self.decoder, self.apply_maps(rows))


def _decode_table(decoder: RowDecoder, rows: Rows) -> pa.Table:
    try:
        return decoder.table(rows)
    except MismatchError as error:
        raise error.with_remedy(decoder.remedy(error)) from None

"""Holds the rows of a mix, each as its own source returned it, and decodes them together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.derived.window_rows import decode_batch
from readers.sources.base import RowDecoder, Rows
from readers.sources.decoders import ArrowDecoder, RecordDecoder
from readers.threads import lazy_property
from seqcodecs import Spec
from seqcodecs.arrow.rebuild import join
from seqcodecs.arrow.take import take_rows
from seqcodecs.columns import Array, Columns
from seqcodecs.merge import merge_specs
from seqcodecs.plan import Layout, Plan, make_plan
from seqcodecs.wire.records import Records


@dataclass(frozen=True)
class MixedRows:
    sources: Array  # The source of each row.
    parts: Sequence[Rows]  # The rows of each source, in order.
    epochs: Sequence[Array]  # For each source, the epoch of that source in which it gave each row.

    def positions(self) -> Array:
        """Returns where each row is in the concatenation of the parts."""
        positions = np.empty(len(self.sources), np.int64)
        positions[np.argsort(self.sources, kind="stable")] = np.arange(len(self.sources))
        return positions

    def __getitem__(self, index: slice | Array) -> "MixedRows":
        sources = self.sources[index]
        indexes: list[slice | Array]
        if isinstance(index, slice):
            starts = np.bincount(self.sources[: index.start or 0], minlength=len(self.parts)).tolist()
            counts = np.bincount(sources, minlength=len(self.parts)).tolist()
            indexes = [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]
        else:
            positions = self.positions()[index]
            part_starts = np.cumsum([0, *map(len, self.parts)])
            indexes = [positions[sources == i] - part_starts[i] for i in range(len(self.parts))]
        parts = [part[part_index] for part, part_index in zip(self.parts, indexes, strict=True)]
        return MixedRows(sources, parts, [epochs[i] for epochs, i in zip(self.epochs, indexes, strict=True)])

    def size_in_bytes(self) -> int:
        return sum(part.size_in_bytes() for part in self.parts)

    def valid_mask(self) -> Array | None:
        masks = [part.valid_mask() for part in self.parts]
        if all(mask is None for mask in masks):
            return None
        full_masks = [
            np.ones(len(part), np.bool_) if mask is None else mask for part, mask in zip(self.parts, masks, strict=True)
        ]
        return np.concatenate(full_masks)[self.positions()]

    @classmethod
    def join(cls, chunks: Sequence["MixedRows"]) -> "MixedRows":
        parts_by_source = zip(*(chunk.parts for chunk in chunks), strict=True)
        return cls(
            np.concatenate([chunk.sources for chunk in chunks]),
            [Rows.join([part for part in parts if len(part)] or parts[:1]) for parts in parts_by_source],
            [np.concatenate(epochs) for epochs in zip(*(chunk.epochs for chunk in chunks), strict=True)],
        )


@dataclass(frozen=True, eq=False)
class MixDecoder(ArrowDecoder):
    """Decodes MixedRows with the merged spec of the chains."""

    chains: tuple[Chain, ...]
    fractions: Array  # The part of the rows that each chain gives.
    rows: int

    @lazy_property
    def row_bytes(self) -> float:
        """The mean size of a row before it is decoded."""
        return float(self.fractions @ [chain.source.block_bytes.sum() / chain.source.rows for chain in self.chains])

    @lazy_property
    def expanded_row_bytes(self) -> float:
        sizes = [
            max([chain.source.decoder.expanded_row_bytes, *(operation.row_bytes for operation in chain.maps)])
            for chain in self.chains
        ]
        return float(self.fractions @ sizes) + self.row_bytes if any(sizes) else 0

    @lazy_property
    def spec(self) -> Spec:
        specs = [chain.decoder.spec for chain in self.chains]
        layout = specs[0].layout if self._has_one_layout else Layout()
        by_name = {
            f"source {i} of the mix": replace(spec, layout=layout, rows=chain.rows, shards=())
            for i, (spec, chain) in enumerate(zip(specs, self.chains, strict=True))
        }
        return replace(merge_specs(by_name), rows=self.rows)

    @lazy_property
    def plan(self) -> Plan:
        return make_plan(self.spec.schema)

    @property
    def _has_one_layout(self) -> bool:
        return len({chain.decoder.spec.layout for chain in self.chains}) == 1

    @lazy_property
    def _record_decoder(self) -> RowDecoder | None:
        """A decoder for the records of all chains, if they all give records of converted data with the same columns."""
        names = set(self.plan.by_name)
        for chain in self.chains:
            spec = chain.decoder.spec
            gives_records = isinstance(chain.decoder.empty_rows().data, Records)
            is_plain = not (spec.layout.foreign or spec.casts or spec.folder_columns)
            if not gives_records or not is_plain or set(spec.plan.by_name) != names:
                return None
        # The records may also have columns that were not loaded.
        return RecordDecoder(self.spec, self.spec, strict=False) if self._has_one_layout else None

    def empty_rows(self) -> Rows:
        nothing = np.zeros(0, np.int64)
        parts = [chain.source.decoder.empty_rows() for chain in self.chains]
        return Rows(MixedRows(nothing.astype(np.uint16), parts, [nothing] * len(parts)), nothing)

    def columns(self, rows: Rows, view: Spec) -> Columns:
        if self._record_decoder:
            return self._record_decoder.columns(_interleave_records(rows), view)
        return super().columns(self._interleave_batches(rows), view)

    def table(self, rows: Rows) -> pa.Table:
        if self._record_decoder:
            return self._record_decoder.table(_interleave_records(rows))
        return super().table(self._interleave_batches(rows))

    def _interleave_batches(self, rows: Rows) -> Rows:
        """Applies the maps of each chain, and returns all rows as one batch."""
        mixed = rows.data
        assert isinstance(mixed, MixedRows)
        if not len(rows):
            return super().empty_rows()
        batches = []
        for chain, part, epochs in zip(self.chains, mixed.parts, mixed.epochs, strict=True):
            if not len(part):
                continue
            with chain.locate_errors(part):
                batches.append(decode_batch(chain.decoder, chain.apply_maps(part, epochs), self.concat_plan))
        return Rows(take_rows(join(batches), mixed.positions()), rows.numbers)


def _interleave_records(rows: Rows) -> Rows:
    assert isinstance(rows.data, MixedRows)
    return Rows(Rows.join(rows.data.parts)[rows.data.positions()].data, rows.numbers)

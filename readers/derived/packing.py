"""A source whose rows are packs: whole rows of another source, whose lists are joined."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.batching.steps.grouping import MAX_CAPACITY, GroupedRows, group_packs, number_segments
from readers.derived.groups import Groups
from readers.derived.scanning import first_row_of, require_fixed_rows, scan_lengths, without_shuffles
from readers.derived.selection import take_rows
from readers.derived.window_rows import Windowing, decode_batch, find_lists
from readers.derived.windows import Windows
from readers.sources.base import Rows
from readers.sources.decoders import ArrowDecoder
from readers.threads import lazy_property
from seqcodecs import Error, Spec
from seqcodecs.arrow.lists import elements_of
from seqcodecs.columns import Array, Columns, offsets_of
from seqcodecs.errors import MismatchError, RowError, UsageError
from seqcodecs.plan import Plan, make_plan
from seqcodecs.profile import Profile
from seqcodecs.schema import schemas

ADDED_COLUMNS = ("segment_ids", "positions")


def pack_rows(chain: Chain, columns: list[str], length: int, long: str) -> Chain:
    require_fixed_rows(chain, "pack")
    for name in set(ADDED_COLUMNS).intersection(chain.decoder.schema.names):
        raise UsageError(f"pack adds a column {name}, and there is one already; leave that out, or rename it with map")
    lists = find_lists(make_plan(chain.decoder.schema), columns, "pack")
    # The windows of a row are its pieces. With the largest stride, there is only the first one.
    pieces = Windowing(tuple(node.name for node in lists), length, length if long == "split" else MAX_CAPACITY, True)
    chain = without_shuffles(chain)
    base, first_row = Chain(chain.source, tuple(chain.maps)), first_row_of(chain)

    first_list = replace(pieces, lists=pieces.lists[:1])  # The others are compared with it when they are decoded.
    lengths = np.full(chain.rows, -1, np.int32)  # A damaged record keeps this length, and is left out.
    for positions, measured in scan_lengths(chain, lists[:1], "pack", first_list.measure_rows):
        if long == "error" and (is_too_long := measured > length).any():
            row = int(is_too_long.argmax())
            raise Error(
                f"{chain.source.locate_row(first_row + int(positions[row]))}, column {lists[0].name}: its list has"
                f' {measured[row]} elements, and a pack has at most {length}; pass long="split" or "keep_first"'
            )
        lengths[positions] = measured
    if len(lists) > 1 and len(empty_rows := np.flatnonzero(lengths == 0)):
        # These rows are left out, and so never decoded. Measuring them raises if another of their lists has elements.
        list(scan_lengths(take_rows(chain, empty_rows), lists, "pack", pieces.measure_rows))
    if len(lengths) and lengths.max() > length:
        offsets, lengths = _cut_into_pieces(lengths, pieces)
        base, first_row = Chain(Windows(base, first_row, pieces, offsets)), 0
    description = f"packs of {length} elements of {list(pieces.lists)}"
    return Chain(Packs(base, first_row, group_packs(lengths, length), description, pieces), origins=chain.origins)


def _cut_into_pieces(lengths: Array, pieces: Windowing) -> tuple[Array, Array]:
    """Returns the first piece of each row, followed by the number of pieces, and the length of each piece."""
    counts = pieces.count(lengths) * (lengths >= 0)
    offsets = offsets_of(counts)
    piece_lengths = np.full(offsets[-1], pieces.size, np.int32)
    has_pieces = counts > 0
    last_lengths = np.minimum(lengths - (counts - 1) * pieces.stride, pieces.size)
    piece_lengths[offsets[1:][has_pieces] - 1] = last_lengths[has_pieces]
    return offsets.astype(np.int32) if offsets[-1] <= MAX_CAPACITY else offsets, piece_lengths


@dataclass(frozen=True, eq=False)
class Packs(Groups):
    """The maps of the base run when its rows are read. Without maps, the rows are decoded only for their batch."""

    pieces: Windowing  # Its lists are those that are joined, and its size is the length of a pack.

    @lazy_property
    def decoder(self) -> "_PackDecoder":
        return _PackDecoder(self.base, self.pieces, self.rows, len(self.grouping.labels))

    def _finish_members(self, members: Rows) -> Rows:
        return self._apply_maps(members)

    def project(self, columns: Sequence[str]) -> Self:
        stored = [name for name in columns if name not in ADDED_COLUMNS]
        return self._with_columns([*stored, *self.pieces.columns_in(self.decoder.plan)])


@dataclass(frozen=True, eq=False)
class _PackDecoder(ArrowDecoder):
    """Decodes the members of GroupedRows, and puts other offsets on their values."""

    base: Chain
    pieces: Windowing
    rows: int
    members: int  # The rows of the base that were packed.

    @lazy_property
    def plan(self) -> Plan:
        added = [pa.field(name, pa.list_(pa.int32())) for name in ADDED_COLUMNS]
        fields = self.pieces.change_fields(self.base.decoder.schema, lambda f: pa.field(f.name, pa.list_(f.type)))
        return make_plan(pa.schema([*fields, *added]))

    @lazy_property
    def spec(self) -> Spec:
        base_spec = self.base.decoder.spec
        known, profile = base_spec.profile, Profile()
        joined = [base_spec.plan.by_name[name][0] for name in self.pieces.lists]
        for node in base_spec.plan.nodes:
            if node in joined or (not node.depth and self.pieces.is_above_list(node.name, node.arrow)):
                continue  # A row in which this is null has been left out.
            is_joined = bool(node.lists) and base_spec.plan.nodes[node.lists[0]] in joined
            node_id = node.id if is_joined else (node.name, node.depth + 1)
            if node.id in known.lengths:
                profile.lengths[node_id] = known.lengths[node.id]
            if node.id in known.nulls:
                profile.nulls.add(node_id)
            if node.id in known.categories:
                profile.categories[node_id] = known.categories[node.id]
        plan = self.plan
        return Spec(plan.schema, plan.layout, profile.finalized(plan), self.rows, inferred=base_spec.inferred)

    @lazy_property
    def expanded_row_bytes(self) -> float:
        """Counts an int32 for each element, which may take far less in a record, and gets two more in a pack."""
        return max(self.base.decoder.expanded_row_bytes * self.members / max(self.rows, 1), 4 * self.pieces.size)

    @lazy_property
    def _member_plan(self) -> Plan:
        return make_plan(schemas.concat_safe(self.base.decoder.schema))

    def empty_rows(self) -> Rows:
        members = self.base.decoder.empty_rows()
        return Rows(GroupedRows(members, np.zeros(1, np.int64)), members.numbers)

    def columns(self, rows: Rows, view: Spec) -> Columns:
        try:
            return super().columns(self._join(rows), view)
        except MismatchError:  # The base can tell which member it is, and the remedy.
            assert isinstance(rows.data, GroupedRows)
            with self.base.locate_errors(rows.data.members):
                self.base.decoder.columns(rows.data.members, self.base.decoder.spec)
            raise

    def table(self, rows: Rows) -> pa.Table:
        return super().table(self._join(rows))

    def remedy(self, error: MismatchError) -> str:
        return self.base.decoder.remedy(error)

    def _join(self, rows: Rows) -> Rows:
        """Returns the packs as Arrow data."""
        assert isinstance(rows.data, GroupedRows)
        if not len(rows):
            return super().empty_rows()
        members, member_offsets = rows.data.members, rows.data.offsets
        with self.base.locate_errors(members):
            batch = decode_batch(self.base.decoder, members, self._member_plan)
            lengths = self.pieces.measure(pa.Table.from_batches([batch]))
        segment_offsets = offsets_of(lengths)
        element_offsets = segment_offsets[member_offsets]
        is_wrong = np.logical_or.reduceat(lengths == 0, member_offsets[:-1])
        is_wrong |= np.diff(element_offsets) > self.pieces.size
        if is_wrong.any():
            cause = "a map gave lists of other lengths than when they were measured; it must be deterministic"
            raise RowError(int(is_wrong.argmax()), None, cause)
        # With the list type of the schema, a table needs no cast.
        is_large = element_offsets[-1] > MAX_CAPACITY
        make_lists = (pa.LargeListArray if is_large else pa.ListArray).from_arrays
        offset_type = pa.int64() if is_large else pa.int32()
        by_member, by_element = pa.array(member_offsets, offset_type), pa.array(element_offsets, offset_type)

        def pack(name: str, array: pa.Array) -> pa.Array:
            if name in self.pieces.lists:
                return make_lists(by_element, elements_of(array, None)[1])
            if not self.pieces.is_above_list(name, array.type):
                return make_lists(by_member, array)
            names = [field.name for field in array.type]
            return pa.StructArray.from_arrays(list(map(pack, (f"{name}.{n}" for n in names), array.flatten())), names)

        added = [make_lists(by_element, numbers) for numbers in number_segments(segment_offsets, member_offsets)]
        names = batch.schema.names
        packs = pa.record_batch([*map(pack, names, batch.columns), *added], names=[*names, *ADDED_COLUMNS])
        return Rows(packs, rows.numbers)

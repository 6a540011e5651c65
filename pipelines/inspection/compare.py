"""Compares records with the Parquet that they came from: row by row, or in any order."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.parquet.footers import leaf_names
from readers.sources.base import Rebatcher, Rows
from readers.sources.discovery import Discovered
from readers.sources.records import RecordSource
from readers.storage.locations import Location
from seqcodecs import Error
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import rebuild
from seqcodecs.columns import Array, Column, Columns
from seqcodecs.errors import RowError
from seqcodecs.merge import first_loss
from seqcodecs.plan import Node, Plan, Type, make_plan
from seqcodecs.schema import schemas
from seqcodecs.wire.encoder import Encoder

from ..job.options import Options
from ..reporting import pluralize
from ..tasks.inputs import Input, open_input, read_fragments
from .text import printable, show_value

_BUCKETS = 1 << 18
_MAX_BUCKETS = 16  # Of those that differ, to look into.


@dataclass(frozen=True)
class _Stretch:
    """Rows of either side, in the form that the records' plan gives them."""

    columns: Columns
    origin: str | RecordSource
    first: int

    def place(self, row: int) -> str:
        if isinstance(self.origin, str):
            return f"{self.origin}, row {self.first + row}"
        return self.origin.locate_row(self.first + row)


def _expected(source: RecordSource, given: Input) -> Iterator[_Stretch]:
    for batch, origin, first in read_fragments(given.fragments, make_plan(given.schema)):
        try:
            columns = flatten(batch, source.spec.plan)
        except Error as error:
            raise Error(f"{origin} does not have the records' types: {error}") from None
        yield _Stretch(columns, origin, first)


def _decoded(source: RecordSource, rows: Rows) -> _Stretch:
    with Chain(source).locate_errors(rows):
        columns = source.columns(rows, source.spec)
        if any(leaf.type is Type.DECIMAL for leaf in columns.plan.leaves):  # Older records may have a smaller scale.
            columns = flatten(rebuild(columns, {}), columns.plan)
        return _Stretch(columns, source, int(rows.numbers[0]))


def difference_in_order(source: RecordSource, given: Input) -> str | None:
    """The first value that differs in any bit. Both sides must have as many rows."""
    records = Rebatcher(Chain(source).stream(lambda rows: rows))
    for expected in _expected(source, given):
        found = _decoded(source, Rows.join(records.take(expected.columns.rows)))
        differing = []
        for node in source.spec.plan.nodes:
            # Below a list whose lengths differ, entries are out of step. But that list is in an earlier row, or this.
            if (
                entry := _first_difference(node, expected.columns.nodes[node.index], found.columns.nodes[node.index])
            ) >= 0:
                differing.append((expected.columns.row_of(node, entry), node.index, entry))
        if differing:
            row, index, entry = min(differing)
            node = source.spec.plan.nodes[index]
            return (
                f"{found.place(row)}, column {printable(node.name)}: {_shown(found.columns, node, entry)} stands where"
                f" {expected.place(row)} has {_shown(expected.columns, node, entry)}"
            )
    return None


def _first_difference(node: Node, expected: Column, found: Column) -> int:
    """The entry, or -1."""
    pairs = []
    if expected.nulls is not None or found.nulls is not None:
        either = np.zeros_like(expected.nulls if found.nulls is None else found.nulls)
        pairs.append([either if column.nulls is None else column.nulls for column in (expected, found)])
    if expected.values is not None:
        pairs.append([_bits(node, column.values) for column in (expected, found)])
    entries = []
    if expected.offsets is not None and found.offsets is not None:
        lengths = [np.diff(column.offsets) for column in (expected, found)]
        if node.type is Type.DECIMAL:  # A null that was left out has no digits, and one in Arrow those of zero.
            pairs.append([_digits(column) for column in (expected, found)])
        else:
            pairs.append(lengths)
        if node.type is Type.BYTES:
            texts = [column.text[column.offsets[0] : column.offsets[-1]] for column in (expected, found)]
            if (at := _first_unequal(*texts)) is not None:
                entries.append(int(np.searchsorted(expected.offsets, expected.offsets[0] + at, "right")) - 1)
    entries += [entry for pair in pairs if (entry := _first_unequal(*pair)) is not None]
    return min(entries, default=-1)


def _first_unequal(a: Array, b: Array) -> int | None:
    unequal = a[: len(b)] != b[: len(a)]
    return int(unequal.argmax()) if unequal.any() else None


def _bits(node: Node, values: Array) -> Array:
    if node.type is Type.FLOAT:  # The layout does not promise such a NaN's payload.
        values = np.where(np.isnan(values), values.dtype.type("nan"), values)
    return values.view(f"u{values.itemsize}")


def _digits(column: Column) -> Array:
    digits = column.strings()
    return digits if column.nulls is None else np.where(column.nulls, None, digits)  # type: ignore[call-overload]


def _shown(columns: Columns, node: Node, entry: int) -> str:
    column = columns.nodes[node.index]
    if column.nulls is not None and column.nulls[entry]:
        return "null"
    if node.type is Type.STRUCT:
        return "a struct"
    if column.offsets is None:
        return str(column.values[entry])
    start, stop = column.offsets[entry : entry + 2]
    if node.type is Type.LIST:
        return f"a list of {stop - start:,}"
    text = column.text[start:stop].tobytes()
    return text.decode() if node.type is Type.DECIMAL else show_value(pa.scalar(text))


def _digests(encoder: Encoder, stretch: _Stretch) -> Array:
    """Two words for each row. Encoding both sides afresh gives equal values equal bytes, however they were stored."""
    columns = stretch.columns
    for node in columns.plan.leaves:
        if node.type is Type.FLOAT:
            column = columns.nodes[node.index]
            columns.nodes[node.index] = column._replace(values=_bits(node, column.values).view(column.values.dtype))
    try:
        encoded = encoder.encode(columns)
    except RowError as error:
        raise error.at(stretch.place(error.row)) from None
    data = encoded.data.data
    digests = b"".join(hashlib.sha256(data[a:b]).digest() for a, b in pairwise(encoded.offsets.tolist()))
    return np.frombuffer(digests, np.uint64).reshape(-1, 4)[:, :2]


def difference_in_any_order(source: RecordSource, given: Input) -> str | None:
    """Adds the digests of one side's rows, and takes away the other's. Only buckets that do not cancel are searched."""
    encoder = Encoder(source.spec.plan)

    def both() -> Iterator[tuple[int, _Stretch, Array, Array]]:
        found = Chain(source).stream(partial(_decoded, source))
        for sign, side in ((1, _expected(source, given)), (-1, found)):
            for stretch in side:
                digests = _digests(encoder, stretch)
                yield sign, stretch, (digests[:, 0] % np.uint64(_BUCKETS)).astype(np.int64), digests[:, 1]

    sums = np.zeros(_BUCKETS, np.uint64)
    for sign, _, buckets, words in both():
        (np.add if sign > 0 else np.subtract).at(sums, buckets, words)
    if not len(wrong := np.flatnonzero(sums)):
        return None
    counts, places = Counter[int](), dict[tuple[int, int], str]()
    for sign, stretch, buckets, words in both():
        for row in np.flatnonzero(np.isin(buckets, wrong[:_MAX_BUCKETS])).tolist():
            counts[int(words[row])] += sign
            if (sign, int(words[row])) not in places:
                places[sign, int(words[row])] = stretch.place(row)
    lines = []
    for sign, other in ((1, "the records"), (-1, "the source")):
        if unmatched := [
            (place, counts[word]) for (of, word), place in places.items() if of == sign and counts[word] * sign > 0
        ]:
            more = sum(abs(count) for _, count in unmatched) - 1
            others = f" (and {'at least ' * (len(wrong) > _MAX_BUCKETS)}{pluralize(more, 'other')})" if more else ""
            lines.append(f"{unmatched[0][0]}{others} has no equal in {other}")
    return "; ".join(lines)


def compare_with_source(source: RecordSource, against: list[str], found: Discovered) -> None:
    # The records may lie inside their source's folder, and are not part of it.
    output: Location = found.datasets[0].folder if found.datasets else found.files[0].location
    output = output.parent if found.datasets and found.datasets[0].spec.split else output
    given = open_input(against, output, Options(columns=tuple(source.schema.names)))
    if (rows := sum(map(len, given.fragments))) != source.rows:
        lone = len(found.datasets) == 1 and found.datasets[0].spec.split
        hint = f"; they are one split, so verify {output}, which has all" if lone else ""
        raise Error(f"the records have {pluralize(source.rows, 'row')}, and the source has {rows:,}{hint}")
    narrowed = any(dataset.spec.doubles == "float32" for dataset in found.datasets) or source.spec.layout.foreign
    compared = [leaf.name for leaf in make_plan(given.schema).leaves if leaf.name in source.spec.plan.by_name]
    loss = compared and first_loss(make_plan(schemas.select(given.schema, compared)), source.spec.plan)
    if loss and not narrowed:
        raise Error(f"unlike the records, the source has {loss}")
    in_order = difference_in_order(source, given)
    if in_order and (in_any_order := difference_in_any_order(source, given)):
        regrouped = any(dataset.spec.partition_by or dataset.spec.split for dataset in found.datasets)
        raise Error(in_any_order if regrouped else in_order)
    how = ", in another order of rows" * bool(in_order) + ", with doubles rounded to float32" * narrowed
    print(f"Every value in {pluralize(len(source.schema), 'column')} equals the source's{how}.")
    with suppress(Error):  # The files need not agree on the columns that were left out.
        if others := list(_left_out(open_input(against, output, Options()).schema, source.spec.plan)):
            print(f"Only the source has: {', '.join(map(printable, others))}.")


def _left_out(schema: pa.Schema, plan: Plan) -> Iterator[str]:
    """Whole columns, and leaves of the others. They may be what no record can hold, so they are not planned."""
    columns, leaves = set(plan.schema.names), {(leaf.column, leaf.name) for leaf in plan.leaves}
    for field in schema:
        if field.name not in columns:
            yield field.name
        else:
            yield from (name for name in leaf_names(field, field.name) if (field.name, name) not in leaves)

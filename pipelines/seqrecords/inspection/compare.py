"""Compares records with the Parquet that they came from: row by row, or in any order."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.discovery.discover import Discovered
from readers.parquet.footers import leaf_names
from readers.sources.base import Rebatcher, Rows
from readers.sources.factory import LoadOptions, open_records
from readers.sources.records import RecordSource
from readers.storage.layout import is_split_folder
from readers.storage.locations import Location
from seqcodecs import Error
from seqcodecs.arrow import vectors
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import rebuild
from seqcodecs.columns import Array, Column, Columns
from seqcodecs.errors import RowError
from seqcodecs.merge import first_loss
from seqcodecs.plan import Node, Plan, Type, make_plan
from seqcodecs.schema import schemas
from seqcodecs.schema.leaf_types import LeafTypes
from seqcodecs.wire.encoder import Encoder
from seqrecords.inspection.text import format_value, printable
from seqrecords.job.options import Options
from seqrecords.job.renaming import Renames, rename_batch, rename_schema, renamed_schema
from seqrecords.reporting import pluralize
from seqrecords.tasks.inputs import Input, open_input, read_fragments

_BUCKETS = 1 << 18  # To compare in any order, rows are distributed over this many buckets by their hash.
_MAX_SEARCHED_BUCKETS = 16  # Only this many of the buckets that differ are searched for unmatched rows.

# The two sides of a comparison. Each is also the sign with which the rows of that side are counted.
_PARQUET = 1
_RECORDS = -1


@dataclass(frozen=True)
class _LocatedRows:
    """Consecutive rows of either side, flattened by the records' plan, and where they came from."""

    columns: Columns
    origin: str | RecordSource  # The name of a Parquet file, or the records.
    first_row: int  # The position of the first row in `origin`.

    def locate_row(self, row: int) -> str:
        if isinstance(self.origin, str):
            return f"{self.origin}, row {self.first_row + row}"
        return self.origin.locate_row(self.first_row + row)


def compare_with_source(discovered: Discovered, against: list[str], options: LoadOptions, renames: Renames) -> None:
    """Raises an Error if the records differ from the Parquet at the paths `against`. Otherwise prints a summary."""
    records = open_records(discovered, replace(options, types={}))  # A cast could make unequal values equal.
    datasets, plan = discovered.datasets, records.decoder.spec.plan
    # The records may be inside their source's folder, so `open_input` needs their location to skip them.
    output: Location = datasets[0].folder if datasets else discovered.files[0].location
    if datasets and datasets[0].spec.split and not output.is_bucket:
        output = output.parent
    # The shapes make lists of another tool's keys that have one value, where the records have lists.
    lists = {column.name: (None,) for column in plan.children[-1] if column.type is Type.LIST}
    source_options = Options(
        types=options.types, shape=lists, input_split=options.split, rename=renames, retry_seconds=options.retry_seconds
    )
    columns = (*records.decoder.schema.names, *_sparse_vector_fields(plan))
    columns = tuple(map(source_options.name_in_input, columns))
    parquet = open_input(against, output, replace(source_options, columns=columns))
    read_parquet = partial(_read_parquet, records, parquet, options.types, renames)

    parquet_rows = sum(map(len, parquet.fragments))
    if parquet_rows != records.rows:
        is_single_split = len(datasets) == 1 and is_split_folder(datasets[0].folder, datasets[0].spec)
        hint = f"; they are one split, so verify {output}, which has all" if is_single_split else ""
        raise Error(f"the records have {pluralize(records.rows, 'row')}, and the source has {parquet_rows:,}{hint}")

    # The Parquet is flattened by the records' plan, so a difference would be hidden if that drops or rounds values.
    doubles_rounded = any(dataset.spec.doubles == "float32" for dataset in datasets) or plan.layout.foreign
    _refuse_losses(rename_schema(parquet.schema, renames), plan, doubles_rounded)

    ordered_difference = _compare_in_order(records, read_parquet())
    if ordered_difference:
        unordered_difference = _compare_in_any_order(records, read_parquet)
        if unordered_difference:
            regrouped = any(dataset.spec.partition_by or dataset.spec.split for dataset in datasets)
            raise Error(unordered_difference if regrouped else ordered_difference)

    caveats = ""
    if ordered_difference:
        caveats += ", in another order of rows"
    if doubles_rounded:
        caveats += ", with doubles rounded to float32"
    print(f"Every value in {pluralize(len(records.decoder.schema), 'column')} equals the source's{caveats}.")
    full_schema = renamed_schema(schemas.without_index(parquet.full_schema), renames)
    if omitted := list(_omitted_names(full_schema, plan)):
        print(f"Only the source has: {', '.join(map(printable, omitted))}.")


def _sparse_vector_fields(plan: Plan) -> Iterator[str]:
    """Yields the fields of Spark's vectors that were converted by name, so that the source's stay sparse too."""
    for node in plan.nodes:
        if node.type is Type.STRUCT and {field.name for field in node.arrow} <= set(vectors.FIELDS):
            yield from (child.name for child in plan.children[node.index])


def _refuse_losses(source: pa.Schema, plan: Plan, doubles_rounded: bool) -> None:
    """Refuses a source whose values `plan` would change. `doubles_rounded` allows doubles and decimals as float32."""
    exact_leaves = []
    for leaf in make_plan(source).leaves:
        if leaf.name not in plan.by_name:
            continue
        is_wide = leaf.arrow == pa.float64() or pa.types.is_decimal(leaf.arrow)
        if not (doubles_rounded and is_wide and plan.by_name[leaf.name][-1].arrow == pa.float32()):
            exact_leaves.append(leaf.name)
    if exact_leaves and (loss := first_loss(make_plan(schemas.select(source, exact_leaves)), plan)):
        raise Error(f"unlike the records, the source has {loss}")


def _omitted_names(schema: pa.Schema, plan: Plan) -> Iterator[str]:
    """Yields the columns of `schema` that are missing from `plan`, and the missing leaves of the other columns.

    It makes no plan for `schema`, because the missing fields may have types that no record can store.
    """
    planned_columns = set(plan.schema.names)
    planned_leaves = {(leaf.column, leaf.name) for leaf in plan.leaves}
    for field in schema:
        if field.name not in planned_columns:
            yield field.name
        else:
            yield from (name for name in leaf_names(field, field.name) if (field.name, name) not in planned_leaves)


def _read_parquet(records: RecordSource, parquet: Input, types: LeafTypes, renames: Renames) -> Iterator[_LocatedRows]:
    for batch, origin, first_row in read_fragments(parquet.fragments, make_plan(parquet.schema, types=types)):
        try:
            columns = flatten(rename_batch(batch, renames), records.decoder.spec.plan)
        except Error as error:
            raise Error(f"{origin} does not have the records' types: {error}") from None
        yield _LocatedRows(columns, origin, first_row)


def _decode_records(records: RecordSource, rows: Rows) -> _LocatedRows:
    columns = records.decoder.columns(rows, records.decoder.spec)
    if any(leaf.type is Type.DECIMAL for leaf in columns.plan.leaves):
        # Older records may have a smaller scale. A round trip through Arrow gives all decimals the plan's scale.
        columns = flatten(rebuild(columns, {}), columns.plan)
    return _LocatedRows(columns, records, int(rows.numbers[0]))


def _compare_in_order(records: RecordSource, parquet: Iterator[_LocatedRows]) -> str | None:
    """Returns a message about the first value that differs in any bit, or None. The row counts must be equal."""
    chain = Chain(records)
    rebatcher = Rebatcher(chain.stream(lambda rows: rows))
    for expected in parquet:
        rows = Rows.join(rebatcher.take(expected.columns.rows))
        with chain.locate_errors(rows):
            actual = _decode_records(records, rows)
        del rows  # Frees the records while their values are compared.
        differences = []
        for node in records.decoder.spec.plan.nodes:
            # Below a list whose lengths differ, the entries are misaligned and can differ falsely. `min` still picks
            # the list, because its difference is in the same row or an earlier one, and its node comes first.
            entry = _first_difference(node, expected.columns.nodes[node.index], actual.columns.nodes[node.index])
            if entry is not None:
                differences.append((expected.columns.row_of(node, entry), node.index, entry))
        if differences:
            row, node_index, entry = min(differences)
            node = records.decoder.spec.plan.nodes[node_index]
            return (
                f"{actual.locate_row(row)}, column {printable(node.name)}: {_format_entry(actual.columns, node, entry)}"
                f" stands where {expected.locate_row(row)} has {_format_entry(expected.columns, node, entry)}"
            )
    return None


def _first_difference(node: Node, expected: Column, actual: Column) -> int | None:
    """Returns the index of the first entry in which two columns differ, or None."""
    both = (expected, actual)
    pairs = []  # Pairs of arrays to compare. Each array has one element for each entry.
    if expected.nulls is not None or actual.nulls is not None:
        no_nulls = np.zeros_like(expected.nulls if actual.nulls is None else actual.nulls)
        pairs.append([no_nulls if column.nulls is None else column.nulls for column in both])
    if expected.values is not None:
        pairs.append([_canonical_bits(node, column.values) for column in both])
    entries = []
    if expected.offsets is not None and actual.offsets is not None:
        lengths = [np.diff(column.offsets) for column in both]
        if node.type is Type.DECIMAL:
            pairs.append([_decimal_digits(column) for column in both])
        else:
            pairs.append(lengths)
        if node.type is Type.BYTES:
            texts = [column.text[column.offsets[0] : column.offsets[-1]] for column in both]
            byte_index = _first_unequal(*texts)
            if byte_index is not None:  # Find the entry that contains this byte.
                entries.append(int(np.searchsorted(expected.offsets, expected.offsets[0] + byte_index, "right")) - 1)
    for pair in pairs:
        entry = _first_unequal(*pair)
        if entry is not None:
            entries.append(entry)
    return min(entries, default=None)


def _first_unequal(a: Array, b: Array) -> int | None:
    """Returns the first index at which two arrays differ, or None. It ignores the rest of the longer array."""
    unequal = a[: len(b)] != b[: len(a)]
    return int(unequal.argmax()) if unequal.any() else None


def _canonical_bits(node: Node, values: Array) -> Array:
    """Returns the bits of the values as unsigned integers."""
    if node.type is Type.FLOAT:  # The format may change the payload of a float16 or float32 NaN, so all are made equal.
        values = np.where(np.isnan(values), values.dtype.type("nan"), values)
    return values.view(f"u{values.itemsize}")


def _decimal_digits(column: Column) -> Array:
    """Returns the digits of each decimal, or None for a null.

    The digits of nulls cannot be compared: a null that a record omits has none, and one from Arrow has those of zero.
    """
    digits = column.strings()
    return digits if column.nulls is None else np.where(column.nulls, None, digits)  # type: ignore[call-overload]


def _format_entry(columns: Columns, node: Node, entry: int) -> str:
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
    return text.decode() if node.type is Type.DECIMAL else format_value(pa.scalar(text))


def _compare_in_any_order(records: RecordSource, read_parquet: Callable[[], Iterator[_LocatedRows]]) -> str | None:
    """Returns a message about the rows that have no equal row on the other side, or None.

    The first pass adds the hash of each Parquet row to the row's bucket, and subtracts the hash of each record. Equal
    rows cancel out, so the second pass searches only buckets whose sum is not zero.
    """
    encoder = Encoder(records.decoder.spec.plan)

    def hash_both_sides() -> Iterator[tuple[int, _LocatedRows, Array, Array]]:
        """Yields a side, some of its rows, and the bucket and hash of each of these rows."""
        decoded = Chain(records).stream(partial(_decode_records, records))
        for side, stream in ((_PARQUET, read_parquet()), (_RECORDS, decoded)):
            for rows in stream:
                bucket_hashes, hashes = _hash_rows(encoder, rows)
                yield side, rows, (bucket_hashes % np.uint64(_BUCKETS)).astype(np.int64), hashes

    sums = np.zeros(_BUCKETS, np.uint64)
    for side, _, buckets, hashes in hash_both_sides():
        if side == _PARQUET:
            np.add.at(sums, buckets, hashes)
        else:
            np.subtract.at(sums, buckets, hashes)
    differing_buckets = np.flatnonzero(sums)
    if not len(differing_buckets):
        return None

    balance: Counter[int] = Counter()  # For each hash, the number of Parquet rows minus the number of records.
    first_locations: dict[tuple[int, int], str] = {}  # The key is a side and a hash.
    for side, rows, buckets, hashes in hash_both_sides():
        for row in np.flatnonzero(np.isin(buckets, differing_buckets[:_MAX_SEARCHED_BUCKETS])).tolist():
            row_hash = int(hashes[row])
            balance[row_hash] += side
            if (side, row_hash) not in first_locations:
                first_locations[side, row_hash] = rows.locate_row(row)

    at_least = "at least " if len(differing_buckets) > _MAX_SEARCHED_BUCKETS else ""
    messages = []
    for side, other_side_name in ((_PARQUET, "the records"), (_RECORDS, "the source")):
        unmatched = [
            row_hash for row_side, row_hash in first_locations if row_side == side and balance[row_hash] * side > 0
        ]
        if unmatched:
            other_count = sum(abs(balance[row_hash]) for row_hash in unmatched) - 1
            others = f" (and {at_least}{pluralize(other_count, 'other')})" if other_count else ""
            messages.append(f"{first_locations[side, unmatched[0]]}{others} has no equal in {other_side_name}")
    return "; ".join(messages)


def _hash_rows(encoder: Encoder, rows: _LocatedRows) -> tuple[Array, Array]:
    """Returns two arrays of independent 64-bit hashes, each with one hash for each row.

    The rows of both sides are encoded again, so that equal values have equal bytes however they were stored.
    """
    columns = rows.columns
    for node in columns.plan.leaves:
        if node.type is Type.FLOAT:
            column = columns.nodes[node.index]
            values = _canonical_bits(node, column.values).view(column.values.dtype)
            columns.nodes[node.index] = column._replace(values=values)
    try:
        encoded = encoder.encode(columns)
    except RowError as error:
        raise error.with_location(rows.locate_row(error.row)) from None
    data = encoded.data.data
    digests = b"".join(hashlib.sha256(data[start:stop]).digest() for start, stop in pairwise(encoded.offsets.tolist()))
    words = np.frombuffer(digests, np.uint64).reshape(-1, 4)  # A SHA-256 digest is four 64-bit words.
    return words[:, 0], words[:, 1]

"""Finds out whether the result of a user's function depends on which rows share a batch."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.udf.frames import copy_of
from seqcodecs.arrow.flatten import flatten
from seqcodecs.columns import Array
from seqcodecs.plan import Plan, make_plan
from seqcodecs.schema import schemas
from seqcodecs.wire.encoder import Encoder

Call = Callable[[pa.Table, int], pa.Table]
"""Calls the function on some rows of the sample. It also takes the position of the first one."""

# A function that flips one coin for each call gives the same difference this often in about one of 10 million checks.
_REPEATS = 8
_TOLERANCE = 1e-4  # A model in float32 sums in another order for another batch size.
_DOUBLE_TOLERANCE = 1e-12
_LARGE = 2**24  # A float32 does not hold all integers above this.
_HALF_TOLERANCE = 2**-5  # For numbers that have no more bits than a float16.


class Dependence(NamedTuple):
    difference: str | None = None  # What differs between the whole sample and its halves, if nothing else explains it.
    random_columns: frozenset[str] = frozenset()  # Those that were seen to differ between two calls with the same rows.

    def explain(self, function: object, option: str) -> str:
        return (
            f"the result of {function} depends on which rows share a batch, and batches have no fixed size: a sample of"
            f" the rows and its two halves give {self.difference}. Group, sort or compute figures over all rows"
            f" beforehand. If it is meant to work on each batch, give {option}"
        )


def find_dependence(call: Call, sample: pa.Table, whole: pa.Table, *, may_reorder: bool) -> Dependence:
    """Compares `whole`, the result for the sample, with the results for its halves.

    A difference counts only if the function repeats both results, so random numbers, clocks and counters pass.
    With `may_reorder`, so does another order of the rows, as a join gives, unless it is a sort.
    """
    if len(sample) > 1:
        # A function may fail on a half, or give it other types. That proves nothing, and a real batch would report it.
        with suppress(Exception):
            return _compare(call, sample, whole, may_reorder)
    return Dependence()


def _compare(call: Call, sample: pa.Table, whole: pa.Table, may_reorder: bool) -> Dependence:
    cut = _choose_cut(sample)

    def call_on_halves() -> list[pa.Table]:
        return [call(copy_of(sample[:cut]), 0), call(copy_of(sample[cut:]), cut)]

    halves = call_on_halves()
    schema = schemas.normalize(whole.schema)
    checksums = partial(_checksums, schema=schema)
    if len(whole) != _count(halves):
        # A random choice of rows changes their number, or all columns. Grouping may give its keys in a random order.
        by_column = {name: checksums([whole], [name]) for name in whole.column_names}
        keys = {name: values for name, values in by_column.items() if len(set(values)) > 1}
        for _ in range(_REPEATS):
            again = call(sample, 0)
            has_other_rows = keys and all(checksums([again], [name]) != values for name, values in keys.items())
            if has_other_rows or len(again) != len(whole) or _count(call_on_halves()) != _count(halves):
                return Dependence()
        return Dependence(f"{len(whole):,} and {_count(halves):,} rows")

    plan = make_plan(schema)
    differing = _differing_columns([whole], halves, plan)
    random: set[str] = set()
    for _ in range(_REPEATS):
        if not differing <= random:
            random |= _differing_columns([whole], [call(sample, 0)], plan)
        if not differing <= random:
            random |= _differing_columns(halves, call_on_halves(), plan)
    if differing <= random:
        return Dependence(None, frozenset(random))
    names = [name for name in whole.column_names if name not in random]
    if checksums([whole], names) != checksums(halves, names):
        return Dependence(f"other values in the column {min(differing - random)}")
    is_sort = len(whole) <= len(sample) and any(
        _is_sorted([whole], name) and not _is_sorted(halves, name) for name in differing - random
    )
    return Dependence("another order of the rows" if is_sort or not may_reorder else None)


def _count(tables: list[pa.Table]) -> int:
    return sum(map(len, tables))


def _choose_cut(sample: pa.Table) -> int:
    """Returns a row near the middle that has the most values in common with the row before, so as to divide a group."""
    first = max(len(sample) // 3, 1)
    count = len(sample) - 2 * first + 1
    scores = -np.abs(np.arange(count) - count // 2) / count
    for column in sample.columns:
        with suppress(pa.ArrowException):  # Arrow does not compare all types.
            is_same = pc.equal(column.slice(first - 1, count), column.slice(first, count))
            scores += is_same.fill_null(False).to_numpy()
    return first + int(scores.argmax())


def _differing_columns(first: list[pa.Table], second: list[pa.Table], plan: Plan) -> set[str]:
    """Compares the values of two results, each in several pieces. A missing column or field counts as null."""
    names = [{name for table in tables if len(table) for name in table.column_names} for tables in (first, second)]
    differing = names[0] ^ names[1]
    for node, ours, theirs in zip(plan.nodes, _arrays_of(first, plan), _arrays_of(second, plan), strict=True):
        if len(ours) != len(theirs) or not all(map(_are_close, ours, theirs)):
            differing.add(node.column)
    return differing


def _arrays_of(tables: list[pa.Table], plan: Plan) -> list[list[Array]]:
    """Returns the nulls, lengths, numbers and bytes of each node, for all the rows together."""
    pieces = [flatten(batch, plan) for table in tables for batch in table.to_batches() if len(batch)]
    by_node = []
    for node in plan.nodes:
        arrays = []
        for piece in pieces:
            values, offsets, text, nulls = piece.nodes[node.index]
            own = [np.zeros(piece.entries(node), np.bool_) if nulls is None else nulls]
            if values is not None and values.dtype.kind == "f":  # pandas does not tell a null from a NaN.
                own = [np.where(own[0], np.nan, values)]
            elif values is not None:
                own.append(values)
            elif offsets is not None:
                own += [np.diff(offsets)] if text is None else [np.diff(offsets), text[: offsets[-1]]]
            arrays.append(own)
        by_node.append([np.concatenate(parts) for parts in zip(*arrays, strict=True)])
    return by_node


@np.errstate(all="ignore")
def _are_close(first: Array, second: Array) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    if np.array_equal(first, second, equal_nan=True):
        return True
    finite = np.concatenate([array[np.isfinite(array)] for array in (first, second)], dtype=np.float64)
    is_half = not (finite.astype(np.float32).view(np.uint32) & 0x1FFF).any() and (finite % 1).any()
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    typical = np.abs(finite).sum() / max(len(finite), 1)
    if first.dtype == np.float64 and typical > _LARGE and (finite.astype(np.float32) != finite).any():
        # Times in seconds are close to one another for their size, so only their spread says what is a difference.
        return np.allclose(first, second, _DOUBLE_TOLERANCE, tolerance * np.ptp(finite), equal_nan=True)
    return np.allclose(first, second, tolerance, tolerance * typical, equal_nan=True)


def _checksums(tables: list[pa.Table], names: list[str], schema: pa.Schema) -> list[int]:
    """Returns a checksum of the named columns for each row, sorted."""
    encoder = Encoder(make_plan(pa.schema([schema.field(name) for name in names])))
    batches = (batch for table in tables for batch in table.to_batches() if len(batch))
    return sorted(each for batch in batches for each in encoder.encode(encoder.flatten(batch)).checksums.tolist())


def _is_sorted(tables: list[pa.Table], name: str) -> bool:
    """Returns whether a column of scalars is in ascending or descending order, apart from nulls and NaNs."""
    columns = [table[name] for table in tables if name in table.column_names and not table[name].type.num_fields]
    values = [value for column in columns for value in column.to_pylist() if value is not None and value == value]
    return sorted(values) in (values, values[::-1])

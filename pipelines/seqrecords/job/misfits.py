"""Separates the rows of a batch that do not fit a type, a shape or the spec from those that do."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import LocatedRowError, RowError
from seqcodecs.plan import Plan, make_plan
from seqcodecs.schema import schemas
from seqrecords.job.options import Options

T = TypeVar("T")

ADVICE = "--bad-rows DIR sets such rows aside"
_MAX_PROBED_ROWS = 1024  # After an error, probing goes on in pieces of this size, so that its cost stays linear.


def input_plan(schema: pa.Schema, options: Options) -> Plan:
    """Returns the plan with which to read the input. Rows that may be set aside keep the types that they have."""
    plan = make_plan(schema, types=options.types)
    return replace(plan, casts_later=True) if options.bad_rows and options.types else plan


def cast_sample(batches: Iterable[pa.RecordBatch], schema: pa.Schema, options: Options) -> Iterator[pa.RecordBatch]:
    """Casts the rows on which a transform is tried. It leaves out those that the conversion will set aside."""
    cast = partial(cast_batch, plan=make_plan(schema, types=options.types))
    for batch in batches:
        result = separate(batch, cast, options.max_bad_rows)[0] if options.bad_rows else cast(batch)
        if result is not None:
            yield result


@contextmanager
def advising_on_casts(options: Options) -> Iterator[None]:
    """Adds the advice to the error of a row that does not fit --types. The code that reads the input raises that."""
    try:
        yield
    except LocatedRowError as error:
        if options.bad_rows or not options.types:
            raise
        raise Error(f"{error}. {ADVICE}") from None


def separate(
    batch: pa.RecordBatch, attempt: Callable[[pa.RecordBatch], T], limit: int
) -> tuple[T | None, dict[int, RowError]]:
    """Returns `attempt` of the rows for which it raises no RowError, and the error of each other row, in order.

    The first result is None if no row is left, or if the search has stopped because more than `limit` rows are bad.
    """
    errors: dict[int, RowError] = {}
    rest = batch
    while len(errors) <= limit and (len(rest) or not errors):
        try:
            return attempt(rest), errors
        except RowError as error:
            found = (
                {other.row: other for other in error.others()} if error.others else _probe(rest, attempt, error, limit)
            )
            positions = np.delete(np.arange(len(batch)), list(errors))
            errors = dict(sorted((errors | {int(positions[row]): each for row, each in found.items()}).items()))
            rest = without_rows(batch, list(errors))
    return None, errors


def without_rows(batch: pa.RecordBatch, rows: Sequence[int]) -> pa.RecordBatch:
    """`rows` must ascend."""
    return join_ranges(batch, zip([0, *(row + 1 for row in rows)], [*rows, len(batch)], strict=True))


def join_ranges(batch: pa.RecordBatch, ranges: Iterable[tuple[int, int]]) -> pa.RecordBatch:
    """Copying a few long ranges is much faster than `take`."""
    if "list_view" in str(batch.schema.types):  # Arrow does not concatenate these correctly.
        batch = cast_batch(batch, make_plan(schemas.concat_safe(batch.schema)))
    return pa.concat_batches([batch[start:stop] for start, stop in ranges])


def _probe(
    batch: pa.RecordBatch, attempt: Callable[[pa.RecordBatch], object], first: RowError, limit: int
) -> dict[int, RowError]:
    """Finds the bad rows one at a time, if an error names only one of them."""
    found = {first.row: first}
    pending = [(first.row + 1, len(batch)), (0, first.row)]
    while pending and len(found) <= limit:
        start, stop = pending.pop()
        if stop - start > _MAX_PROBED_ROWS and len(found) > 1:
            pending += [(start + _MAX_PROBED_ROWS, stop), (start, start + _MAX_PROBED_ROWS)]
        elif start < stop:
            try:
                attempt(batch[start:stop])
            except RowError as error:
                found[start + error.row] = error
                pending += [(start + error.row + 1, stop), (start, start + error.row)]
    return found

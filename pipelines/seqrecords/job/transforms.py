"""Imports and applies the function of --transform, and infers the schema of its results."""

import inspect
import pkgutil
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import pyarrow as pa

from readers.udf.dependence import find_dependence
from readers.udf.function import Function
from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.wire.encoder import BATCH_BYTES, estimate_record_bytes
from seqrecords.job.options import Options

_MAX_SAMPLE_BATCHES = 64
_MIN_CHECKED_ROWS, _MAX_CHECKED_ROWS = 256, 1024
_LIBRARY_FILES = (__file__, inspect.getfile(Function))  # A traceback passes through these before the user's code.


def load_transform(options: Options) -> Function | None:
    """Returns the transform, or None if there is none. A transform that is given by name is imported."""
    if options.transform is None:
        return None
    try:
        function = options.transform if callable(options.transform) else pkgutil.resolve_name(options.transform)
    except Exception as error:  # Importing runs the user's code, which can raise anything.
        raise Error(f"cannot import --transform {options.transform}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise Error(f"--transform {options.transform} is not a function")
    return Function(function, options.transform_format)


def apply(function: Function, table: pa.Table, description: str) -> pa.Table:
    """Calls the transform. Error messages start with `description`, which says which rows the table has."""
    try:
        return function(table)
    except Error as error:
        raise Error(f"{description}: {error}") from None
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in _LIBRARY_FILES]
        line = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise TransientError(f"{description}: {function} raised {type(error).__name__}{line}: {error}") from error


def infer_schema(
    function: Function, source_schema: pa.Schema, sample: Iterable[pa.RecordBatch], *, per_batch: bool
) -> pa.Schema:
    """Returns the schema of the transform's results. Without `per_batch`, they must not depend on the batches.

    It calls the transform on more batches of the sample as long as the results have no rows or contain the null type.
    """
    schema = None
    batches = islice(sample, _MAX_SAMPLE_BATCHES)
    read_ahead: list[pa.RecordBatch] = []
    while (batch := read_ahead.pop(0) if read_ahead else next(batches, None)) is not None:
        result = apply(function, pa.Table.from_batches([batch]), "a sample of the rows")
        if not result.num_rows:
            continue
        if schema is None and not per_batch:
            read_ahead = _take_more(batch, batches)
            _require_independence(function, [batch, *read_ahead], result)
        try:
            result_schema = schemas.normalize(result.schema)
            schema = schemas.unify(schema or result_schema, result_schema)
        except schemas.TypeConflictError as conflict:
            raise conflict.with_sources(f"one result of {function}", "another") from None
        if not any(map(arrow_types.has_null_type, schema.types)):
            break
    if schema:
        return schema
    empty_table = pa.Table.from_batches([], source_schema)
    return schemas.normalize(apply(function, empty_table, "a table with no rows").schema)


def _take_more(first: pa.RecordBatch, batches: Iterator[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Returns the batches to add to a small one. A few rows would not show how a function treats a batch."""
    more = []
    rows, size = len(first), estimate_record_bytes(first)
    while rows < _MIN_CHECKED_ROWS and size < BATCH_BYTES and (batch := next(batches, None)) is not None:
        more.append(batch)
        rows, size = rows + len(batch), size + estimate_record_bytes(batch)
    return more


def _require_independence(function: Function, batches: list[pa.RecordBatch], result: pa.Table) -> None:
    """`result` is that of the first batch, which is checked as it is if no better sample gives rows."""
    table = pa.Table.from_batches(batches[:1])
    if len(batches) > 1 or len(table) > _MAX_CHECKED_ROWS:
        with suppress(Exception):  # As for the halves, a failure is left for the task that has these rows.
            rows = pa.Table.from_batches(batches)[:_MAX_CHECKED_ROWS]
            head = pa.Table.from_batches([pa.concat_batches(rows.to_batches())])
            if len(head_result := function(head)):
                table, result = head, head_result
    dependence = find_dependence(lambda rows, _: function(rows), table, result, may_reorder=True)
    if dependence.difference:
        raise Error(dependence.explain(function, "--per-batch (in Python, per_batch=True)"))

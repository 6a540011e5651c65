"""Finds, tries out and applies the function of --transform."""

import hashlib
import inspect
import pkgutil
import traceback
from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa

from readers.udf.function import Function
from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqcodecs.schema import arrow_types, schemas

from .options import Options

_MAX_TRIALS = 64
_OURS = (__file__, inspect.getfile(Function))


def find(options: Options) -> Function | None:
    if options.transform is None:
        return None
    try:
        call = options.transform if callable(options.transform) else pkgutil.resolve_name(options.transform)
    except Exception as error:  # Importing runs the user's code.
        raise Error(f"cannot import --transform {options.transform}: {type(error).__name__}: {error}") from error
    if not callable(call):
        raise Error(f"--transform {options.transform} is not a function")
    return Function(call, options.transform_format)


def identity(options: Options) -> str | None:
    """Changes when the function's module does. None for a Python object, which may depend on anything."""
    if options.transform is None:
        return ""
    if isinstance(options.transform, str):
        with suppress(OSError, TypeError):
            source = inspect.getsource(pkgutil.resolve_name(options.transform.partition(":")[0]))
            return f"{options.transform} {options.transform_format} {hashlib.sha256(source.encode()).hexdigest()}"
    return None


def apply(function: Function, table: pa.Table, rows: str) -> pa.Table:
    try:
        return function(table)
    except Error as error:
        raise Error(f"{rows}: {error}") from None
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in _OURS]
        line = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise TransientError(f"{rows}: {function} raised {type(error).__name__}{line}: {error}") from error


def result_schema(function: Function, source: pa.Schema, sample: Iterable[pa.RecordBatch]) -> pa.Schema:
    """From its first results, going on while they are empty or leave a type open."""
    schema = None
    for _, batch in zip(range(_MAX_TRIALS), sample, strict=False):
        result = apply(function, pa.Table.from_batches([batch]), "a sample of the rows")
        if result.num_rows:
            try:
                schema = schemas.unify(schema or schemas.normalize(result.schema), schemas.normalize(result.schema))
            except schemas.TypeConflictError as conflict:
                raise conflict.between(f"one result of {function}", "another") from None
            if not any(map(arrow_types.has_null_type, schema.types)):
                break
    return schema or schemas.normalize(
        apply(function, pa.Table.from_batches([], source), "a table with no rows").schema
    )

"""Finds the rows of a chain for which a pyarrow expression is true."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.batching.chain import Chain
from readers.derived.scanning import require_fixed_rows, scan_columns, without_shuffles
from readers.derived.selection import select_numbers
from readers.sources import pushdown
from readers.sources.base import RowDecoder, Rows, Source
from readers.storage import partitions
from seqcodecs import Error
from seqcodecs.columns import Array, offsets_of
from seqcodecs.errors import UsageError
from seqcodecs.schema import arrow_types

_EXPRESSION_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError, pa.ArrowIndexError)


def filter_rows(chain: Chain, expression: pc.Expression) -> Chain:
    if not isinstance(expression, pc.Expression):
        raise UsageError('filter takes a pyarrow expression, such as pyarrow.compute.field("label") == 1')
    require_fixed_rows(chain, "filter")
    columns = find_columns(expression, chain.decoder.schema, "filter")
    for operation in chain.maps:
        if random := operation.random_columns.intersection(columns):
            raise UsageError(
                f"{operation.function} gives the column {min(random)} other values each time, so the chosen rows would"
                " not match the filter when they are read; convert the data first"
            )
    is_first = not chain.operations
    if is_first:
        choose_files = partial(possible_files, expression, chain.source.decoder.schema)
        chain = replace(chain, source=pushdown.select_files(chain.source, choose_files))
    chain = without_shuffles(chain)

    def choose(decoder: RowDecoder, rows: Rows) -> Array:
        table = decoder.table(rows)
        return rows.numbers[row_mask(expression, table, "filter")]

    numbers = np.concatenate([np.zeros(0, np.int64), *scan_columns(chain, columns, "filter", choose)])
    numbers.sort(kind="stable")  # It takes one pass if they are already sorted.
    if is_first:
        source, numbers = _without_unused_files(chain.source, numbers)
        chain = replace(chain, source=source)
    return select_numbers(chain, numbers)


def _without_unused_files(source: Source, numbers: Array) -> tuple[Source, Array]:
    """Leaves out the files of partitioned data that have none of these rows, and returns the rows' new numbers.

    Otherwise the order of a shuffle, and a resume state, would depend on how many files pyarrow can rule out.
    """

    def choose(_: object, file_rows: Sequence[int], keys: pa.Schema) -> Array:
        nonlocal numbers
        if not len(keys):
            return np.arange(len(file_rows))
        rows = np.array(file_rows, np.int64)
        counts = np.diff(np.searchsorted(numbers, offsets_of(rows)))
        numbers = numbers - np.repeat(np.cumsum(rows * (counts == 0)), counts)
        return np.flatnonzero(counts)

    return pushdown.select_files(source, choose), numbers


def evaluate(expression: pc.Expression, table: pa.Table) -> pa.ChunkedArray:
    from pyarrow import acero  # Importing it takes time.

    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions([expression])),
    ]
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False)[0]  # One thread keeps the order.


def row_mask(expression: pc.Expression, table: pa.Table, user: str) -> Array:
    """Returns True where the expression is true. `user` is the operation that an error names."""
    try:
        mask: Array = evaluate(expression, table).fill_null(False).to_numpy(zero_copy_only=False)
    except _EXPRESSION_ERRORS as error:
        raise _expression_error(expression, error, user) from None
    return mask


def _expression_error(expression: pc.Expression, error: Exception, user: str) -> Error:
    return Error(f"{user} cannot use {expression}: {str(error).splitlines()[0]}")


def find_columns(expression: pc.Expression, schema: pa.Schema, user: str) -> list[str]:
    """Checks the expression, and returns the columns that it uses. pyarrow can only tell whether some are enough."""

    def evaluate_with(fields: list[pa.Field]) -> pa.ChunkedArray:
        return evaluate(expression, pa.Table.from_batches([], pa.schema(fields)))

    def needed(candidates: list[pa.Field], others: list[pa.Field]) -> list[str]:
        try:
            evaluate_with(others)
            return []
        except _EXPRESSION_ERRORS:
            if len(candidates) == 1:
                return [candidates[0].name]
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        return needed(first, second + others) + needed(second, first + others)

    try:
        result_type = evaluate_with(list(schema)).type
    except _EXPRESSION_ERRORS as error:
        if "No match for" in str(error):
            columns = ", ".join(schema.names[:30])
            raise Error(f"{user} cannot use {expression}: it names a missing column; there are {columns}") from None
        raise _expression_error(expression, error, user) from None
    if result_type != pa.bool_():
        raise UsageError(f"{user} needs a condition, and {expression} gives {result_type}")
    if "FieldPath(" in str(expression):  # It refers to a column by its position.
        return schema.names
    return needed(list(schema), [])


def possible_files(
    expression: pc.Expression,
    schema: pa.Schema,
    values: Sequence[partitions.PartitionValues],
    _: object,
    keys: pa.Schema,
) -> Array:
    """Returns the positions of the files whose key=value folders do not already make the expression false."""
    from pyarrow import dataset, fs  # Importing it takes time.

    # The text of a float or a decimal in a folder's name may not be exactly the value in the records.
    exact_keys = [
        key.with_type(type_)
        for key in keys
        if not pa.types.is_floating(type_ := arrow_types.plain(key.type)) and not pa.types.is_decimal(type_)
    ]
    if not exact_keys:
        return np.arange(len(values))
    distinct = list(dict.fromkeys(values))
    guarantees = [
        reduce(operator.and_, map(_equals, typed.items()), pc.scalar(True))
        for typed in partitions.typed_values(distinct, exact_keys)
    ]
    # pyarrow simplifies the expression for each of these made-up files, and opens none of them.
    names = [str(i) for i in range(len(distinct))]
    schema = pa.schema([field.with_type(arrow_types.plain(field.type)) for field in schema])
    files = dataset.FileSystemDataset.from_paths(
        names, schema, dataset.IpcFileFormat(), fs.LocalFileSystem(), partitions=guarantees
    )
    try:
        possible = {distinct[int(fragment.path)] for fragment in files.get_fragments(expression)}
    except _EXPRESSION_ERRORS:  # Then the scan decides.
        return np.arange(len(values))
    return np.flatnonzero([partition in possible for partition in values])


def _equals(key_and_value: tuple[str, Any]) -> pc.Expression:
    key, value = key_and_value
    return pc.field(key) == value if value.is_valid else pc.field(key).is_null()

"""Gives bad rows columns that Parquet can hold, and that any reader can read from all files of their folder."""

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from seqcodecs.schema import arrow_types
from seqrecords.job.job import Job

_ADDED = pa.schema({"_error": pa.string(), "_source": pa.string(), "_row": pa.int64()})
_MOVED = "_input_"  # Starts the name of a column whose own name is taken.


def make_table(
    job: Job, bad: pa.RecordBatch, causes: Sequence[str], origin: str, rows: Sequence[int | None]
) -> pa.Table:
    """A row that the transform has returned has None in `rows`."""
    table = _for_parquet(job, pa.table(bad), is_input=rows[0] is not None)
    if not _is_valid(table):
        table = _concat([_move_invalid(table.take([row])) for row in range(len(table))])  # A slice has all elements.
    for field, values in zip(_ADDED, (causes, [origin] * len(table), rows), strict=True):
        table = table.append_column(field, pa.array(values, field.type))
    return table


def join(job: Job, tables: list[pa.Table]) -> list[pa.Table]:
    """Returns one table, or one for each schema if no types hold all rows."""
    columns = []
    if job.transform and job.options.types:  # Rows may fail before the transform or after it. Each file fits both.
        columns.append(_for_parquet(job, job.transformed_schema.empty_table(), is_input=False))
        columns.append(_for_parquet(job, job.source_schema.empty_table(), is_input=True))
    with suppress(pa.ArrowException):
        return [_concat([*columns, *tables])]
    schemas = dict.fromkeys(table.schema for table in tables)
    return [pa.concat_tables(table for table in tables if table.schema == schema) for schema in schemas]


def _for_parquet(job: Job, table: pa.Table, *, is_input: bool) -> pa.Table:
    if set(_ADDED.names) <= set(table.column_names):  # These rows were set aside before.
        table = table.drop_columns(_ADDED.names)
    results = {field.name: _storable(field) for field in job.transformed_schema} if is_input and job.transform else {}
    stored = {field.name: field for field in job.contract.spec.schema}
    columns = {}
    for field, column in zip(map(_storable, table.schema), table.columns, strict=True):
        column = column.cast(field.type)
        is_taken = field.name in _ADDED.names or results.get(field.name, field) != field
        if arrow_types.has_null_type(field.type) and field.name in stored:
            with suppress(pa.ArrowException):
                column = column.cast(_storable(stored[field.name]).type)
        columns[_MOVED + field.name if is_taken else field.name] = column
    return pa.table(columns)


def _move_invalid(row: pa.Table) -> pa.Table:
    """Moves each value that its type does not allow to a column that does. Parquet would change it, or readers fail."""
    for index, field in enumerate(row.schema):
        if not _is_valid(column := row[index]):
            raw = _storable(field, raw=True).with_name(_MOVED + field.name)
            row = row.set_column(index, field, pa.nulls(1, field.type)).append_column(raw, column.cast(raw.type))
    return row


def _is_valid(data: pa.Table | pa.ChunkedArray) -> bool:
    with suppress(pa.ArrowInvalid):
        data.validate(full=True)
        return True
    return False


def _concat(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")


def _storable(field: pa.Field, *, raw: bool = False) -> pa.Field:
    """Returns a field with the same values that Parquet can hold. With `raw`, its leaves allow any bits."""
    type_ = arrow_types.without_view(arrow_types.plain(field.type))
    children = [_storable(child, raw=raw) for child in arrow_types.children(type_)]
    if pa.types.is_fixed_size_list(type_):
        type_ = pa.list_(children[0])
    elif pa.types.is_map(type_):
        key, value = children[0].type
        type_ = pa.map_(key.type, value.type)
    elif children:
        type_ = arrow_types.with_children(type_, children)
    elif raw and type_ in arrow_types.STRINGS:
        type_ = pa.large_binary()
    elif raw and pa.types.is_decimal(type_):
        type_ = pa.decimal256(76, type_.scale)
    elif raw and (pa.types.is_time(type_) or pa.types.is_date64(type_)):
        type_ = pa.int32() if type_.bit_width == 32 else pa.int64()
    return pa.field(field.name, type_)

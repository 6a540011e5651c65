"""Converts frames in memory to Arrow tables. It imports neither pandas nor polars."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from readers.udf.to_arrow import to_arrow
from readers.udf.values import CONVERSION_ERRORS, is_instance
from seqcodecs import Error
from seqcodecs.schema.schemas import may_refer_to


def is_frame(data: Any) -> bool:
    """Returns whether the data is a Table, a RecordBatch, a pandas or polars DataFrame, or a dict of columns."""
    if isinstance(data, pa.Table | pa.RecordBatch | Mapping):
        return True
    return is_instance(data, "pandas", "DataFrame") or is_instance(data, "polars", "DataFrame")


def as_table(frame: Any, needed: Sequence[str] | None = None) -> pa.Table:
    """Converts what `is_frame` accepts. A column that is not `needed` becomes null if Arrow cannot hold it."""
    if isinstance(frame, pa.Table):
        return frame
    if isinstance(frame, pa.RecordBatch):
        return pa.Table.from_batches([frame])
    is_polars = is_instance(frame, "polars", "DataFrame")
    columns = list(frame.to_dict().items()) if is_polars else [*frame.items(), *index_columns(frame)]
    names = [str(label) for label, _ in columns]
    arrays = {}
    for position, (_, values) in enumerate(columns):
        try:
            arrays[position] = to_arrow(values, nan_is_null=True)
        except CONVERSION_ERRORS as error:
            if needed is None or any(may_refer_to(name, names[position]) for name in needed):
                raise Error(f"Arrow cannot hold the column {names[position]}: {error}") from None
    lengths = {names[position]: len(array) for position, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise Error(f"the columns have different lengths: {lengths}")
    nulls = pa.nulls(max(lengths.values(), default=0))
    return pa.table([arrays.get(position, nulls) for position in range(len(names))], names=names)


def index_columns(frame: Any) -> list[tuple[Any, Any]]:
    """Returns the (name, values) of the columns that `set_index` or `groupby` moved into a DataFrame's index."""
    if isinstance(frame, Mapping):
        return []
    index_only = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return [(name, frame.index.get_level_values(name).to_series(index=frame.index)) for name in index_only]


def copy_of(table: pa.Table) -> pa.Table:
    """Returns a table that shares no memory with another. The `values` of its lists are those of its own rows."""
    return pa.Table.from_batches([pa.concat_batches([batch]) for batch in table.to_batches()], table.schema)

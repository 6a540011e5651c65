"""Calls a user's function on a batch of rows, and converts its result to an Arrow table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from readers.udf.frames import as_table, index_columns
from readers.udf.pandas import PandasRoundTrip
from readers.udf.to_arrow import to_arrow
from readers.udf.values import CONVERSION_ERRORS, is_instance
from seqcodecs import Error
from seqcodecs.errors import UsageError

FORMATS = ("arrow", "pandas")


def name_of(call: object) -> str:
    return getattr(call, "__name__", "the function")


@dataclass(frozen=True)
class Function:
    call: Callable[..., Any]
    format: str

    def __post_init__(self) -> None:
        if not callable(self.call):
            raise UsageError(f"map takes a function, not {type(self.call).__name__}")
        if self.format not in FORMATS:
            raise UsageError(f'format is "arrow" or "pandas", not {self.format!r}')

    def __str__(self) -> str:
        return name_of(self.call)

    def __call__(self, table: pa.Table, *arguments: Any) -> pa.Table:
        round_trip = PandasRoundTrip(table) if self.format == "pandas" else None
        result = self.call(round_trip.to_dataframe() if round_trip else table, *arguments)
        if isinstance(result, pa.Table | pa.RecordBatch) or is_instance(result, "polars", "DataFrame"):
            return as_table(result)
        if not isinstance(result, Mapping) and not (hasattr(result, "iloc") and result.ndim == 2):
            raise Error(f"{self} must return a Table, a DataFrame or a dict of arrays, not {type(result).__name__}")
        input_types = dict(zip(table.column_names, table.schema.types, strict=True))
        arrays = {}
        for label, values in [*index_columns(result), *result.items()]:
            name = str(label)
            if name in arrays:
                raise Error(f"{self} returned two columns called {name!r}; rename one")
            try:
                is_series = hasattr(values, "iloc") and values.ndim == 1
                if round_trip and is_series:
                    arrays[name] = round_trip.restore_column(name, values)
                else:
                    arrays[name] = to_arrow(values, input_types.get(name))
            except CONVERSION_ERRORS as error:
                raise Error(f"{self} returned a column {name} that Arrow cannot hold: {error}") from None
        if len({len(array) for array in arrays.values()}) > 1:
            lengths = {name: len(array) for name, array in arrays.items()}
            raise Error(f"{self} returned columns of different lengths: {lengths}")
        return pa.table(arrays)

"""A user's function on batches of rows: what it is given, and what its result is taken to mean."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from readers.udf.pandas import PandasRoundTrip
from readers.udf.to_arrow import CONVERSION_ERRORS, to_arrow
from seqcodecs import Error
from seqcodecs.errors import UsageError

FORMATS = ("arrow", "pandas")


@dataclass(frozen=True)
class Function:
    call: Callable[[Any], Any]
    format: str

    def __post_init__(self) -> None:
        if not callable(self.call):
            raise UsageError(f"map takes a function, not {type(self.call).__name__}")
        if self.format not in FORMATS:
            raise UsageError(f'format is "arrow" or "pandas", not {self.format!r}')

    def __str__(self) -> str:
        return getattr(self.call, "__name__", "the function")

    def __call__(self, table: pa.Table) -> pa.Table:
        round_trip = PandasRoundTrip(table) if self.format == "pandas" else None
        result = self.call(round_trip.frame() if round_trip else table)
        if isinstance(result, pa.Table | pa.RecordBatch):
            return result if isinstance(result, pa.Table) else pa.Table.from_batches([result])
        if not isinstance(result, Mapping) and not (hasattr(result, "iloc") and result.ndim == 2):
            raise Error(f"{self} must return a Table, a DataFrame or a dict of arrays, not {type(result).__name__}")
        types = dict(zip(table.column_names, table.schema.types, strict=True))
        arrays = {}
        for label, values in [*_named_index(result), *result.items()]:
            if (name := str(label)) in arrays:
                raise Error(f"{self} returned two columns called {name!r}; rename one")
            try:
                lent = hasattr(values, "iloc") and values.ndim == 1
                arrays[name] = (
                    round_trip.take_back(name, values) if round_trip and lent else to_arrow(values, types.get(name))
                )
            except CONVERSION_ERRORS as error:
                raise Error(f"{self} returned a column {name} that Arrow cannot hold: {error}") from None
        if len({len(array) for array in arrays.values()}) > 1:
            raise Error(f"{self} returned columns of different lengths: { {k: len(v) for k, v in arrays.items()} }")
        return pa.table(arrays)


def _named_index(result: Any) -> list[tuple[Any, Any]]:
    """What `set_index` or `groupby` has moved out of a DataFrame's columns."""
    names = () if isinstance(result, Mapping) else result.index.names
    moved = [name for name in names if name is not None and name not in result.columns]
    return [(name, result.index.get_level_values(name).to_series(index=result.index)) for name in moved]

"""A dataset: a source, and the steps that choose and order its rows."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, overload

import pyarrow as pa

from readers.batches import Batches
from readers.batching import order
from readers.batching.chain import Chain, Operation
from readers.batching.map import make_map
from readers.batching.order import Shuffle, Slice, WorkerShare
from readers.padding import Pad
from readers.udf.function import Function
from seqcodecs import Spec
from seqcodecs.errors import UsageError, require_int

_SAMPLE_ROWS = 256


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Rows to train on, from `readers.load`. It is immutable, and reads nothing until asked."""

    _chain: Chain

    def __repr__(self) -> str:
        return f"<Dataset of {', '.join(self.schema.names[:10])}{', ...' * (len(self.schema) > 10)}>"

    @property
    def schema(self) -> pa.Schema:
        return self._chain.decoder.schema

    @property
    def spec(self) -> Spec:
        """Of all that was loaded, whichever rows have been chosen since."""
        return self._chain.decoder.spec

    @property
    def skipped(self) -> int:
        """How many damaged records `on_error="skip"` has passed over so far, in this process."""
        return len(self._chain.source.damage.skipped)

    def __len__(self) -> int:
        return order.count_rows(self._chain.source.rows, self._chain.ordering)[0]

    @overload
    def __getitem__(self, which: int) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, which: slice) -> "Dataset": ...

    def __getitem__(self, which: int | slice) -> "dict[str, Any] | Dataset":
        """A row as Python values, or a dataset of some rows. Those of a shuffled one are its first epoch's."""
        if isinstance(which, slice):
            start, stop, stride = which.indices(len(self))
            if stride != 1:
                raise UsageError("a slice of a dataset takes no step; to divide its rows, use shard")
            return self._then(Slice(start, max(start, stop)))
        if not hasattr(which, "__index__"):
            raise TypeError(
                f"a dataset takes a row's number or a slice, not {which!r}; load(..., columns=...) chooses columns"
            )
        if not -len(self) <= (position := operator.index(which)) < len(self):
            raise IndexError(f"there is no row {position} among {len(self)}")
        position %= len(self)
        rows = self._then(Slice(position, position + 1)).to_arrow().to_pylist()
        if not rows:
            raise UsageError(f"row {position} is a damaged record")
        return rows[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each row as Python values. For training, use `batches`."""
        for table in self._chain.tables(background=True):
            yield from table.to_pylist()

    def _then(self, operation: Operation) -> "Dataset":
        return replace(self, _chain=self._chain.then(operation))

    def shuffle(self, seed: int, *, buffer_bytes: int = 256 << 20) -> "Dataset":
        """Permutes the blocks, and then the rows within windows of about `buffer_bytes`, anew in each epoch."""
        return self._then(Shuffle(require_int("seed", seed, None), require_int("buffer_bytes", buffer_bytes, 1)))

    def shard(self, index: int, count: int) -> "Dataset":
        """One of `count` disjoint shares of the rows, whose batches all take the same number of steps."""
        if require_int("index", index, 0) >= require_int("count", count, 1):
            raise UsageError(f"the index of a shard is below the count, and {index} is not below {count}")
        return self._then(WorkerShare(int(index), int(count)))

    def map(
        self,
        function: Callable[[Any], Any],
        *,
        format: str = "arrow",
        schema: pa.Schema | None = None,
        nullable: Iterable[str] = (),
    ) -> "Dataset":
        """Applies `function` to batches of rows, as Tables or DataFrames. It must keep the rows and their order.

        It is called once now, on the first rows, to infer the types and shapes that it returns.
        """
        # Every worker must infer the same, so the sample ignores shuffles and shares.
        slices = takewhile(lambda operation: isinstance(operation, Slice), self._chain.ordering)
        sample = Dataset(Chain(self._chain.source, (*slices, *self._chain.maps)))[:_SAMPLE_ROWS].to_arrow()
        return self._then(make_map(self.spec, sample, Function(function, format), schema, nullable))

    def to_arrow(self) -> pa.Table:
        """All rows. For converted data, it equals the table that was converted."""
        tables = list(self._chain.tables(background=True))
        return pa.concat_tables(tables) if tables else pa.Table.from_batches([], self.schema)

    def batches(
        self,
        size: int,
        *,
        epochs: int | None = 1,
        start: int | Mapping[str, Any] = 0,
        remainder: str = "keep",
        pad: bool | Pad = False,
        bucket_by: str | None = None,
        floats: str | None = None,
    ) -> Batches:
        """Batches of `size` rows, for `epochs` passes (None for no end), from a step or a saved `Batches.state`."""
        return Batches(self._chain, size, epochs, start, remainder, pad, bucket_by, floats)

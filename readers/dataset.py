"""Defines `Dataset`: a source, and the operations that select, order and transform its rows."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, overload

import numpy as np
import pyarrow as pa

from readers.batches import Batches, make_batches
from readers.batching.chain import Chain, Operation
from readers.batching.map import make_map
from readers.batching.order import ProcessShare, Shuffle, Slice, WorkerShare
from readers.batching.steps.grouping import require_capacity
from readers.derived.filtering import filter_rows
from readers.derived.mixing import mix_chains
from readers.derived.packing import pack_rows
from readers.derived.selection import prepare_for_shuffle, take_rows
from readers.derived.single_rows import RowReader
from readers.derived.windows import cut_windows
from readers.padding import Pad
from readers.ranks import find_rank
from readers.sources.factory import Opened
from readers.threads import lazy_property, require_same_process, without_keys
from readers.udf.function import Function
from seqcodecs import Preprocessor, Spec
from seqcodecs.columns import Array
from seqcodecs.errors import UsageError, as_names, require_int
from seqcodecs.preprocess.matching import match

_MAP_SAMPLE_ROWS = 256
_MAX_COLUMNS_IN_REPR = 10


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A sequence of rows to train on, as `seqrecords.load` returns it.

    A dataset is immutable, and reads rows only when you ask for them. `filter`, `windows`, `pack`, `shuffle`, `shard`,
    `map` and slicing each return a new dataset. Use `batches` to train, and indexing, iteration or `to_arrow` to look
    at the rows.

    Example:
        data = seqrecords.load("records/")
        for batch in data.shuffle(seed=0).shard().batches(64, epochs=3):
            ...
    """

    _declared: Chain  # It may have the share of `shard()`, which is looked up each time that it is needed.
    _chosen_columns: Sequence[str] | None = None  # The argument `columns` of `load`.
    _opened: Opened | None = None  # What `load` found.

    @property
    def _chain(self) -> Chain:
        return self._declared.for_rank(find_rank()) if self._declared.has_process_share else self._declared

    def __repr__(self) -> str:
        names = self.schema.names[:_MAX_COLUMNS_IN_REPR]
        if len(self.schema) > _MAX_COLUMNS_IN_REPR:
            names.append("...")
        return f"<Dataset of {', '.join(names)}>"

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the rows."""
        return self._declared.decoder.schema

    @property
    def spec(self) -> Spec:
        """The spec of everything that was loaded. A slice or `shard` does not change it."""
        spec = self._declared.decoder.spec
        return self._opened.pin(spec) if self._opened else spec

    @property
    def skipped(self) -> int:
        """The number of damaged records that this process has skipped so far because of `on_error="skip"`."""
        return len(self._declared.source.damage.skipped)

    def __len__(self) -> int:
        """Returns the number of rows, including any damaged records."""
        return self._chain.rows

    @overload
    def __getitem__(self, which: int) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, which: slice | Sequence[int] | Array) -> "Dataset": ...

    def __getitem__(self, which: Any) -> "dict[str, Any] | Dataset":
        """Returns one row as a dict of Python values or, for a slice or a list of positions, a dataset of those rows.

        A slice cannot have a stride. In a shuffled dataset, positions refer to the order of the first epoch, so a
        slice or a list selects the same rows in every epoch.
        """
        is_list = isinstance(which, list | range | pa.Array | pa.ChunkedArray) or getattr(which, "ndim", 0) > 0
        if self._declared.has_process_share:
            if is_list or isinstance(which, slice):
                raise UsageError("the rows of shard() are not known yet; choose rows first, as in data[:100].shard()")
            return Dataset(self._chain)[which]
        if isinstance(which, slice):
            start, stop, stride = which.indices(len(self))
            if stride != 1:
                raise UsageError("a slice of a dataset takes no step; to divide its rows, use shard")
            return self._then(Slice(start, max(start, stop)))
        if is_list:
            return replace(self, _declared=take_rows(self._declared, _as_positions(which, len(self))))
        if not hasattr(which, "__index__"):
            raise TypeError(
                f"a dataset takes a row's number, a list of them or a slice, not {which!r}; load(..., columns=...)"
                " chooses columns"
            )
        row_count = len(self)
        position = operator.index(which)
        if not -row_count <= position < row_count:
            raise IndexError(f"there is no row {position} among {row_count}")
        position %= row_count
        if row := self._row_reader.read(position):
            return row
        rows = self._then(Slice(position, position + 1)).to_arrow().to_pylist()
        if not rows:
            raise UsageError(f"row {position} is a damaged record")
        return rows[0]

    @lazy_property
    def _row_reader(self) -> RowReader:
        return RowReader(self._declared)

    def __getstate__(self) -> dict[str, Any]:
        return without_keys(vars(self), "_row_reader")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yields each row as a dict of Python values. For training, use `batches`."""
        pid = os.getpid()
        for table in self._chain.tables(background=True):
            for row in table.to_pylist():
                yield row
                require_same_process(pid)

    def _require_one_split(self, kept_columns: Sequence[str] = ()) -> None:
        if self._opened:
            self._opened.require_one_split(kept_columns)

    def _then(self, operation: Operation) -> "Dataset":
        return replace(self, _declared=self._declared.then(operation))

    def filter(self, expression: Any) -> "Dataset":
        """Returns a dataset of the rows for which a pyarrow expression is true. Null counts as false.

        It reads the columns that the expression needs, once and immediately. So the result has an exact length. Call
        it before `shard`, `shuffle`, `mix` and a `map` that has a seed.

        Example:
            data.filter(pc.list_value_length(pc.field("items")) >= 8)
        """
        opened = self._opened and self._opened.filtered(expression)
        return replace(self, _declared=filter_rows(self._declared, expression), _opened=opened)

    def windows(
        self, columns: str | Sequence[str], size: int, *, stride: int | None = None, short: str = "keep"
    ) -> "Dataset":
        """Returns a dataset that has a row for each window of some list columns. The other columns are repeated.

        Windows start at 0, `stride`, and so on, and stop with the first one that reaches the end of the list. This
        reads the lists once and immediately, to count the windows. Call it where you could call `filter`.

        Args:
            columns: The columns whose outermost list is cut. In each row, these lists must have the same length.
            size: The maximum length of a window.
            stride: The distance between the starts of two windows. The default is `size`.
            short: What to do with a window that is shorter than `size`: "keep" or "drop". With "keep", an empty or
                null list gives one row. With "drop", the windows are dense in batches.
        """
        size = require_int("size", size, 1)
        stride = size if stride is None else require_int("stride", stride, 1)
        if short not in ("keep", "drop"):
            raise UsageError(f'short is "keep" or "drop", not {short!r}')
        return replace(self, _declared=cut_windows(self._declared, as_names(columns), size, stride, short == "keep"))

    def pack(self, columns: str | Sequence[str], length: int, *, long: str = "error") -> "Dataset":
        """Returns a dataset whose rows are packs: several whole rows, with their lists joined.

        A pack also has the lists "segment_ids", from 1, and "positions", from 0 in each segment. Every other column
        becomes a list with one entry for each segment. A row with an empty or null list is left out. This reads one
        column once and immediately, to measure the rows. Call it where you could call `windows`.

        Args:
            columns: The columns whose outermost lists are joined. In each row, these lists must have the same length.
            length: The maximum length of a pack.
            long: What to do with a row that is longer. "error" refuses it. "split" cuts it into pieces of `length`,
                each of which is a segment. "keep_first" keeps only the first piece.
        """
        length = require_capacity("length", length)
        if long not in ("error", "split", "keep_first"):
            raise UsageError(f'long is "error", "split" or "keep_first", not {long!r}')
        return replace(self, _declared=pack_rows(self._declared, as_names(columns), length, long))

    def shuffle(self, seed: int, *, buffer_bytes: int = 256 << 20) -> "Dataset":
        """Returns a dataset that has a new random order in each epoch.

        The blocks of all files are distributed among shuffle buffers, and the rows in each buffer are permuted. A
        block is about 1 MB of records, a Parquet row group, or a compressed file that can be read only from its start.

        Args:
            seed: An integer that determines the order. If you call `shard` afterwards, all workers must pass the
                same seed.
            buffer_bytes: The approximate size of a shuffle buffer. A larger buffer mixes the rows better. About two
                buffers are in memory at a time.
        """
        shuffle = Shuffle(require_int("seed", seed, None), require_int("buffer_bytes", buffer_bytes, 1))
        if "mix" in self._declared.origins:
            raise UsageError(
                "a mix cannot be shuffled; shuffle its sources: seqrecords.mix([a.shuffle(0), b.shuffle(1)])"
            )
        return replace(self, _declared=prepare_for_shuffle(self._declared).then(shuffle))

    def shard(self, index: int | None = None, count: int | None = None) -> "Dataset":
        """Returns one worker's share of the rows.

        The shares do not overlap, and together they contain all rows. With `batches`, every share takes the same
        number of steps. After `shuffle`, the rows are assigned to the workers again in each epoch.

        Without arguments, it is the share of this process: by torch.distributed, JAX, or the variables RANK and
        WORLD_SIZE, or else all rows. They are looked up when the rows are needed, so the group may be made later.

        Args:
            index: The number of this worker, from 0 to `count - 1`.
            count: The number of workers.
        """
        if index is None and count is None:
            if self._declared.has_process_share:
                raise UsageError("this dataset is already the share of this process; call shard() only once")
            return self._then(ProcessShare(0, 1))
        index, count = require_int("index", index, 0), require_int("count", count, 1)
        if index >= count:
            raise UsageError(f"the index of a shard is below the count, and {index} is not below {count}")
        return self._then(WorkerShare(index, count))

    def map(
        self,
        function: Callable[..., Any],
        *,
        format: str = "arrow",
        schema: pa.Schema | None = None,
        nullable: Iterable[str] = (),
        seed: int | None = None,
        per_batch: bool = False,
    ) -> "Dataset":
        """Returns a dataset that applies `function` to batches of rows.

        The function is called immediately on the first rows, to infer the types and shapes of its results, and on
        their two halves. Later it is called as rows are read, possibly from several threads at the same time.

        Args:
            function: Takes a batch of rows, and returns a Table, a DataFrame or a dict of arrays. The result must
                have one row for each input row, in the same order.
            format: "arrow" passes a pyarrow Table to the function, and "pandas" passes a DataFrame.
            schema: The types of some or all result columns, to use instead of the inferred types.
            nullable: The result columns that may contain nulls, even if the first rows have none.
            seed: With a seed, the function is called as `function(rows, seeds)`. `seeds` has one uint64 for each row,
                which depends only on this seed, the epoch and the row's position.
            per_batch: Whether the result is meant to depend on which rows share a batch. Otherwise that is refused.
        """
        # Every worker must infer the same spec, so the sample uses only the slices before the first shuffle or shard.
        slices = takewhile(lambda operation: isinstance(operation, Slice), self._declared.ordering)
        unshuffled = Dataset(replace(self._declared, operations=(*slices, *self._declared.maps)))
        sample = unshuffled[:_MAP_SAMPLE_ROWS].to_arrow()
        draws = None
        if seed is not None:
            use = 1 + sum(operation.draws is not None for operation in self._declared.maps)  # Crops have the use 0.
            draws = self._declared.make_draws(require_int("seed", seed, None), use)
        decoder = self._declared.decoder
        return self._then(make_map(decoder, sample, Function(function, format), schema, nullable, draws, per_batch))

    def to_arrow(self) -> pa.Table:
        """Returns all rows as a Table. For a converted dataset, this equals the table that was converted."""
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
        max_elements: int | None = None,
        floats: str | None = None,
        preprocess: Preprocessor | None = None,
    ) -> Batches:
        """Returns the rows in batches, as dicts of NumPy arrays. `Batches` also converts them for each framework.

        Args:
            size: The number of rows in a batch.
            epochs: The number of passes over the rows. None repeats forever. A batch never contains rows from two
                epochs.
            start: Where to resume: a step, counted from the start of the first epoch, or a result of `Batches.state`.
            remainder: What to do with a short last batch. "keep" keeps it, and "drop" drops it. "pad" fills it with
                empty rows, and adds the key "row.mask", which is True for real rows, to every batch.
            pad: True pads lists of varying length to the longest list in the batch, and adds the key "<name>.mask"
                for each padded value. A `Pad` can also set fixed sizes. With False, such lists are `Ragged`.
            bucket_by: The name of a list or string column. The rows of 32 batches at a time are grouped by their
                length in this column, which reduces padding.
            max_elements: With this, a batch has as many rows as fit, up to `size`, when they are padded to the longest
                in `bucket_by`. That column is read once and immediately, to measure the rows. The batches are the same
                sets of rows in every epoch, and `shuffle` orders them.
            floats: "float32" gives doubles, and decimals that have a fraction, as float32 instead of float64.
            preprocess: Gives int64 ids for the columns that have a vocabulary in this preprocessor, and float32 for
                those that it standardizes. It is applied after any `map`, and before padding.
        """
        self._require_one_split()
        transforms = match(preprocess, self._declared.decoder.spec, self._chosen_columns)
        return make_batches(
            self._declared, size, epochs, start, remainder, pad, bucket_by, max_elements, floats, transforms
        )


def mix(datasets: Sequence[Dataset], *, weights: Sequence[float] | None = None, rows: int | None = None) -> Dataset:
    """Returns a dataset in which several datasets take turns, with no random draw.

    Each dataset goes on where it stopped, also across epochs, and starts its own next epoch when it runs out. Shuffle
    the datasets, and shard the mix. Their schemas are merged in the same way as in `load`.

    Args:
        datasets: The sources of the rows.
        weights: Each dataset's share of the rows, on any scale. The default is their lengths.
        rows: The number of rows in an epoch. The default is the sum of their lengths.
    """
    if not isinstance(datasets, Sequence) or not datasets or not all(isinstance(data, Dataset) for data in datasets):
        raise UsageError("mix takes a list of datasets, as seqrecords.load returns them")
    rows = None if rows is None else require_int("rows", rows, 1)
    for data in datasets:
        data._require_one_split()
    chosen = None
    if any(data._chosen_columns for data in datasets):
        chosen = [name for data in datasets for name in data._chosen_columns or data.schema.names]
    return Dataset(mix_chains([data._chain for data in datasets], weights, rows), chosen)


def _as_positions(which: Any, rows: int) -> Array:
    """Checks a list of row positions, and returns it without negative positions."""
    positions = np.asarray(which)
    # NumPy would take True for 1 in a list that also has numbers.
    if positions.dtype == np.bool_ or (isinstance(which, list) and {bool, np.bool_} & set(map(type, which))):
        raise UsageError("a dataset takes no booleans; use filter, or pass np.flatnonzero(mask)")
    if positions.ndim != 1 or (len(positions) and positions.dtype.kind not in "iu"):
        raise TypeError("a list of rows has whole numbers; load(..., columns=...) chooses columns")
    if len(positions) and not -rows <= int(positions.min()) <= int(positions.max()) < rows:
        outside = positions.max() if int(positions.max()) >= rows else positions.min()
        raise IndexError(f"there is no row {outside} among {rows}")
    return positions.astype(np.int64) % max(rows, 1)

"""Opens an input that can be read only once, and only by this process: an Arrow stream, a Dataset or an iterable."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from posixpath import basename
from typing import Any, NamedTuple

import pyarrow as pa

from readers.dataset import Dataset
from readers.discovery.splits import split_needs_folder
from readers.udf.frames import as_table, is_frame, is_instance
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import RowError, UsageError
from seqcodecs.merge import first_loss
from seqcodecs.plan import make_plan
from seqcodecs.schema import schemas
from seqcodecs.schema.leaf_types import LeafTypes, with_types
from seqcodecs.wire.encoder import split_by_size

from ..job.options import Options
from .inputs import select_schema

NAME = "the stream"  # What errors call it.

# The schema of an iterable comes from its first items, up to these limits. A transform is tried on them too.
_HEAD_BYTES = 32_000_000
_HEAD_ITEMS = 1024
_SCAN_BATCH_ROWS = 1024  # The default of pyarrow.dataset would be gigabytes of large rows.


class _Item(NamedTuple):
    table: pa.Table
    first_row: int


@dataclass(frozen=True)
class Stream:
    """Rows to convert, whose number is not known. The first ones have been read."""

    schema: pa.Schema
    all_columns: Sequence[str]  # It includes those that are not selected.
    _head: deque[_Item]
    _rest: Iterator[_Item]
    _options: Options
    shard_names: Sequence[str]  # Those of a Dataset of converted records.
    sources = ("a stream",)
    files = None
    stored_spec = None

    def sample(self, types: LeafTypes) -> Iterator[pa.RecordBatch]:
        return (piece for batch in self._conform(list(self._head), types) for piece in split_by_size(batch))

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yields all rows, in batches of any size that have the schema. It can be called only once."""
        yield from self._conform((self._head.popleft() for _ in range(len(self._head))), self._options.types)
        yield from self._conform(self._rest, self._options.types)

    def _conform(self, items: Iterable[_Item], types: LeafTypes) -> Iterator[pa.RecordBatch]:
        plan = make_plan(self.schema, types=types)
        checked = self.schema
        for table, first_row in items:
            if table.schema.equals(self.schema):
                yield from table.to_batches()
                continue
            if table.num_rows and not table.schema.equals(checked):
                self._check_schema(table.schema, first_row)
                checked = table.schema
            for batch in split_by_size(table):
                try:
                    yield cast_batch(batch, plan)
                except RowError as error:
                    raise error.with_location(f"{NAME}, row {first_row + error.row}") from None
                except Error as error:
                    rows = f"rows {first_row} to {first_row + len(batch) - 1}"
                    raise Error(f"{NAME}, {rows}: {error}; its first rows set the types, so give types=") from None
                first_row += len(batch)

    def _check_schema(self, item_schema: pa.Schema, first_row: int) -> None:
        """Refuses an item whose values a cast to the schema would drop, round or give another meaning."""
        schema = _item_schema(item_schema, self._options, first_row)
        schema = select_schema(_unify(self.schema, schema, self._options, first_row), self._options)
        new_column = next((f"a column {name}" for name in schema.names if name not in self.schema.names), None)
        if loss := new_column or first_loss(make_plan(schema), make_plan(self.schema)):
            raise Error(
                f"{NAME}, row {first_row}: unlike its first rows, it has {loss}; give all batches the same columns, and"
                " the same types or types="
            )


def is_stream(source: Any) -> bool:
    """Returns whether `source` is for `open_stream`, rather than paths or a table in memory."""
    if isinstance(source, list | tuple):
        return bool(source) and not any(isinstance(item, str | os.PathLike) for item in source)
    if isinstance(source, str | bytes | bytearray | memoryview | os.PathLike) or is_frame(source):
        return False
    return isinstance(source, Iterable) or hasattr(source, "__arrow_c_stream__") or _is_lazy_table(source)


def _is_lazy_table(source: Any) -> bool:
    classes = [("pyarrow.dataset", "Dataset"), ("pyarrow.dataset", "Scanner"), ("polars", "LazyFrame")]
    return any(is_instance(source, *name) for name in classes)


@contextmanager
def open_stream(source: Any, options: Options) -> Iterator[Stream]:
    """Reads the first rows of the source. Leaving the `with` block stops the threads that a Dataset reads with."""
    if options.engine != "local":
        raise UsageError(
            f"a stream can be read only by this process, so the engine {options.engine} cannot convert it; leave out"
            " engine, or pass paths or a table in memory"
        )
    if options.input_split is not None:
        raise split_needs_folder(NAME)
    declared, values = _iterate(source, options.columns)
    items = _number_items(values, options.columns, must_copy=declared is None and not isinstance(source, list | tuple))
    try:
        head = _read_head(items)
        schema = _infer_schema(head, options) if declared is None else declared
        shards = source.spec.shards if isinstance(source, Dataset) else ()
        names = [basename(shard.path) for shard in shards]
        yield Stream(select_schema(schema, options), schema.names, head, items, options, names)
    finally:
        if isinstance(source, Dataset) and isinstance(values, Generator):
            values.close()


def _iterate(source: Any, columns: Sequence[str] | None) -> tuple[pa.Schema | None, Iterable[Any]]:
    """Returns the schema that the source declares, if any, and its batches."""
    if isinstance(source, Dataset):
        return source.schema, source._chain.tables(background=True)
    if is_instance(source, "datasets", "Dataset") or is_instance(source, "datasets", "IterableDataset"):
        # Its rows are dicts, which could be mistaken for dicts of columns.
        raise UsageError('for a Hugging Face dataset, pass dataset.with_format("arrow").iter(1000)')
    if is_instance(source, "polars", "LazyFrame"):
        return as_table(source.clear().collect(), columns).schema, source.collect_batches(
            chunk_size=_SCAN_BATCH_ROWS * 8
        )
    if is_instance(source, "pyarrow.dataset", "Dataset"):
        return source.schema, _scan(source)
    if is_instance(source, "pyarrow.dataset", "Scanner"):
        source = source.to_reader()
    if not isinstance(source, pa.RecordBatchReader) and hasattr(source, "__arrow_c_stream__"):
        try:
            source = pa.RecordBatchReader.from_stream(source)
        except pa.ArrowInvalid as error:
            raise Error(f"this {type(source).__name__} does not give a stream of tables: {error}") from None
    return source.schema if isinstance(source, pa.RecordBatchReader) else None, source


def _scan(dataset: Any) -> Iterator[pa.RecordBatch]:
    yield from dataset.to_batches(batch_size=_SCAN_BATCH_ROWS, batch_readahead=2, fragment_readahead=1)


def _number_items(values: Iterable[Any], columns: Sequence[str] | None, *, must_copy: bool) -> Iterator[_Item]:
    first_row = 0
    for value in values:
        if not is_frame(value) and not hasattr(value, "__arrow_c_array__"):
            raise UsageError(
                f"{NAME}, row {first_row}: an iterable must give batches, tables, DataFrames or dicts of columns, not"
                f" {type(value).__name__}" + ("; pass paths in a list" if isinstance(value, str | os.PathLike) else "")
            )
        try:
            table = as_table(value, columns) if is_frame(value) else pa.table(value)
        except (Error, pa.ArrowInvalid) as error:
            raise Error(f"{NAME}, row {first_row}: {error}") from None
        if must_copy:
            # Arrow shares the memory of NumPy arrays, which a generator may fill again while its rows are encoded.
            table = pa.Table.from_batches([pa.concat_batches([batch]) for batch in table.to_batches()], table.schema)
        yield _Item(table, first_row)
        first_row += table.num_rows


def _read_head(items: Iterator[_Item]) -> deque[_Item]:
    head: deque[_Item] = deque()
    size = 0
    for item in items:
        if item.table.num_rows or not head:
            head.append(item)
        size += item.table.get_total_buffer_size()
        if size >= _HEAD_BYTES or len(head) == _HEAD_ITEMS:
            break
    return head


def _infer_schema(head: deque[_Item], options: Options) -> pa.Schema:
    if not head:
        raise Error(f"{NAME} is empty, so it has no schema; is it a generator that was read before?")
    # An empty array often has the wrong type, such as the float64 of np.array([]).
    items = [item for item in head if item.table.num_rows] or head
    previous = items[0].table.schema
    schema = _item_schema(previous, options, 0)
    for table, first_row in items:
        if not table.schema.equals(previous):
            schema = _unify(schema, _item_schema(table.schema, options, first_row), options, first_row)
        previous = table.schema
    if options.columns is None:
        return schema
    # An error about an unknown column can suggest the columns that were not selected.
    return pa.schema([*schema, *(field for field in previous if field.name not in schema.names)])


def _item_schema(schema: pa.Schema, options: Options, first_row: int) -> pa.Schema:
    try:
        return with_types(schemas.normalize(schemas.top_level(schema, options.columns)), options.types)
    except Error as error:
        raise Error(f"{NAME}, row {first_row}: {error}") from None


def _unify(earlier: pa.Schema, schema: pa.Schema, options: Options, first_row: int) -> pa.Schema:
    try:
        return schemas.unify(earlier, schema, options.types)
    except schemas.TypeConflictError as conflict:
        sources = f"the first rows of {NAME}", f"its batch from row {first_row}"
        raise conflict.with_sources(*sources, [conflict.first, conflict.second]) from None

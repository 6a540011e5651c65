"""Opens an input that can be read only once, and only by this process: an Arrow stream, a Dataset or an iterable."""

import os
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from posixpath import basename
from typing import Any, NamedTuple

import pyarrow as pa

from readers.dataset import Dataset
from readers.discovery.splits import split_needs_folder
from readers.udf.frames import as_table, copy_of, is_frame
from readers.udf.rows import RowBatcher, unify_inferred
from readers.udf.to_arrow import is_scalar
from readers.udf.values import Converter, is_instance
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import RowError, UsageError
from seqcodecs.merge import first_loss
from seqcodecs.plan import Plan, make_plan
from seqcodecs.schema import schemas
from seqcodecs.schema.conflicts import refuse_conflicts
from seqcodecs.schema.leaf_types import with_types
from seqcodecs.wire.encoder import split_by_size
from seqrecords.job.misfits import cast_sample, input_plan
from seqrecords.job.options import Options
from seqrecords.tasks.inputs import select_schema

NAME = "the stream"  # What errors call it.

# The schema of an iterable comes from its first items, up to these limits. A transform is tried on them too.
_HEAD_BYTES = 32_000_000
_HEAD_ITEMS = 1024
_END = object()
_LAZY_TABLES = [("pyarrow.dataset", "Dataset"), ("pyarrow.dataset", "Scanner"), ("polars", "LazyFrame")]
_SCAN_BATCH_ROWS = 1024  # The default of pyarrow.dataset would be gigabytes of large rows.


class _Item(NamedTuple):
    table: pa.Table
    first_row: int
    is_from_rows: bool  # Then an integer column may be a float column of another item.


@dataclass(frozen=True)
class Stream:
    """Rows to convert, whose number is not known. The first ones have been read."""

    schema: pa.Schema
    all_columns: Sequence[str]  # It includes those that are not selected.
    _head: deque[_Item]
    _rest: Iterator[_Item]
    _options: Options
    shard_names: Sequence[str]  # Those of a Dataset of converted records.
    split_rules: Collection[tuple[str, str]]  # Those of the splits that a Dataset was loaded from.
    sources = ("a stream",)
    files = None
    stored_spec = None

    def sample(self, options: Options) -> Iterator[pa.RecordBatch]:
        batches = self._conform(list(self._head), input_plan(self.schema, options))
        return cast_sample((piece for batch in batches for piece in split_by_size(batch)), self.schema, options)

    def batches(self, plan: Plan) -> Iterator[pa.RecordBatch]:
        """Yields all rows, in batches of any size that are cast to the plan. It can be called only once."""
        yield from self._conform((self._head.popleft() for _ in range(len(self._head))), plan)
        yield from self._conform(self._rest, plan)

    def _conform(self, items: Iterable[_Item], plan: Plan) -> Iterator[pa.RecordBatch]:
        checked = self.schema
        for item in items:
            table, first_row, _ = item
            if table.schema.equals(self.schema):
                yield from table.to_batches()
                continue
            if table.num_rows and not table.schema.equals(checked):
                self._check_schema(item)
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

    def _check_schema(self, item: _Item) -> None:
        """Refuses an item whose values a cast to the schema would drop, round or give another meaning."""
        schema = select_schema(_unify(self.schema, item, self._options), self._options)
        new_column = next((f"a column {name}" for name in schema.names if name not in self.schema.names), None)
        if loss := new_column or first_loss(make_plan(schema), make_plan(self.schema)):
            raise Error(
                f"{NAME}, row {item.first_row}: unlike its first rows, it has {loss}; give all batches the same"
                " columns, and the same types or types="
            )


def is_stream(source: Any) -> bool:
    """Returns whether `source` is for `open_stream`, rather than paths or a table in memory."""
    if isinstance(source, list | tuple):
        return bool(source) and not any(isinstance(item, str | os.PathLike) for item in source)
    if isinstance(source, str | bytes | bytearray | memoryview | os.PathLike) or is_frame(source):
        return False
    is_lazy_table = any(is_instance(source, *name) for name in _LAZY_TABLES)
    return isinstance(source, Iterable) or hasattr(source, "__arrow_c_stream__") or is_lazy_table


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
    if isinstance(source, Dataset) and not options.split:
        source._require_one_split(options.columns or source.schema.names)
    declared, values = _iterate(source, options.columns)
    items = _number_items(values, options.columns, must_copy=declared is None and not isinstance(source, list | tuple))
    try:
        head = _read_head(items)
        schema = _infer_schema(head, options) if declared is None else declared
        shards = source.spec.shards if isinstance(source, Dataset) else ()
        names = [basename(shard.path) for shard in shards]
        rules = source._opened.split_rules if isinstance(source, Dataset) and source._opened else ()
        yield Stream(select_schema(schema, options), schema.names, head, items, options, names, rules)
    finally:
        if isinstance(source, Dataset) and isinstance(values, Generator):
            values.close()


def _iterate(source: Any, columns: Sequence[str] | None) -> tuple[pa.Schema | None, Iterable[Any]]:
    """Returns the schema that the source declares, if any, and its batches."""
    if isinstance(source, Dataset):
        return source.schema, source._chain.tables(background=True)
    if is_instance(source, "datasets", "Dataset") or is_instance(source, "datasets", "IterableDataset"):
        # Its rows are dicts, which have lost their types.
        raise UsageError('for a Hugging Face dataset, pass dataset.with_format("arrow").iter(1000)')
    if is_instance(source, "polars", "LazyFrame"):
        schema = as_table(source.clear().collect(), columns).schema
        return schema, source.collect_batches(chunk_size=_SCAN_BATCH_ROWS * 8)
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
    """The first value says whether all are rows or batches. With `must_copy`, the source may reuse their arrays."""
    values = iter(values)
    head = list(islice(values, 1))
    are_rows = any(map(_is_row, head))
    batcher = RowBatcher(Converter(), pa.schema([]), columns)
    first_row = 0
    for value in chain(head, values, [_END]):
        try:
            if value is _END:
                tables = batcher.flush()
            elif not are_rows:
                tables = [_as_table(value, columns, must_copy)]
            elif isinstance(value, Mapping):
                tables = batcher.add(value, copy=must_copy)
            else:
                raise UsageError(f"it began with dicts that are rows, so it cannot give a {type(value).__name__}")
        except (Error, pa.ArrowInvalid) as error:
            where = f"from row {first_row} on" if are_rows else f"row {first_row}"
            raise (UsageError if isinstance(error, UsageError) else Error)(f"{NAME}, {where}: {error}") from None
        for table in tables:
            yield _Item(pa.Table.from_batches([table]) if are_rows else table, first_row, are_rows)
            first_row += table.num_rows


def _is_row(value: Any) -> bool:
    """Returns whether an item of an iterable is one row, and not a batch. Refuses a dict that could be either."""
    if not isinstance(value, Mapping):
        return False
    if value and all(isinstance(column, list | tuple) for column in value.values()):
        raise UsageError(
            f"the first item of {NAME} is a dict of lists, which could be one row or a batch of columns. For rows, pass"
            " pyarrow.Table.from_pylist(rows). For batches, pass map(pyarrow.table, batches)"
        )
    return any(map(is_scalar, value.values()))


def _as_table(value: Any, columns: Sequence[str] | None, must_copy: bool) -> pa.Table:
    if not is_frame(value) and not hasattr(value, "__arrow_c_array__"):
        advice = "; pass paths in a list" if isinstance(value, str | os.PathLike) else ""
        raise UsageError(
            f"an iterable must give batches, tables, DataFrames or dicts, not {type(value).__name__}{advice}"
        )
    table = as_table(value, columns) if is_frame(value) else pa.table(value)
    # Arrow shares the memory of NumPy arrays, which a generator may fill again while its rows are encoded.
    return copy_of(table) if must_copy else table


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
    for item in items:
        if not item.table.schema.equals(previous):
            schema = _unify(schema, item, options)
        previous = item.table.schema
    if options.columns is None:
        return schema
    # An error about an unknown column can suggest the columns that were not selected.
    return pa.schema([*schema, *(field for field in previous if field.name not in schema.names)])


def _item_schema(schema: pa.Schema, options: Options, first_row: int) -> pa.Schema:
    try:
        return with_types(schemas.normalize(schemas.top_level(schema, options.columns)), options.types)
    except Error as error:
        raise Error(f"{NAME}, row {first_row}: {error}") from None


def _unify(earlier: pa.Schema, item: _Item, options: Options) -> pa.Schema:
    unify = unify_inferred if item.is_from_rows else schemas.unify
    schema = _item_schema(item.table.schema, options, item.first_row)
    sources = f"the first rows of {NAME}", f"its batch from row {item.first_row}"
    if not earlier.equals(schema, check_metadata=True):
        refuse_conflicts(zip(sources, (earlier, schema), strict=True))
    try:
        return unify(earlier, schema, options.types)
    except schemas.TypeConflictError as conflict:
        raise conflict.with_sources(*sources, [conflict.first, conflict.second]) from None

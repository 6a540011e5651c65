"""Opens the input of a conversion, and divides it into fragments."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from readers.parquet.footers import ParquetFile, read_footers
from readers.parquet.row_groups import list_row_groups
from readers.sources.discovery import as_locations, split_needs_folder
from readers.storage import layout, partitions
from readers.storage.listing import File, list_files
from readers.storage.locations import Location
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import RowError
from seqcodecs.plan import Plan, make_plan
from seqcodecs.schema import arrow_types, leaf_types, schemas
from seqcodecs.wire.encoder import estimate_record_bytes, split_by_size

from ..commit import modes
from ..job.options import Options

_MAX_SAMPLED_FRAGMENTS = 16
_MAX_SAMPLED_BATCHES = 64


class Fragment(Protocol):
    """A range of input rows that can be pickled, and read on any worker. All fragments of an input have one class."""

    @property
    def file(self) -> ParquetFile | None: ...

    @property
    def read_start(self) -> Hashable:
        """Identifies the row at which reading must start, such as the first row of a row group.

        Fragments that were sliced from the same row group have the same value.
        """

    def __len__(self) -> int: ...

    def slice(self, start: int, stop: int) -> Self: ...

    @staticmethod
    def read(fragments: Sequence[Any], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
        """Yields batches of bounded size as (batch, name of its file or table, number of its first row there)."""


@dataclass(frozen=True)
class TableFragment:
    """A range of rows of a table in memory."""

    batch: pa.RecordBatch
    read_start: int = 0  # The position of these rows in the whole table.
    file = None

    def __len__(self) -> int:
        return len(self.batch)

    def slice(self, start: int, stop: int) -> "TableFragment":
        return TableFragment(self.batch[start:stop], self.read_start + start)

    @staticmethod
    def read(fragments: Sequence["TableFragment"], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
        for fragment in fragments:
            try:
                batch = cast_batch(fragment.batch, plan)
            except RowError as error:
                raise error.with_location(f"the table, row {fragment.read_start + error.row}") from None
            yield batch, "the table", fragment.read_start

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only these rows. Pickling a slice of a batch would include the buffers of the whole table."""
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, self.batch.schema) as writer:
            writer.write(self.batch)
        return _unpickle_fragment, (stream.getvalue(), self.read_start)


def _unpickle_fragment(stream: pa.Buffer, read_start: int) -> TableFragment:
    return TableFragment(pa.ipc.open_stream(stream).read_next_batch(), read_start)


@dataclass(frozen=True)
class Input:
    """The rows to convert, as fragments that are not read yet."""

    schema: pa.Schema
    fragments: Sequence[Fragment]
    sizes: list[int]  # The approximate size of each fragment, in bytes.
    files: list[ParquetFile] | None  # The fingerprints cover their paths and their state. It is None for a Table.
    sources: list[str]  # What the history calls the input.

    def sample(self, types: leaf_types.LeafTypes) -> Iterator[pa.RecordBatch]:
        """Yields batches from evenly spaced fragments, because a transform may drop all of the first rows."""
        plan = make_plan(self.schema, types=types)
        count = min(len(self.fragments), _MAX_SAMPLED_FRAGMENTS)
        for index in np.linspace(0, len(self.fragments) - 1, count).round().astype(int):
            for batch, _, _ in islice(read_fragments([self.fragments[index]], plan), _MAX_SAMPLED_BATCHES // count):
                yield batch


def open_input(source: Any, output: Location, options: Options) -> Input:
    """Returns the schema and the fragments of a table in memory, or of Parquet files. No rows are read yet."""
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _open_table(source, options)
    locations = as_locations(source, retry_seconds=options.retry_seconds)
    files = _list_input_files(locations, output)
    if not files:
        raise Error(f"there are no input files in {', '.join(map(str, locations))}")
    if options.input_split is not None:
        raise split_needs_folder(str(files[0].location))
    keyed_files, key_schema = _add_partition_keys(files, output, options)
    parquet = read_footers(keyed_files, key_schema, options.columns, options.types)
    row_groups = list(list_row_groups(parquet))
    fragments = [fragment for fragment, _ in row_groups]
    # Only the selected columns count. Adding 1 keeps every size above 0.
    sizes = [int(size * parquet.column_fraction) + 1 for _, size in row_groups]
    sources = list(dict.fromkeys(location.path if location.is_local else str(location) for location in locations))
    return Input(parquet.schema, fragments, sizes, [footer.file for footer in parquet.footers], sources)


def read_fragments(fragments: Sequence[Fragment], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
    """Reads fragments of one class, as `Fragment.read` describes."""
    return fragments[0].read(fragments, plan) if fragments else iter(())


def select_schema(schema: pa.Schema, options: Options) -> pa.Schema:
    """Returns the normalized schema of the columns that are converted, with the types that the user chose."""
    # `types` may name a column that `columns` leaves out. Spark and Beam have already dropped that from the schema.
    unselected = (
        [] if options.columns is None else [name for name in options.types if not _is_selected(name, options.columns)]
    )
    leaf_types.require_leaves(options.types, schema, unselected)
    schema = schemas.without_index(schema) if options.columns is None else schemas.select(schema, options.columns)
    return leaf_types.with_types(schemas.normalize(schema), options.types)


def _is_selected(name: str, columns: Sequence[str]) -> bool:
    return any(schemas.may_refer_to(name, column) or schemas.may_refer_to(column, name) for column in columns)


def _open_table(table: pa.Table | pa.RecordBatch, options: Options) -> Input:
    batches = list(split_by_size(table))
    first_rows = accumulate(map(len, batches), initial=0)
    fragments = [TableFragment(batch, first_row) for batch, first_row in zip(batches, first_rows, strict=False)]
    schema = select_schema(table.schema, options)
    sizes = [estimate_record_bytes(batch) for batch in batches]
    return Input(schema, fragments, sizes, files=None, sources=["a table in memory"])


def _list_input_files(sources: list[Location], output: Location) -> list[File]:
    """Lists the files of the sources. The output may be inside a source, but no input may be inside the output."""
    resolved_output = output.resolved()

    def is_in_output(location: Location) -> bool:
        # The test uses a child of the location, so that it is also true for the output folder itself.
        if (location / "_").relative_to(output) is not None:
            return True
        return (location.resolved() / "_").relative_to(resolved_output) is not None

    def is_output_shard(location: Location) -> bool:
        return bool(layout.SHARD.fullmatch(location.name)) and is_in_output(location)

    def require_outside_output(locations: Iterable[Location]) -> None:
        for location in locations:
            if is_in_output(location):
                raise Error(f"the output {output} holds the input {location}; records need a folder of their own")

    require_outside_output(sources)
    files = [file for file in list_files(sources).files if file.size or file.named]
    files = [file for file in files if not is_output_shard(file.location)]
    require_outside_output(file.location for file in files)
    return files


def _add_partition_keys(files: list[File], output: Location, options: Options) -> tuple[list[File], pa.Schema]:
    """Returns the files with the values of their key=value folders, and the schema of those keys.

    A key=value folder above all the sources normally gives no column. It does if the output needs that column.
    """
    stored = None
    if options.mode in modes.APPENDING_MODES and any("=" in file.location.path for file in files):
        stored = layout.read_spec(output / options.splits[0])
    stored_types = {field.name: field.type for field in stored.schema if not field.type.num_fields} if stored else {}
    needed_keys = {*stored_types, *(options.partition_by or ())}

    def add_needed_keys(file: File) -> File:
        from_full_path = {key: text for key, text in partitions.parse(file.location.path) if key in needed_keys}
        return replace(file, partition=tuple((from_full_path | dict(file.partition)).items()))

    if needed_keys:
        files = [add_needed_keys(file) for file in files]
    inferred = partitions.infer([file.partition for file in files])
    # A key has the type that the user chose, or that of its stored column. Otherwise the folder names decide.
    known_types = {name: arrow_types.plain(type_) for name, type_ in stored_types.items() if type_ != pa.null()}
    known_types |= options.types
    return files, pa.schema({key.name: known_types.get(key.name, key.type) for key in inferred})

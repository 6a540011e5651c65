"""Opens the input of a conversion, and divides it into fragments."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from readers.discovery.discover import Discovered, as_locations
from readers.discovery.splits import split_needs_folder
from readers.sources.factory import LoadOptions, open_discovered, open_records
from readers.sources.table_files import TableFilesSource
from readers.storage import committed
from readers.storage.locations import Location
from readers.udf.frames import as_table, is_frame
from seqcodecs import Error, Spec
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import locate_rows
from seqcodecs.plan import Plan
from seqcodecs.schema import arrow_types, leaf_types, schemas
from seqcodecs.wire.encoder import estimate_record_bytes, split_by_size
from seqrecords.job.misfits import cast_sample, input_plan
from seqrecords.job.options import Options
from seqrecords.modes.fingerprints import InputFile, source_path
from seqrecords.modes.rules import APPENDING_MODES
from seqrecords.tasks.overlap import discover_input
from seqrecords.tasks.records import list_record_ranges

_MAX_SAMPLED_FRAGMENTS = 16
_MAX_SAMPLED_BATCHES = 64


class Fragment(Protocol):
    """A range of input rows that can be pickled, and read on any worker. All fragments of an input have one class."""

    @property
    def file(self) -> InputFile | None: ...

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
            with locate_rows("the table", fragment.read_start):
                batch = cast_batch(fragment.batch, plan)
            yield batch, "the table", fragment.read_start

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only these rows. Pickling a slice of a batch would include the buffers of the whole table."""
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, self.batch.schema) as writer:
            writer.write(pa.concat_batches([self.batch]))  # pyarrow 19 writes wrong offsets for some slices.
        return _unpickle_fragment, (stream.getvalue(), self.read_start)


def _unpickle_fragment(stream: pa.Buffer, read_start: int) -> TableFragment:
    return TableFragment(pa.ipc.open_stream(stream).read_next_batch(), read_start)


@dataclass(frozen=True)
class Input:
    """The rows to convert, as fragments that are not read yet."""

    schema: pa.Schema
    fragments: Sequence[Fragment]
    sizes: list[int]  # The approximate size of each fragment, in bytes.
    files: list[InputFile] | None  # The fingerprints cover their paths and their state. It is None for a Table.
    sources: list[str]  # What the history calls the input.
    full_schema: pa.Schema  # It includes the columns that are not selected.
    stored_spec: Spec | None = None  # The spec of the input, if it is a converted dataset.
    split_rules: Collection[tuple[str, str]] = ()  # As in `Discovered`.

    @property
    def all_columns(self) -> list[str]:
        return list(self.full_schema.names)

    @property
    def shard_names(self) -> list[str]:
        return [file.location.name for file in self.files or ()] if self.stored_spec else []

    def without(self, files: Collection[InputFile]) -> "Input":
        left_out = set(files)
        kept = [i for i, fragment in enumerate(self.fragments) if fragment.file not in left_out]
        return replace(self, fragments=[self.fragments[i] for i in kept], sizes=[self.sizes[i] for i in kept])

    def sample(self, options: Options) -> Iterator[pa.RecordBatch]:
        """Yields batches from evenly spaced fragments, because a transform may drop all of the first rows."""
        plan = input_plan(self.schema, options)
        count = min(len(self.fragments), _MAX_SAMPLED_FRAGMENTS)
        for index in np.linspace(0, len(self.fragments) - 1, count).round().astype(int):
            read = islice(read_fragments([self.fragments[index]], plan), _MAX_SAMPLED_BATCHES // count)
            yield from cast_sample((batch for batch, _, _ in read), self.schema, options)


def open_input(source: Any, output: Location, options: Options) -> Input:
    """Returns the schema and the fragments of a table in memory, or of files. Only other tools' records are read."""
    if is_frame(source):
        if options.input_split is not None:
            raise split_needs_folder("a table in memory")
        return _open_table(as_table(source, options.columns), options)
    locations = as_locations(source, retry_seconds=options.retry_seconds)
    discovered = discover_input(locations, output, options)
    if discovered.mixed_splits and not options.split:
        discovered.mixed_splits.refuse(options.columns)
    if not discovered.datasets and not discovered.tfds and not any(file.size for file in discovered.files):
        raise Error(f"there are no data files in {', '.join(map(str, locations))}, only empty ones")
    # A key=value folder above all the sources normally gives no column. It does if the output needs that column.
    stored_types = _stored_types(discovered, output, options)
    discovered = discovered.with_outer_keys({*stored_types, *map(options.name_in_input, options.partition_by or ())})
    load_options = LoadOptions(
        columns=None if options.columns is None else list(options.columns),
        scan=True,  # A key or a null that a sample lacks would stop the conversion.
        types=options.types,
        key_types={name: arrow_types.plain(type_) for name, type_ in stored_types.items() if type_ != pa.null()},
    )
    sources = list(dict.fromkeys(map(source_path, locations)))
    opened = open_discovered(discovered, load_options)
    if isinstance(opened, TableFilesSource):
        return table_files_input(opened, sources)

    decoder = opened.decoder
    if decoder.spec.layout.foreign and not options.transform:
        # A key with one value in each record is inferred as a scalar. It must be read as a list to get a shape.
        scalars = [key.name for key in decoder.schema if not key.type.num_fields and key not in decoder.folder_keys]
        if shapes := {name: (None,) for name in scalars if options.shape.get(options.rename.get(name, name))}:
            opened = open_records(discovered, replace(load_options, spec=decoder.stored, shapes=shapes))
    schema = opened.decoder.schema
    if options.bad_rows and decoder.spec.casts and not decoder.stored_by_shard:  # The decoder would fail at a bad row.
        opened = replace(opened, decoder=replace(opened.decoder, spec=opened.decoder.spec.without_casts()))
    files, fragments, sizes = list_record_ranges(opened)
    stored_spec = None if decoder.spec.layout.foreign else replace(decoder.spec, rows=0, shards=(), folder_columns=())
    return Input(
        schema, fragments, sizes, list(files), sources, decoder.stored.schema, stored_spec, discovered.split_rules
    )


def table_files_input(source: TableFilesSource, sources: list[str]) -> Input:
    sizes = (source.stored_bytes.astype(np.int64) + 1).tolist()  # Adding 1 keeps every size above 0.
    schema = source.opened.schema
    return Input(schema, source.blocks, sizes, list(source.files), sources, source.opened.all_columns or schema)


def read_fragments(fragments: Sequence[Fragment], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
    """Reads fragments of one class, as `Fragment.read` describes."""
    return fragments[0].read(fragments, plan) if fragments else iter(())


def select_schema(schema: pa.Schema, options: Options) -> pa.Schema:
    """Returns the normalized schema of the columns that are converted, with the types that the user chose."""
    # `types` may name a column that `columns` leaves out. Spark and Beam have already dropped that from the schema.
    unselected = [name for name in options.types if not schemas.is_selected(name, options.columns)]
    leaf_types.require_leaves(options.types, schema, unselected)
    schema = schemas.without_index(schema) if options.columns is None else schemas.select(schema, options.columns)
    return leaf_types.with_types(schemas.normalize(schema), options.types)


def _open_table(table: pa.Table | pa.RecordBatch, options: Options) -> Input:
    batches = list(split_by_size(table))
    first_rows = accumulate(map(len, batches), initial=0)
    fragments = [TableFragment(batch, first_row) for batch, first_row in zip(batches, first_rows, strict=False)]
    schema = select_schema(table.schema, options)
    sizes = [estimate_record_bytes(batch) for batch in batches]
    return Input(schema, fragments, sizes, files=None, sources=["a table in memory"], full_schema=table.schema)


def _stored_types(discovered: Discovered, output: Location, options: Options) -> dict[str, pa.DataType]:
    """Returns the scalar columns of the dataset that is added to, if a key=value folder could give one of them."""
    places = [*(file.location for file in discovered.files), *(dataset.folder for dataset in discovered.datasets)]
    if options.mode not in APPENDING_MODES or not any("=" in place.path for place in places):
        return {}
    stored = committed.read_spec(output / options.splits[0])
    scalars = [field for field in stored.schema if not field.type.num_fields] if stored else []
    return {options.name_in_input(field.name): field.type for field in scalars}

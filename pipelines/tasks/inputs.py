"""The input of a conversion: its schema, its row groups and its files."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from readers.parquet.footers import read_footers
from readers.parquet.row_groups import whole_groups
from readers.sources.discovery import as_locations
from readers.storage import layout, partitions
from readers.storage.listing import File, list_files
from readers.storage.locations import Location
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.plan import Plan, make_plan
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.wire.encoder import decoded_size, split_by_size

from ..commit import modes
from ..job.options import Options

_SAMPLED_GROUPS, _SAMPLED_BATCHES = 16, 64


class Fragment(Protocol):
    """A range of input rows that can be pickled, and read on any worker. An input has fragments of one class."""

    @property
    def file(self) -> File | None: ...

    @property
    def read_start(self) -> Hashable:
        """Fragments with the same value must all be read from the same first row, such as that of a row group."""

    def __len__(self) -> int: ...

    def slice(self, start: int, stop: int) -> Self: ...

    @staticmethod
    def read(fragments: Sequence[Any], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
        """Yields batches of bounded size, each with the name of its origin and the number of its first row there."""


@dataclass(frozen=True)
class TableFragment:
    """Rows of a table in memory."""

    batch: pa.RecordBatch
    read_start: int = 0  # The number of the first row in the table.
    file = None

    def __len__(self) -> int:
        return len(self.batch)

    def slice(self, start: int, stop: int) -> "TableFragment":
        return TableFragment(self.batch[start:stop], self.read_start + start)

    @staticmethod
    def read(fragments: Sequence["TableFragment"], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
        return ((cast_batch(fragment.batch, plan), "the table", fragment.read_start) for fragment in fragments)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only these rows. Pickling a slice of a batch would include the buffers of the whole table."""
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, self.batch.schema) as writer:
            writer.write(self.batch)
        return _unpickle_fragment, (stream.getvalue(), self.read_start)


def _unpickle_fragment(stream: pa.Buffer, read_start: int) -> TableFragment:
    return TableFragment(pa.ipc.open_stream(stream).read_next_batch(), read_start)


def read_fragments(fragments: Sequence[Fragment], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
    return fragments[0].read(fragments, plan) if fragments else iter(())


@dataclass(frozen=True)
class Input:
    schema: pa.Schema
    fragments: Sequence[Fragment]
    sizes: list[int]  # The approximate bytes of each fragment.
    files: list[File] | None  # Their paths, sizes and times are the input's fingerprint. A Table has none.

    def sample(self) -> Iterator[pa.RecordBatch]:
        """Yields batches from all over the input, since a transform may drop all of the first rows."""
        plan, count = make_plan(self.schema), min(len(self.fragments), _SAMPLED_GROUPS)
        for index in np.linspace(0, len(self.fragments) - 1, count).round().astype(int):
            for batch, _, _ in islice(read_fragments([self.fragments[index]], plan), _SAMPLED_BATCHES // count):
                yield batch


def selected_schema(schema: pa.Schema, options: Options) -> pa.Schema:
    schema = schemas.without_index(schema) if options.columns is None else schemas.select(schema, options.columns)
    return schemas.normalize(schema)


def _outside(output: Location, sources: list[Location]) -> list[File]:
    """The files of the sources. The output may lie inside a source, but not the other way round."""
    real = output.resolved()

    def inside(place: Location) -> bool:
        return (place / "_").relative_to(output) is not None or (place.resolved() / "_").relative_to(real) is not None

    def refuse(places: Iterable[Location]) -> None:
        if held := next(filter(inside, places), None):
            raise Error(f"the output {output} holds the input {held}; records need a folder of their own")

    refuse(sources)
    files = [file for file in list_files(sources).files if file.size or file.named]
    files = [file for file in files if not (layout.SHARD.fullmatch(file.location.name) and inside(file.location))]
    refuse(file.location for file in files)
    return files


def _with_keys(files: list[File], output: Location, options: Options) -> tuple[list[File], pa.Schema]:
    """A key=value folder above all the input counts too, if the output needs that column."""
    adding = options.mode in modes.ADDING
    stored = layout.read_spec(output / options.splits[0] if options.split else output) if adding else None
    types = {field.name: field.type for field in stored.schema if not field.type.num_fields} if stored else {}
    needed = {*types, *(options.partition_by or ())}

    def keyed(file: File) -> File:
        above = {key: text for key, text in partitions.parse(file.location.path) if key in needed}
        return replace(file, partition=tuple((above | dict(file.partition)).items()))

    files = list(map(keyed, files)) if needed else files
    inferred = partitions.infer([file.partition for file in files])
    known = {name: arrow_types.plain(type_) for name, type_ in types.items() if type_ != pa.null()}
    return files, pa.schema({key.name: known.get(key.name, key.type) for key in inferred})


def open_input(source: Any, output: Location, options: Options) -> Input:
    if isinstance(source, pa.Table | pa.RecordBatch):
        batches = list(split_by_size(source))
        fragments = list(map(TableFragment, batches, accumulate(map(len, batches), initial=0)))
        return Input(selected_schema(source.schema, options), fragments, list(map(decoded_size, batches)), None)
    locations = as_locations(source)
    files = _outside(output, locations)
    if not files:
        raise Error(f"there are no input files in {', '.join(map(str, locations))}")
    table = read_footers(*_with_keys(files, output, options), options.columns)
    groups = list(whole_groups(table))
    return Input(table.schema, [rows for rows, _ in groups], [int(size * table.share) + 1 for _, size in groups], files)

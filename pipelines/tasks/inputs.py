"""The input of a conversion: its schema, its row groups and its files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from pipelines.commit import modes
from pipelines.job.options import Options
from readers.parquet.footers import read_footers
from readers.parquet.row_groups import RowGroupReader, RowRange, whole_groups
from readers.sources.discovery import as_locations
from readers.storage import layout, partitions
from readers.storage.listing import File, list_files
from readers.storage.locations import Location
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.plan import Plan, make_plan
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.wire.encoder import decoded_size, split_by_size

_SAMPLED_GROUPS, _SAMPLED_BATCHES = 16, 64


@dataclass(frozen=True)
class Held:
    """Rows of a table in memory, as a Run is of a file."""

    batch: pa.RecordBatch
    first_row: int
    start: int
    stop: int

    def __reduce__(self) -> tuple[Any, ...]:
        """With its own rows alone: a pickled slice would take the buffers of the whole table along."""
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, self.batch.schema) as writer:
            writer.write(self.batch[self.start : self.stop])
        return _received, (stream.getvalue(), self.first_row + self.start)


def _received(stream: pa.Buffer, first_row: int) -> Held:
    batch = pa.ipc.open_stream(stream).read_next_batch()
    return Held(batch, first_row, 0, len(batch))


Piece = RowRange | Held


@dataclass(frozen=True)
class Input:
    schema: pa.Schema
    groups: list[tuple[Piece, int]]  # With about how many bytes each has.
    files: list[File] | None
    int96_unit: str = "ns"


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
        groups: list[tuple[Piece, int]] = []
        first = 0
        for batch in split_by_size(source):
            groups.append((Held(batch, first, 0, len(batch)), decoded_size(batch)))
            first += len(batch)
        return Input(selected_schema(source.schema, options), groups, None)
    locations = as_locations(source)
    files = _outside(output, locations)
    if not files:
        raise Error(f"there are no input files in {', '.join(map(str, locations))}")
    table = read_footers(*_with_keys(files, output, options), options.columns)
    return Input(
        table.schema,
        [(run, int(size * table.share) + 1) for run, size in whole_groups(table.footers)],
        files,
        table.int96_unit,
    )


def read_pieces(plan: Plan, int96_unit: str, pieces: Sequence[Piece]) -> Iterator[tuple[pa.RecordBatch, str, int]]:
    """Batches of bounded size, each with its file's name and its first row there."""
    reader = RowGroupReader(plan, int96_unit)
    joined: list[Piece] = []
    for piece in pieces:
        both = (
            joined[-1].followed_by(piece)
            if joined and isinstance(joined[-1], RowRange) and isinstance(piece, RowRange)
            else None
        )
        joined[len(joined) - bool(both) :] = [both or piece]
    for piece in joined:
        row = piece.first_row + piece.start
        if isinstance(piece, Held):
            yield cast_batch(piece.batch[piece.start : piece.stop], plan), "the table", row
            continue
        for batch in reader.read(piece):
            yield batch, str(piece.file.location), row
            row += len(batch)


def read_sample(schema: pa.Schema, int96_unit: str, pieces: Sequence[Piece]) -> Iterator[pa.RecordBatch]:
    """From all over the input, since a transform may drop all of its first rows."""
    plan, count = make_plan(schema), min(len(pieces), _SAMPLED_GROUPS)
    for at in np.linspace(0, len(pieces) - 1, count).round().astype(int):
        for batch, _, _ in islice(read_pieces(plan, int96_unit, [pieces[at]]), _SAMPLED_BATCHES // count):
            yield batch

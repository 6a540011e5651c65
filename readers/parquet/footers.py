"""Reads Parquet footers to find the row groups of each file, and one schema for all files."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from readers.parquet.byte_ranges import ranges_of
from readers.parquet.large_rows import large_dictionary_bytes
from readers.parquet.stored_schema import TRAILER_BYTES, hide_schema, with_simpler_types
from readers.storage.files import ByteRange, open_file
from readers.storage.listing import File
from readers.storage.locations import Location
from readers.storage.partitions import PartitionValues, key_names
from readers.storage.stores.client import Stamp
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.arrow import vectors
from seqcodecs.arrow.dictionaries import has_dictionary
from seqcodecs.schema import leaf_types, schemas
from seqcodecs.schema.arrow_types import children
from seqcodecs.schema.conflicts import refuse_conflicts
from seqcodecs.schema.leaf_types import LeafTypes

_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_PROBE_BATCH_ROWS = 65536
_TAIL_BYTES = 1 << 16  # Most footers fit in this, so that one request is enough.
# How pyarrow's messages say that it lacks a feature of the format, or that a file is over one of its limits.
_UNSUPPORTED = re.compile(
    "not (yet )?(supported|implemented|recognized)|unsupported|exceeded size limit|too deeply", re.IGNORECASE
)
# Since version 26, pyarrow refuses schemas of more than 100 levels by default. A list or a map takes two of them.
_DEPTH_LIMIT = (
    {"schema_depth_limit": 256} if "schema_depth_limit" in inspect.signature(pq.ParquetFile).parameters else {}
)


@dataclass(frozen=True, slots=True)
class ParquetFile:
    """A Parquet file as it was when its footer was read."""

    location: Location
    partition: PartitionValues
    stamp: Stamp
    footer_bytes: int  # The size of the footer and the trailer.
    footer_digest: bytes

    @property
    def digest(self) -> bytes:
        return self.footer_digest


@dataclass(frozen=True, slots=True)
class Footer:
    file: ParquetFile
    rows: tuple[int, ...]  # The number of rows in each row group. The total in the footer may be wrong.
    bytes: tuple[int, ...]  # The size of each row group, encoded but not compressed.
    byte_ranges: tuple[tuple[ByteRange, ...], ...]  # Where each row group has the selected columns, if it is remote.


@dataclass(frozen=True)
class ParquetFiles:
    """Parquet files that are read as one table."""

    footers: list[Footer]
    schema: pa.Schema
    int96_unit: str
    folder_columns: frozenset[str]  # The columns that no file stores, because key=value folders give them.
    column_fraction: float = 1  # The approximate fraction of the files' data that is in the selected columns.
    all_columns: pa.Schema | None = None  # With a selection: the selected columns in full, and the other columns.


class _ParsedFooter(NamedTuple):
    footer: Footer
    schema: pa.Schema  # Files with the same stored schema share this object.
    stored: pa.Schema | None  # All columns as they are stored. To save memory, few files with the same ones keep them.
    # The indices of the selected INT96 columns, or None if there are none. The list is empty for a file written by
    # Spark: its timestamps are known to be microseconds, so they are not probed.
    int96_leaves: list[int] | None


class _Int96Needs(NamedTuple):
    """What the INT96 timestamps of a file need from their Arrow type."""

    wide_range: bool  # Some value may be outside the years 1677 to 2262.
    nanoseconds: bool  # Some value is not a whole number of microseconds.


@contextmanager
def translate_parquet_errors(location: Location) -> Iterator[None]:
    """Turns pyarrow's errors about a file into errors that name the file."""
    with location.translate_errors():
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            # An error of the operating system, or running out of memory, does not mean an invalid file. The failure
            # of a remote store does not get here, because it is already an Error.
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            cause = " ".join(str(error).split())
            if "decrypt" in cause:
                raise Error(
                    f"{location} is encrypted, and seqrecords takes no keys; write it without encryption ({cause})"
                ) from None
            if isinstance(error, pa.ArrowNotImplementedError) or _UNSUPPORTED.search(cause):
                raise Error(f"{location} has something that pyarrow {pa.__version__} cannot read: {cause}") from None
            if "spanned by list offsets" in cause:
                cause += "; DuckDB writes a null array of fixed size like that, so cast it to a list, as in x::FLOAT[]"
            raise Error(f"{location} is not a valid Parquet file: {cause}") from None


def parse_footer(footer: bytes, int96_unit: str = "ns") -> pq.ParquetFile:
    """Parses the end of a file. The result has the file's metadata, but cannot read its rows."""
    try:
        return pq.ParquetFile(pa.BufferReader(footer), coerce_int96_timestamp_unit=int96_unit, **_DEPTH_LIMIT)
    except (pa.ArrowException, OSError) as error:
        # If this succeeds, the Parquet is valid, and only the Arrow schema that the writer added is a problem.
        columns = pq.ParquetFile(pa.BufferReader(hide_schema(footer)), **_DEPTH_LIMIT).schema_arrow
        cause = f"the Arrow types that its writer stored in it ({error})"
        wide = [name for name, type_ in leaf_types.types_of(columns).items() if type_ == pa.binary(16)]
        if "more than 64 bits" in str(error) and wide:
            cause = f"128-bit integers in column {' or '.join(wide)}; write it again without them, or as decimals"
        raise pa.ArrowNotImplementedError(cause) from None


def parse_for_reading(footer: bytes, max_dictionary_bytes: int | None = None) -> tuple[pq.FileMetaData, bool]:
    """Returns the metadata with which pyarrow can read all rows. It has plain lists in place of fixed-size lists.

    A dictionary of more than `max_dictionary_bytes` is read as plain strings, which is far faster for a few rows.
    The second result says whether there is one.
    """
    parquet = parse_footer(footer)
    metadata = parquet.metadata
    plain_leaves = set()
    if max_dictionary_bytes and (leaves := dictionary_leaves(parquet.schema_arrow)):
        groups = _row_groups(metadata)
        sizes = ((leaf, large_dictionary_bytes(group.column(leaf))) for group in groups for leaf in leaves)
        plain_leaves = {leaf for leaf, size in sizes if size > max_dictionary_bytes}
    edited = with_simpler_types(footer, metadata, plain_leaves)
    return metadata if edited is None else parse_footer(edited).metadata, bool(plain_leaves)


def _fetch_footer(file: ParquetFile) -> bytes:
    footer, _ = file.location.read_range(file.stamp.size - file.footer_bytes, file.footer_bytes, file.stamp)
    return footer


@contextmanager
def reopen_footer(file: ParquetFile) -> Iterator[pq.ParquetFile]:
    """Reads a footer again, because keeping those of all files would take too much memory."""
    with translate_parquet_errors(file.location):
        yield parse_footer(_fetch_footer(file))


def read_footers(
    files: Sequence[File], keys: pa.Schema, columns: Sequence[str] | None, types: LeafTypes
) -> ParquetFiles:
    """Reads the footers of `files` and unifies their schemas. Only the selected columns need compatible types.

    `keys` gives the types of the partition keys. The leaves in `types` get those types in each file.
    """
    schema_cache: dict[bytes, pa.Schema] = {}
    all_leaves: set[str] = set()  # Also those of the columns that are not selected.

    def normalize(stored: pa.Schema, spark_schema: bytes, location: Location) -> pa.Schema:
        schema = _normalize_schema(stored, spark_schema, columns, location)
        if types:
            all_leaves.update(leaf_types.types_of(pa.schema([f for f in stored if f.name not in schema.names])))
        return leaf_types.with_types(schema, types)

    read_footer = partial(_read_footer, normalize=normalize, schema_cache=schema_cache, first_file=files[0])
    threads = files[0].location.max_requests
    parsed_footers = parallel_map(partial(read_footer, int96_unit="ns"), files, threads)
    refuse_conflicts(((str(each.footer.file.location), each.stored) for each in parsed_footers if each.stored), columns)
    int96_files = [
        (parsed.footer.file, parsed.int96_leaves) for parsed in parsed_footers if parsed.int96_leaves is not None
    ]
    int96_unit = _choose_int96_unit(int96_files)
    if int96_unit != "ns":
        parsed_footers = parallel_map(partial(read_footer, int96_unit=int96_unit), files, threads)

    distinct: dict[int, tuple[pa.Schema, ParquetFile]] = {}  # Each schema by its id, with the first file that has it.
    for parsed in parsed_footers:
        distinct.setdefault(id(parsed.schema), (parsed.schema, parsed.footer.file))
    firsts = list(distinct.values())
    named = [(str(file.location), schema) for schema, file in firsts]
    schema = schemas.unify_files(named, types, lambda position, leaf: _has_only_nulls(firsts[position][1], leaf))
    folder_columns = frozenset(keys.names) - set(schema.names)
    schema = pa.schema([*schema, *(key for key in keys if key.name in folder_columns)])
    # `types` may name a column or a folder that is not read.
    unread_names = chain(all_leaves, key_names(file.location.path for file in files))
    leaf_types.require_leaves(types, schema, unread_names)
    footers = [parsed.footer for parsed in parsed_footers]
    if columns is None:
        return ParquetFiles(footers, schema, int96_unit, folder_columns)

    # An error about an unknown column can suggest the columns that were not selected.
    unselected = [field for field in parsed_footers[0].stored or () if field.name not in schema.names]
    selected = schemas.select(pa.schema([*schema, *unselected]), columns)
    fraction = len(selected) / (len(schema) + len(unselected))
    by_name = {field.name: field for parsed in parsed_footers for field in parsed.stored or ()}
    all_columns = pa.schema((by_name | {field.name: field for field in schema}).values())
    return ParquetFiles(footers, selected, int96_unit, folder_columns, fraction, all_columns)


def narrow_byte_ranges(files: ParquetFiles, columns: Sequence[str]) -> ParquetFiles:
    """Returns the same files, from which only these top-level columns are fetched ahead."""

    def narrow(footer: Footer) -> Footer:
        with reopen_footer(footer.file) as parquet:
            return replace(footer, byte_ranges=_byte_ranges(footer.file, parquet, columns))

    if all(footer.file.location.is_local for footer in files.footers):
        return files
    return replace(files, footers=parallel_map(narrow, files.footers, files.footers[0].file.location.max_requests))


def _has_only_nulls(file: ParquetFile, name: str) -> bool:
    """Returns whether the footer says that the file has a leaf of this name, with no values."""
    with reopen_footer(file) as parquet:
        leaf = leaf_positions(parquet.schema_arrow).get(name)
        if leaf is None:
            return False
        chunks = (group.column(leaf) for group in _row_groups(parquet.metadata))
        return all(getattr(chunk.statistics, "null_count", 0) == chunk.num_values for chunk in chunks)


def _row_groups(metadata: pq.FileMetaData) -> list[pq.RowGroupMetaData]:
    return [metadata.row_group(i) for i in range(metadata.num_row_groups)]


def _byte_ranges(
    file: ParquetFile, parquet: pq.ParquetFile, columns: Sequence[str]
) -> tuple[tuple[ByteRange, ...], ...]:
    if file.location.is_local:
        return ((),) * parquet.num_row_groups
    leaves = leaf_indices(parquet.schema_arrow, columns)
    return tuple(ranges_of(group, leaves, file.stamp.size) for group in _row_groups(parquet.metadata))


def _find_footer(file: File) -> tuple[ParquetFile, bytes]:
    """Reads the footer and the trailer of a file. If the trailer is not valid, returns the last bytes instead."""
    tail, stamp = file.location.read_range(max(file.size - _TAIL_BYTES, 0), _TAIL_BYTES)
    if stamp.size != file.size:
        raise file.location.changed_error()
    footer_bytes = int.from_bytes(tail[-TRAILER_BYTES:-4], "little") + TRAILER_BYTES
    if len(tail) < footer_bytes <= file.size and tail.endswith((b"PAR1", b"PARE")):
        tail, _ = file.location.read_range(file.size - footer_bytes, footer_bytes, stamp)
    footer = tail[-footer_bytes:]
    return ParquetFile(file.location, file.partition, stamp, len(footer), hashlib.sha256(footer).digest()), footer


def _read_footer(
    listed: File,
    int96_unit: str,
    normalize: Callable[[pa.Schema, bytes, Location], pa.Schema],
    schema_cache: dict[bytes, pa.Schema],
    first_file: File,
) -> _ParsedFooter:
    file, footer_data = _find_footer(listed)
    with translate_parquet_errors(file.location):
        parquet = parse_footer(footer_data, int96_unit)
        metadata = parquet.metadata
        stored = parquet.schema_arrow
        groups = _row_groups(metadata)
        group_rows = tuple(group.num_rows for group in groups)
        group_bytes = tuple(max(group.total_byte_size, 1) for group in groups)
        spark_schema = (metadata.metadata or {}).get(_SPARK_SCHEMA, b"")
        for name in range_indexes(stored, metadata.num_rows):
            stored = stored.append(pa.field(name, pa.int64()))
        cache_key = stored.remove_metadata().serialize().to_pybytes() + spark_schema
        is_new_schema = cache_key not in schema_cache
        if is_new_schema:  # Thousands of files usually have only a few different schemas.
            # With setdefault, threads that get here at the same time end up with the same object.
            schema_cache.setdefault(cache_key, normalize(stored, spark_schema, file.location))
        schema = schema_cache[cache_key]
        leaves = leaf_indices(parquet.schema_arrow, schema.names) if "timestamp" in str(stored.types) else []
        int96_leaves = [i for i in leaves if parquet.schema.column(i).physical_type == "INT96"]
        footer = Footer(file, group_rows, group_bytes, _byte_ranges(file, parquet, schema.names))
    all_columns = parquet.schema_arrow if listed is first_file or is_new_schema else None
    if not int96_leaves:
        return _ParsedFooter(footer, schema, all_columns, None)
    return _ParsedFooter(footer, schema, all_columns, [] if spark_schema else int96_leaves)


def _normalize_schema(
    stored: pa.Schema, spark_schema: bytes, columns: Sequence[str] | None, location: Location
) -> pa.Schema:
    """Returns the normalized schema of a file's top-level columns that `columns` may refer to."""
    try:
        schema = schemas.normalize(schemas.top_level(stored, columns))
        has_vectors = b"VectorUDT" in spark_schema
        return vectors.as_lists(schema, spark_schema, columns) if has_vectors else schema
    except Error as error:
        raise Error(f"{location}: {error}") from None


def range_indexes(stored: pa.Schema, rows: int) -> dict[str, range]:
    """Returns the values of each named pandas RangeIndex, which pandas stores only in the footer.

    Like pandas, it ignores an index whose length is not `rows`.
    """
    text = (stored.metadata or {}).get(b"pandas", b"")
    with suppress(ValueError, TypeError, KeyError):
        indexes = json.loads(text)["index_columns"] if b'"range"' in text else ()
        named = [index for index in indexes if isinstance(index, dict) and index["name"] is not None]
        ranges = {str(index["name"]): range(index["start"], index["stop"], index["step"]) for index in named}
        return {name: values for name, values in ranges.items() if len(values) == rows and name not in stored.names}
    return {}


def leaf_names(field: pa.Field, name: str) -> list[str]:
    """Returns the dotted names of the field's leaves, in the order of its Parquet columns."""
    return [leaf_name for leaf_name, _ in leaf_types.leaves(field, name)]


def leaf_positions(stored: pa.Schema) -> dict[str, int]:
    """Returns the index of each Parquet column, by the dotted name of its leaf."""
    names = (name for column in stored for name in leaf_names(column, column.name))
    return {name: index for index, name in enumerate(names)}


def leaf_indices(stored: pa.Schema, columns: Sequence[str]) -> list[int]:
    """Returns the indices of the Parquet columns that belong to the top-level `columns`.

    Selecting columns by name does not work, because pyarrow reads a dot in a name as nesting.
    """
    selected = set(columns)
    top_level_names = [field.name for field in stored for _ in leaf_names(field, field.name)]
    return [index for index, name in enumerate(top_level_names) if name in selected]


def dictionary_leaves(stored: pa.Schema) -> list[int]:
    """Returns the indices of the Parquet columns that pyarrow reads as dictionaries."""

    def flags(type_: pa.DataType) -> list[bool]:
        nested = [flag for child in children(type_) for flag in flags(child.type)]
        return nested or [has_dictionary(type_)]

    if "dictionary" not in str(stored.types):
        return []
    return [index for index, flag in enumerate(chain.from_iterable(map(flags, stored.types))) if flag]


def _choose_int96_unit(files: list[tuple[ParquetFile, list[int]]]) -> str:
    """Returns the time unit in which the INT96 columns of all files can be read without loss.

    INT96 has nanosecond precision over any range of years. An Arrow timestamp has either the precision or the range,
    and pyarrow would silently lose the other.
    """
    all_needs = parallel_map(lambda file_and_leaves: _probe_int96(*file_and_leaves), files)
    probed = [(file, needs) for (file, _), needs in zip(files, all_needs, strict=True)]
    wide_range_file = next((file for file, needs in probed if needs.wide_range), None)
    nanosecond_file = next((file for file, needs in probed if needs.nanoseconds), None)
    if wide_range_file and nanosecond_file:
        raise Error(
            f"{nanosecond_file.location} has INT96 timestamps with nanoseconds, and {wide_range_file.location} has some"
            " that need the range of microseconds; no one type holds both, so leave a column out"
        )
    return "us" if wide_range_file else "ns"


def _probe_int96(file: ParquetFile, leaves: list[int]) -> _Int96Needs:
    """Reads the INT96 columns `leaves` both as microseconds and as nanoseconds, and compares the values."""
    wide_range = not leaves  # A file written by Spark has no leaves to probe, and may use the whole range.
    has_nanoseconds = False
    with translate_parquet_errors(file.location), open_file(file.location, file.stamp) as handle:
        metadata = parse_for_reading(_fetch_footer(file))[0] if leaves else None
        for leaf in leaves:
            readers = [
                pq.ParquetFile(handle, metadata=metadata, coerce_int96_timestamp_unit=unit, pre_buffer=False)
                for unit in ("us", "ns")
            ]
            groups = range(readers[0].num_row_groups)
            written_by_arrow = (readers[0].metadata.created_by or "").startswith("parquet-cpp")
            streams = (
                parquet.reader.iter_batches(_PROBE_BATCH_ROWS, groups, [leaf], use_threads=False) for parquet in readers
            )
            for batches in zip(*streams, strict=True):
                micros, nanos = (_flatten_to_leaf(batch[0]).cast(pa.int64()).drop_null() for batch in batches)
                is_whole_micros = pc.equal(pc.multiply(micros, 1000), nanos)  # Both sides overflow in the same way.
                # Arrow cannot write a time outside the years 1677 to 2262 with nanosecond digits. If its file seems to
                # have one, that is a time before 1970 as older versions of Arrow wrote it, so it is ignored here.
                trusted_micros = micros.filter(is_whole_micros) if written_by_arrow else micros
                wide_range |= bool(pc.any(pc.greater(pc.abs(trusted_micros), 2**63 // 1000)).as_py())
                has_nanoseconds |= bool(is_whole_micros.false_count)
    return _Int96Needs(wide_range, has_nanoseconds)


def _flatten_to_leaf(array: pa.Array) -> pa.Array:
    while array.type.num_fields:
        array = array.flatten()[0] if pa.types.is_struct(array.type) else array.values
    return array

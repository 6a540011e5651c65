"""What Parquet footers say: each file's row groups, and one schema for all files."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from readers.storage.listing import File
from readers.storage.locations import Location
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.arrow import vectors
from seqcodecs.schema import arrow_types, schemas

_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


@dataclass(frozen=True, slots=True)
class Footer:
    file: File
    rows: tuple[int, ...]  # Of each row group. The footer's own total may be wrong.
    bytes: tuple[int, ...]  # Of each, encoded but not compressed.


@dataclass(frozen=True)
class ParquetFiles:
    """Parquet files that are read as one."""

    footers: list[Footer]
    schema: pa.Schema
    int96_unit: str
    share: float = 1  # About how much of the files the chosen columns are.


@contextmanager
def translate_parquet_errors(location: Location) -> Iterator[None]:
    """Turns pyarrow's complaints about a file into errors that name it."""
    with location.translate_errors():
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if (
                getattr(error, "errno", None)
                or isinstance(error, MemoryError)
                or re.search("AWS|google::|Azure", str(error))
            ):
                raise
            raise Error(f"{location} is not a valid Parquet file: {' '.join(str(error).split())}") from None


def read_footers(files: Sequence[File], keys: pa.Schema, columns: Sequence[str] | None) -> ParquetFiles:
    """`keys` types the files' partitions. Only the chosen columns have to agree."""
    known: dict[bytes, pa.Schema] = {}
    read = parallel_map(partial(_read_footer, unit="ns", columns=columns, known=known), files)
    unit = _int96_unit([(footer.file, int96) for footer, _, int96 in read if int96 is not None])
    if unit != "ns":
        read = parallel_map(partial(_read_footer, unit=unit, columns=columns, known=known), files)
    firsts = {id(schema): (schema, footer.file.location) for footer, schema, _ in reversed(read)}
    distinct = [firsts[key] for key in dict.fromkeys(id(schema) for _, schema, _ in read)]
    schema = _unify(distinct)
    schema = pa.schema([*schema, *(key for key in keys if key.name not in schema.names)])
    footers = [footer for footer, _, _ in read]
    if columns is None:
        return ParquetFiles(footers, schema, unit)
    with translate_parquet_errors(files[0].location), files[0].location.open() as handle:
        others = [field for field in pq.read_schema(handle) if field.name not in schema.names]  # For errors to offer.
    chosen = schemas.select(pa.schema([*schema, *others]), columns)
    return ParquetFiles(footers, chosen, unit, len(chosen) / (len(schema) + len(others)))


def _unify(distinct: list[tuple[pa.Schema, Location]]) -> pa.Schema:
    unified = distinct[0][0]
    for at, (schema, location) in enumerate(distinct):
        try:
            unified = schemas.unify(unified, schema)
        except schemas.TypeConflictError as conflict:
            for earlier, other in distinct[:at]:
                try:
                    schemas.unify(earlier, schema)
                except schemas.TypeConflictError as first:
                    raise first.between(str(other), str(location)) from None
            raise conflict.between("the files before", str(location)) from None
    return unified


def _read_footer(
    file: File, unit: str, columns: Sequence[str] | None, known: dict[bytes, pa.Schema]
) -> tuple[Footer, pa.Schema, list[int] | None]:
    """Also the INT96 columns, if it has any: none for Spark's, which hold microseconds."""
    with translate_parquet_errors(file.location), file.location.open() as handle:
        parquet = pq.ParquetFile(handle, coerce_int96_timestamp_unit=unit)
        metadata, stored = parquet.metadata, parquet.schema_arrow
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        footer = Footer(file, tuple(g.num_rows for g in groups), tuple(max(g.total_byte_size, 1) for g in groups))
        spark = (metadata.metadata or {}).get(_SPARK_SCHEMA)
        for name in range_indexes(stored, metadata.num_rows):
            stored = stored.append(pa.field(name, pa.int64()))
        key = stored.remove_metadata().serialize().to_pybytes() + (spark or b"")
        if key not in known:  # Thousands of files mostly share a few schemas.
            known.setdefault(key, _schema_of(stored, spark, columns, file.location))
        wanted = leaf_indices(parquet.schema_arrow, known[key].names) if "timestamp" in str(stored.types) else []
        int96 = [i for i in wanted if parquet.schema.column(i).physical_type == "INT96"]
    return footer, known[key], None if not int96 else [] if spark else int96


def _schema_of(stored: pa.Schema, spark: bytes | None, columns: Sequence[str] | None, location: Location) -> pa.Schema:
    if columns is None:
        fields = list(schemas.without_index(stored))
    else:
        prefixes = {name[:at] for name in columns for at, letter in enumerate(f"{name}.") if letter == "."}
        fields = [field for field in stored if field.name in prefixes]
    try:
        schema = schemas.normalize(pa.schema(fields))
        return vectors.as_lists(schema, spark) if spark and b"VectorUDT" in spark else schema
    except Error as error:
        raise Error(f"{location}: {error}") from None


def range_indexes(stored: pa.Schema, rows: int) -> dict[str, range]:
    """pandas keeps a named index of evenly spaced integers in the footer alone. It ignores one of another length."""
    text = (stored.metadata or {}).get(b"pandas", b"")
    with suppress(ValueError, TypeError, KeyError):
        indexes = json.loads(text)["index_columns"] if b'"range"' in text else ()
        named = [index for index in indexes if isinstance(index, dict) and index["name"] is not None]
        found = {str(index["name"]): range(index["start"], index["stop"], index["step"]) for index in named}
        return {name: values for name, values in found.items() if len(values) == rows and name not in stored.names}
    return {}


def leaf_names(field: pa.Field, name: str) -> list[str]:
    """In the order of the field's Parquet columns."""
    inner = arrow_types.children(field.type)
    in_list = arrow_types.is_list(arrow_types.plain(field.type))
    return [leaf for child in inner for leaf in leaf_names(child, name if in_list else f"{name}.{child.name}")] or [
        name
    ]


def leaf_indices(stored: pa.Schema, columns: Sequence[str]) -> list[int]:
    """The Parquet columns of some top-level ones. Asking pyarrow by name would take dots for nesting."""
    wanted = set(columns)
    owners = [field.name for field in stored for _ in leaf_names(field, field.name)]
    return [index for index, owner in enumerate(owners) if owner in wanted]


def _int96_unit(files: list[tuple[File, list[int]]]) -> str:
    """INT96 has nanoseconds over any span of years. Arrow must give up one of the two, and would do so silently."""
    found = parallel_map(lambda item: _probe_int96(*item), files)
    far = next((file for (file, _), (is_far, _) in zip(files, found, strict=True) if is_far), None)
    fine = next((file for (file, _), (_, is_fine) in zip(files, found, strict=True) if is_fine), None)
    if far and fine:
        raise Error(
            f"{fine.location} has INT96 timestamps with nanoseconds, and {far.location} has some that need the range"
            " of microseconds; no one type holds both, so leave a column out"
        )
    return "us" if far else "ns"


def _probe_int96(file: File, leaves: list[int]) -> tuple[bool, bool]:
    """Whether any value may lie outside the years 1677 to 2262, and whether any has nanoseconds."""
    far, fine = not leaves, False
    with translate_parquet_errors(file.location), file.location.open() as handle:
        for leaf in leaves:
            readers = [
                pq.ParquetFile(handle, coerce_int96_timestamp_unit=unit, pre_buffer=False) for unit in ("us", "ns")
            ]
            groups = range(readers[0].num_row_groups)
            by_arrow = (readers[0].metadata.created_by or "").startswith("parquet-cpp")
            for pair in zip(*(r.reader.iter_batches(65536, groups, [leaf], False) for r in readers), strict=True):
                micro, nano = (_innermost(batch[0]).cast(pa.int64()).drop_null() for batch in pair)
                whole = pc.equal(pc.multiply(micro, 1000), nano)  # Both wrap alike.
                # Arrow cannot write nanoseconds that far out. Its older versions write times before 1970 that seem so.
                trusted = micro.filter(whole) if by_arrow else micro
                far |= bool(pc.any(pc.greater(pc.abs(trusted), 2**63 // 1000)).as_py())
                fine |= bool(whole.false_count)
    return far, fine


def _innermost(array: pa.Array) -> pa.Array:
    while array.type.num_fields:
        array = array.flatten()[0] if pa.types.is_struct(array.type) else array.values
    return array

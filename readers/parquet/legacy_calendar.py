"""Converts dates and timestamps that Spark wrote in its legacy calendar, as Spark does when it reads them.

That calendar is Julian before October 1582, and has no local mean times. Arrow's is Gregorian for all years.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from seqcodecs.columns import Array
from seqcodecs.schema.arrow_types import UNITS_PER_SECOND

_FIRST_GREGORIAN_DAY = -141_427  # 1582-10-15
_MARCH_OF_YEAR_0 = -719_468  # In the Julian calendar, that date is two days earlier.
_FIRST_COMMON_SECOND = -2_208_988_800  # From 1900 on, both calendars agree in all time zones.
_DAY_SECONDS = 86_400
_EPOCH = datetime(1970, 1, 1)
_FIRST_PYTHON_SECOND = -62_135_510_400  # 0001-01-02
_FIXED_OFFSET = re.compile(r"(?:GMT|UTC|UT)?([+-])(\d\d?)(?::?(\d\d))?(?::?(\d\d))?")


@dataclass(frozen=True)
class LegacyCalendar:
    """The columns of a file that are in the legacy calendar."""

    is_legacy: tuple[bool, ...]  # For each leaf that is read.
    zone: str

    def convert(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Returns a batch from pyarrow's reader with the same dates and local times in the Gregorian calendar."""
        is_legacy = iter(self.is_legacy)
        arrays = [self._convert(array, is_legacy) for array in batch.columns]
        return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)

    def _convert(self, array: pa.Array, is_legacy: Iterator[bool]) -> pa.Array:
        type_ = array.type
        if type_.num_fields:
            children = map(array.field, range(type_.num_fields)) if pa.types.is_struct(type_) else [array.values]
            converted = [self._convert(child, is_legacy) for child in children]
            return pa.Array.from_buffers(type_, len(array), array.buffers()[: type_.num_buffers], children=converted)
        if not next(is_legacy) or not (pa.types.is_date32(type_) or pa.types.is_timestamp(type_)):
            return array
        is_date = pa.types.is_date32(type_)
        values = array.view(pa.int32() if is_date else pa.int64()).fill_null(0).to_numpy()
        units = 1 if is_date else UNITS_PER_SECOND[type_.unit]
        is_old = values < (_FIRST_GREGORIAN_DAY if is_date else _FIRST_COMMON_SECOND * units)
        if not is_old.any():
            return array
        old, values = values[is_old].astype(np.int64), values.copy()
        values[is_old] = old + (_day_shifts(old) if is_date else _second_shifts(old // units, self.zone) * units)
        return pa.Array.from_buffers(type_, len(array), [array.buffers()[0], pa.py_buffer(values)])


def find_legacy_calendar(metadata: pq.FileMetaData, leaves: Sequence[int]) -> LegacyCalendar | None:
    """Returns None if the footer says of none of these columns that it is in the legacy calendar."""
    keys = metadata.metadata or {}
    version = keys.get(b"org.apache.spark.version")
    if version is None:
        return None
    in_int96 = version < b"3.1.0" or b"org.apache.spark.legacyINT96" in keys
    in_others = version < b"3.0.0" or b"org.apache.spark.legacyDateTime" in keys

    def is_legacy(column: pq.ColumnSchema) -> bool:
        if column.physical_type == "INT96":
            return in_int96
        # A timestamp without a time zone has no converted type, and is never in the legacy calendar.
        return in_others and column.converted_type in ("DATE", "TIMESTAMP_MILLIS", "TIMESTAMP_MICROS")

    flags = tuple(is_legacy(metadata.schema.column(leaf)) for leaf in leaves) if in_int96 or in_others else ()
    zone = keys.get(b"org.apache.spark.timeZone", b"UTC").decode(errors="replace")
    return LegacyCalendar(flags, zone) if any(flags) else None


def _day_shifts(days: Array) -> Array:
    """Returns what to add to each day so that it keeps its year, month and day. A lost February 29 becomes March 1."""
    years = (4 * (days - _MARCH_OF_YEAR_0 + 2) + 3) // 1461  # These Julian years start in March.
    return np.where(days < _FIRST_GREGORIAN_DAY, 2 - years // 100 + years // 400, 0)


def _second_shifts(seconds: Array, zone_name: str) -> Array:
    """Returns what to add to each instant before 1900 so that it keeps its local date and time."""
    zone = _parse_zone(zone_name)
    # For these years, Java's old time zones have the standard offset of today.
    local = seconds + min(_offset_at(zone, datetime(2025, month, 1)) for month in (1, 7))
    local += _day_shifts(local // _DAY_SECONDS) * _DAY_SECONDS
    distinct, positions = np.unique(np.maximum(local, _FIRST_PYTHON_SECOND), return_inverse=True)
    offsets = np.array([_offset_at(zone, _EPOCH + timedelta(seconds=second)) for second in distinct.tolist()])
    return local - offsets[positions] - seconds


def _offset_at(zone: tzinfo, local: datetime) -> int:
    """Returns the offset in seconds. Where the clocks were changed, Spark takes the smaller one."""
    return min(int((zone.utcoffset(local.replace(fold=fold)) or timedelta()).total_seconds()) for fold in (0, 1))


def _parse_zone(name: str) -> tzinfo:
    if name in ("UTC", "Z", "UT"):
        return UTC
    try:
        if match := _FIXED_OFFSET.fullmatch(name):
            hours, minutes, seconds = (int(match[1] + (part or "0")) for part in match.groups()[1:])
            return timezone(timedelta(hours=hours, minutes=minutes, seconds=seconds))
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        cause = f"timestamps before 1900 in Spark's legacy calendar, for the unknown time zone {name!r}"
        raise pa.ArrowNotImplementedError(f"{cause}; write them again with Spark's rebase mode CORRECTED") from None

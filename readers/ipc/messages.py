"""Finds the messages of an Arrow IPC file, and reads only their headers.

pyarrow cannot say where a record batch is, or how many rows it has, without reading its data. The field numbers below
are from Message.fbs and File.fbs in Arrow's specification.
"""

import copy
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from readers.storage.locations import Location
from readers.threads import parallel_map
from seqcodecs.columns import Array

FILE_MAGIC = b"ARROW1"
MESSAGE_MAGIC = b"\xff\xff\xff\xff"
SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3

_PREFIX_BYTES = 8  # The magic bytes of a message, and the size of its header.
_TRAILER_BYTES = 10  # The size of the footer, and the magic bytes of the file.
_HEADER_READ_BYTES = 16 << 10
# After a small message, one request to a remote store fetches the headers of many messages.
_SMALL_MESSAGE_BYTES = 256 << 10
_REMOTE_READ_BYTES = 4 << 20
_FOOTER_ENTRY = np.dtype([("start", "<i8"), ("header_bytes", "<i4"), ("padding", "<i4"), ("body_bytes", "<i8")])
_NODE = np.dtype([("length", "<i8"), ("nulls", "<i8")])
_ENTRIES_PER_THREAD = 16


class _Table(NamedTuple):
    """A table of a FlatBuffer. Its methods take the number of a field."""

    data: bytes
    position: int

    @classmethod
    def root(cls, data: bytes) -> "_Table":
        return cls(data, 0)._follow(0)

    def _unpack(self, code: str, position: int) -> int:
        if not 0 <= position <= len(self.data) - struct.calcsize(code):
            raise ValueError("a header is damaged")
        return struct.unpack_from(code, self.data, position)[0]

    def _follow(self, position: int) -> "_Table":
        return _Table(self.data, position + self._unpack("<I", position))

    def _offset(self, field: int) -> int:
        """Returns where a field is in the table, or 0 if it is absent."""
        vtable = self.position - self._unpack("<i", self.position)
        entry = 4 + 2 * field
        return self._unpack("<H", vtable + entry) if entry < self._unpack("<H", vtable) else 0

    def number(self, field: int, code: str) -> int:
        offset = self._offset(field)
        return self._unpack(code, self.position + offset) if offset else 0

    def table(self, field: int) -> "_Table":
        if not (offset := self._offset(field)):
            raise ValueError("a header is damaged")
        return self._follow(self.position + offset)

    def structs(self, field: int, dtype: np.dtype) -> Array:
        if not self._offset(field):
            return np.zeros(0, dtype)
        start = self.table(field).position
        return np.frombuffer(self.data, dtype, self._unpack("<I", start), start + 4)


class Message(NamedTuple):
    start: int
    stop: int
    kind: int
    header: bytes
    content: _Table  # The table of the schema, the dictionary or the record batch.

    @property
    def rows(self) -> int:
        """The number of rows of a record batch."""
        if (rows := self.content.number(0, "<q")) < 0:
            raise ValueError(f"the batch at byte {self.start} has {rows} rows")
        return rows

    @property
    def nodes(self) -> Array:
        """The `length` and the number of `nulls` of each array in a record batch, at any depth."""
        return self.content.structs(1, _NODE)

    @property
    def dictionary_id(self) -> int:
        return self.content.number(0, "<q")

    @property
    def is_delta(self) -> bool:
        """Whether a dictionary message adds to the dictionary, instead of replacing it."""
        return bool(self.content.number(2, "<B"))


class HeaderReader:
    """Reads the headers of messages, and keeps the last bytes that it fetched."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._start = 0
        self._read_bytes = _HEADER_READ_BYTES
        self._data, self.stamp = location.read_range(0, _HEADER_READ_BYTES)

    def read(self, start: int, length: int) -> bytes:
        if not 0 <= start <= start + length <= self.stamp.size:
            raise ValueError(f"it is cut short or damaged at byte {start}")
        if not self._start <= start <= self._start + len(self._data) - length:
            self._start = start
            self._data, _ = self.location.read_range(start, max(length, self._read_bytes), self.stamp)
        return self._data[start - self._start : start - self._start + length]

    def message_at(self, start: int) -> Message | None:
        """Returns None at the marker that ends a stream."""
        magic, header_bytes = struct.unpack("<4si", self.read(start, _PREFIX_BYTES))
        if magic != MESSAGE_MAGIC:
            raise ValueError(f"no message starts at byte {start}; it is damaged, or from before Arrow 0.15")
        if not header_bytes:
            return None
        header = self.read(start + _PREFIX_BYTES, header_bytes)
        root = _Table.root(header)
        body_bytes = root.number(3, "<q")
        stop = start + _PREFIX_BYTES + header_bytes + body_bytes
        if body_bytes < 0 or stop > self.stamp.size:
            raise ValueError(f"it is cut short or damaged at byte {start}")
        kind = root.number(1, "<B")
        reads_many = kind == RECORD_BATCH and body_bytes < _SMALL_MESSAGE_BYTES and not self.location.is_local
        self._read_bytes = _REMOTE_READ_BYTES if reads_many else _HEADER_READ_BYTES
        return Message(start, stop, kind, header, root.table(2))


def read_messages(reader: HeaderReader) -> tuple[bytes, Iterator[Message]]:
    """Returns the schema as a serialized message, and the other messages in the order of a stream.

    It raises ValueError if the file is not valid.
    """
    head = reader.read(0, len(FILE_MAGIC))
    if head == FILE_MAGIC:
        return _read_file_format(reader)
    first = reader.message_at(0) if head.startswith(MESSAGE_MAGIC) else None
    if first is None or first.kind != SCHEMA:
        raise ValueError("it does not start with a schema")
    return reader.read(0, first.stop), _walk_stream(reader, first.stop)


def _walk_stream(reader: HeaderReader, position: int) -> Iterator[Message]:
    size = reader.stamp.size
    while position < size:  # The marker at the end is optional.
        message = reader.message_at(position)
        if message is None:
            if position + _PREFIX_BYTES < size:
                raise ValueError(f"its stream ends at byte {position}, and more bytes follow")
            return
        yield message
        position = message.stop


def _read_file_format(reader: HeaderReader) -> tuple[bytes, Iterator[Message]]:
    footer_stop = reader.stamp.size - _TRAILER_BYTES
    footer_bytes, magic = struct.unpack("<i6s", reader.read(footer_stop, _TRAILER_BYTES))
    if magic != FILE_MAGIC:
        raise ValueError("it has no footer, so it is cut short or still being written")
    footer = _Table.root(reader.read(footer_stop - footer_bytes, footer_bytes))
    entries = np.concatenate([footer.structs(2, _FOOTER_ENTRY), footer.structs(3, _FOOTER_ENTRY)])
    starts = entries["start"].tolist()  # The dictionaries come first.

    def read_at(positions: list[int]) -> list[Message]:
        own_reader = copy.copy(reader)  # Each thread needs its own.
        messages = [message for start in positions if (message := own_reader.message_at(start))]
        if len(messages) < len(positions):
            raise ValueError("its footer lists a batch that is not there")
        return messages

    def messages() -> Iterator[Message]:
        threads = 1 if reader.location.is_local else reader.location.max_requests
        groups = [starts[i : i + _ENTRIES_PER_THREAD] for i in range(0, len(starts), _ENTRIES_PER_THREAD)]
        for first in range(0, len(groups), threads):
            for group in parallel_map(read_at, groups[first : first + threads], threads):
                yield from group

    return _schema_message(footer), messages()


def _schema_message(footer: _Table) -> bytes:
    """Returns a message that has the footer's schema. Not every writer puts a valid one at the start of the file.

    Serializing a pyarrow Schema would number its dictionaries anew. So this puts a Message table in front of the
    footer's bytes, and lets it point to the schema among them.
    """
    vtable = struct.pack("<5H2x", 10, 12, 8, 10, 4)  # Its size, the table's size, and where the three fields are.
    # The root offset and the vtable take 16 bytes, and the table 16 more. Its offset to the schema is at byte 20.
    table = struct.pack("<iIhB5x", len(vtable), 12 + footer.table(1).position, footer.number(0, "<h"), SCHEMA)
    header = struct.pack("<I", 16) + vtable + table + footer.data + bytes(-len(footer.data) % 8)
    return MESSAGE_MAGIC + struct.pack("<i", len(header)) + header

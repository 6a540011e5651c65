"""Rewrites a Parquet file's footer, to imitate writers that are not installed.

A Thrift struct is a dict from field numbers to [type, value], and a list is [element type, items].
"""

import io
from contextlib import contextmanager

SCHEMA, ROWS, GROUPS = 2, 3, 4  # Field numbers in FileMetaData.
REPETITION, NAME = 3, 4  # Field numbers in SchemaElement.
REPEATED = 2
_BYTE, _BINARY, _LIST, _STRUCT = 3, 8, 9, 12


@contextmanager
def edited_footer(path):
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = _read(io.BytesIO(data[start:]), _STRUCT)
    yield footer
    written = _write(footer, _STRUCT)
    path.write_bytes(data[:start] + written + len(written).to_bytes(4, "little") + b"PAR1")


def items(struct, field):
    return struct[field][1][1]


def _read_varint(stream):
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte - 128 + (_read_varint(stream) << 7)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _read(stream, type_):
    if type_ == _STRUCT:
        fields, number = {}, 0
        while head := stream.read(1)[0]:
            number = number + (head >> 4) if head >> 4 else _read_varint(stream) >> 1
            fields[number] = [head & 15, _read(stream, head & 15)]
        return fields
    if type_ == _LIST:
        count, element = divmod(stream.read(1)[0], 16)
        return [element, [_read(stream, element) for _ in range(_read_varint(stream) if count == 15 else count)]]
    if type_ in (_BYTE, _BINARY):
        return stream.read(1 if type_ == _BYTE else _read_varint(stream))
    if type_ < _BYTE:  # A boolean has no bytes: its type code is its value.
        return None
    zigzag = _read_varint(stream)
    return zigzag >> 1 ^ -(zigzag & 1)


def _write(value, type_):
    if type_ == _STRUCT:
        fields = sorted(value.items())
        return b"".join(bytes([t]) + _varint(2 * number) + _write(held, t) for number, (t, held) in fields) + b"\0"
    if type_ == _LIST:
        element, held = value
        return bytes([0xF0 | element]) + _varint(len(held)) + b"".join(_write(item, element) for item in held)
    if type_ in (_BYTE, _BINARY):
        return value if type_ == _BYTE else _varint(len(value)) + value
    return b"" if type_ < _BYTE else _varint(value << 1 ^ value >> 63)

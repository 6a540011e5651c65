"""The C++ codec.

All arrays must be contiguous. A column is a tuple (values, offsets, text, nulls), with None for each unused array.
"""

from typing import Any

class Fault(Exception):
    """Input that cannot be encoded or decoded.

    The arguments are (cause, key as bytes, row or -1, mismatch). `mismatch` is true if the record is valid protobuf but
    does not match the plan.
    """

def compile(nodes: list[tuple[int, int]], keys: list[Any], example: bool, strict: bool, /) -> object:
    """Returns the native form of a plan.

    A node is (type, index of the nearest list above it or -1). A key is (name, in_feature_lists, kind, role, node,
    level), which the fields of IntType in plan.h may follow.
    """

def encode(plan: object, columns: list[Any], rows: int, /) -> tuple[Any, Any, Any, int, bool]:
    """Returns (buffer, frame offsets, record checksums, bytes used by #exact keys, whether a double overflowed)."""

def decode(
    plan: object, addresses: Any, lengths: Any, borrow_strings: bool = False, /
) -> list[tuple[Any, Any, Any, Any]]:
    """Returns one column for each node. The records must be in memory that came from `allocate`."""

def survey(
    addresses: Any, lengths: Any, /
) -> list[tuple[bytes, bool, int, int, int, tuple[int, int], tuple[int, int]]]:
    """Returns statistics for each key of the records.

    Each item is (name, in_feature_lists, bit mask of the kinds, rows, bytes, (min, max) time steps in a FeatureList,
    (min, max) values in a Feature).
    """

def split(data: Any, last: bool, check_records: bool = True, /) -> tuple[Any, Any, int, int]:
    """Finds the TFRecord frames in `data`. `last` means that no more data follows.

    Returns (frame offsets, record lengths, bytes consumed, size of the next frame or 0 if unknown). The length of a
    damaged frame is negative.
    """

def read_ranges(descriptor: int, memory: Any, starts: list[int], sizes: list[int], /) -> int:
    """Reads ranges of a file into `memory`, one after the other. Returns how many bytes the file had for them."""

def widen_offsets(offsets: Any, nulls: Any, /) -> Any:
    """Returns the offsets as int64, shifted to start at 0. Returns None if a null entry has elements."""

def cut_offsets(offsets: Any, edges: list[int], /) -> tuple[Any, list[int]]:
    """Cuts `offsets` at the indexes in `edges`, and shifts each piece to start at 0. The first edge must be 0.

    Returns the concatenated pieces, and the original offset at each edge.
    """

def copy_records(addresses: Any, lengths: Any, /) -> Any:
    """Returns the bytes of the records, one after the other, in memory like that of `allocate`."""

def take_turns(weights: Any, credits: Any, count: int, /) -> Any:
    """Returns the sources of the next `count` rows of a mix as uint16, and updates `credits`. See kernels.h."""

def pad(
    groups: list[Any], edges: Any, rows: int, truncate: int, draws: Any, in_front: bool, max_bytes: int, /
) -> list[tuple[Any, list[Any]]]:
    """Pads the first batches that fit in `max_bytes`, as padding.h describes. Returns (shapes, arrays) for each group.

    A group is (dimensions, arrays). A dimension is (offsets, size or 0, multiple). An array is (values or None for a
    mask, bytes of an item, 8 bytes of fill).
    """

def make_table(numbers: Any, offsets: Any, text: Any, /) -> object:
    """Returns the lookup table of a vocabulary, which is either 64-bit `numbers`, or strings."""

def look_up(table: object, numbers: Any, offsets: Any, text: Any, nulls: Any, out: Any, /) -> None:
    """Writes the id of each value, as int64."""

def standardize(values: Any, nulls: Any, means: Any, deviations: Any, out: Any, /) -> None:
    """Writes the standardized values as float32. See standardize.h."""

def longest_string(strings: Any, /) -> int: ...
def make_strings(offsets: Any, text: Any, addresses: Any, positions: Any, fill: bytes, /) -> Any:
    """Returns a buffer that owns a reference to a bytes object in each of its cells. See strings/cells.h."""

def spell_decimals(unscaled: Any, width: int, scale: int, nulls: Any, /) -> tuple[Any, Any, Any, Any]: ...
def parse_decimals(values: Any, offsets: Any, text: Any, width: int, precision: int, scale: int, /) -> Any: ...
def group_rows(lengths: Any, capacity: int, max_rows: int, labels: Any, /) -> tuple[int, int]:
    """Divides the first run of rows into batches of up to `max_rows` rows or, if that is 0, into packs.

    `lengths` is int32, and none is above `capacity`. `labels` is uint16, and gets the group of each row of the run, or
    0xFFFF if the row is left out. Returns the rows and the groups of the run.
    """

def number_segments(segment_offsets: Any, pack_offsets: Any, /) -> tuple[Any, Any]:
    """Returns the segment id and the position of each element of some packs, both as int32."""

def zero_nulls(values: Any, nulls: Any, /) -> Any: ...
def masked_crc(data: Any, /) -> int: ...
def allocate(size: int, /) -> Any:
    """Returns writable, uninitialized memory. It is followed by padding, because the decoder reads past the end."""

def use_portable(only: bool, /) -> None: ...
def classes_of(values: Any, /) -> set[type]:
    """Returns `set(map(type, values))`, several times faster."""

"""The rows that are packed, and the check that packs have exactly those rows."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow.parquet as pq

LENGTH = 4096
PACKS_IN_A_BATCH = 32  # Such a batch has about as many tokens as a plain one of 256 rows.


def read(source: str) -> list[np.ndarray]:
    tokens = pq.read_table(source)["tokens"].combine_chunks()
    return np.split(tokens.values.to_numpy(), tokens.offsets.to_numpy()[1:-1])


def check(rows: Iterable[np.ndarray], source: str, length: int = LENGTH) -> None:
    """Raise unless `rows` are those of the source in any order, with each cut into pieces of `length`."""
    pieces = (row[start : start + length] for row in read(source) for start in range(0, len(row), length))
    if Counter(row.tobytes() for row in rows) != Counter(piece.tobytes() for piece in pieces):
        raise AssertionError("the rows differ from those of the source")


def unpack(tokens: np.ndarray, segment_ids: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
    """Return the rows of one pack, which may be padded."""
    is_real = segment_ids > 0
    return np.split(tokens[is_real], np.flatnonzero(positions[is_real] == 0)[1:])

"""Defines `Pad`, the options for making ragged values dense."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import numpy as np

from seqcodecs.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Pad:
    """Options for padding lists, to pass as `pad` to `Dataset.batches`.

    The keys of `sizes`, `fill` and `multiple_of` are names of columns or struct fields. An entry applies to everything
    inside that column or field.

    Attributes:
        sizes: The padded size of each list dimension, outermost first. A dimension whose size is None or omitted is
            padded to the longest list in the batch. In a list of structs, all fields get the same size.
        fill: The value to pad with. The default is 0, or empty bytes for strings. It does not replace nulls.
        truncate: What to keep of a list that is longer than its size: "keep_first", "keep_last", or "random" for a
            crop at a random place. With None, such a list causes an error.
        seed: The seed of random crops. A crop also depends on the epoch and on the row's position.
        side: "right" pads after the elements of a list, and "left" pads in front of them.
        multiple_of: Every size that is not fixed is rounded up to a multiple of this number, so that a compiler such
            as XLA sees few shapes. It is one number for all columns, or a number for each.

    Example:
        Pad(sizes={"frames": (64, 32)}, fill={"frames": -1}, truncate="keep_last")
    """

    sizes: Mapping[str, Sequence[int | None] | int] = field(default_factory=dict)
    fill: Mapping[str, Any] = field(default_factory=dict)
    truncate: Literal["keep_first", "keep_last", "random"] | None = None
    seed: int = 0
    side: Literal["right", "left"] = "right"
    multiple_of: Mapping[str, int] | int | None = None

    def __post_init__(self) -> None:
        _check_column_mapping("sizes", self.sizes, example='{"frames": (64, 32)}')
        _check_column_mapping("fill", self.fill, example='{"ids": -1}')
        if self.truncate not in (None, "keep_first", "keep_last", "random"):
            raise UsageError(f'truncate is "keep_first", "keep_last", "random" or None, not {self.truncate!r}')
        if not isinstance(self.seed, Integral) or isinstance(self.seed, bool):
            raise UsageError(f"seed is a whole number, not {self.seed!r}")
        if self.side not in ("right", "left"):
            raise UsageError(f'side is "right" or "left", not {self.side!r}')
        if isinstance(self.multiple_of, Mapping):
            _check_column_mapping("multiple_of", self.multiple_of, example='{"frames": 16}')
            for multiple in self.multiple_of.values():
                _check_multiple(multiple)
        elif self.multiple_of is not None:
            _check_multiple(self.multiple_of)


def _check_multiple(value: Any) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or not 1 <= value < 2**31:
        raise UsageError(f"multiple_of is a whole number from 1 to 2**31 - 1, or one for each column, not {value!r}")


def _check_column_mapping(option: str, value: Any, example: str) -> None:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise UsageError(f"{option} goes by column, as in {example}, and is not {value!r}")

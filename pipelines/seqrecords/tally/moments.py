"""Computes means and standard deviations that are stable, and have the same bits however the work is divided.

Floating-point sums depend on their order. So values are summed in runs of a fixed length, and the results of parts are
merged along a fixed tree. Nothing here uses BLAS or libm, whose rounding depends on the processor.
"""

from dataclasses import dataclass, field

import numpy as np

from seqcodecs.columns import Array

_RUN_VALUES = 1 << 16  # A run of this size stays in the processor's cache.
_MIN_RUN_LENGTH = 32
_MIN_SAFE_VARIANCE = 1e-200  # Below this, squares may have underflowed.


@dataclass(frozen=True)
class Moments:
    """The figures of some finite numbers. Each array has one element for each position of the width."""

    count: Array
    # The mean is `origin + offset`. The origin is one of the numbers, so the offset keeps the digits in which they
    # differ, and equal numbers have a deviation of exactly 0.
    origin: Array
    offset: Array
    deviation: Array

    @classmethod
    def empty(cls, width: int) -> "Moments":
        return cls(np.zeros(width, np.int64), np.zeros(width), np.zeros(width), np.zeros(width))

    @np.errstate(all="ignore")
    def merge(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        divisor = np.maximum(count, 1)
        share, other_share = self.count / divisor, other.count / divisor
        origin = np.where(self.count, self.origin, other.origin)
        distance = np.where(other.count, other.origin - origin + other.offset - self.offset, 0)
        between = np.abs(distance) * np.sqrt(share * other_share)
        # Dividing by the largest term keeps the squares from overflowing and underflowing.
        scale = np.maximum(np.maximum(self.deviation, other.deviation), between)
        first, second, third = np.square(
            np.array([self.deviation, other.deviation, between]) / np.where(scale, scale, 1)
        )
        deviation = scale * np.sqrt(share * first + other_share * second + third)
        return Moments(count, origin, self.offset + distance * other_share, deviation)


@np.errstate(all="ignore")
def _measure(run: Array) -> Moments:
    """Returns the moments of each column of a matrix."""
    origin = run[0].astype(np.float64)
    values = np.subtract(run.T, origin[:, None], dtype=np.float64, order="C")
    offset = values.sum(axis=1) / len(run)
    values -= offset[:, None]
    variance = np.square(values, out=values).sum(axis=1) / len(run)
    moments = Moments(np.full(len(origin), len(run)), origin, offset, np.sqrt(variance))
    unsafe = ~(np.isfinite(variance) & (variance > _MIN_SAFE_VARIANCE))
    if unsafe.any():
        for name, figures in vars(_measure_extremes(run.T[unsafe].astype(np.float64, order="C"))).items():
            getattr(moments, name)[unsafe] = figures
    return moments


def _measure_extremes(values: Array) -> Moments:
    """Returns the moments of each row. It is slower, but leaves out NaNs and infinities, and takes any magnitude."""
    is_finite = np.isfinite(values)
    count = np.count_nonzero(is_finite, axis=1)
    origin = np.where(count, values[np.arange(len(values)), is_finite.argmax(axis=1)], 0)
    values = np.where(is_finite, values - origin[:, None], 0)
    _, exponent = np.frexp(np.abs(values).max(axis=1))
    scale = np.ldexp(1.0, exponent - 1)  # Dividing by a power of two is exact.
    values /= scale[:, None]
    offset = values.sum(axis=1) / np.maximum(count, 1)
    values -= offset[:, None]
    values *= is_finite
    variance = np.square(values, out=values).sum(axis=1) / np.maximum(count, 1)
    return Moments(count, origin, offset * scale, np.sqrt(variance) * scale)


class MomentsBuilder:
    """Measures a stream of numbers. The result does not depend on the sizes of the chunks in which they arrive."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._run_values = width * max(_RUN_VALUES // width, _MIN_RUN_LENGTH)
        self._moments = Moments.empty(width)
        self._pending: list[Array] = []
        self._pending_values = 0

    def add(self, values: Array) -> None:
        """Takes a multiple of `width` numbers."""
        while len(values):
            room = self._run_values - self._pending_values
            self._pending.append(values[:room])
            self._pending_values += len(self._pending[-1])
            values = values[room:]
            if self._pending_values == self._run_values:
                self._end_run()

    def _end_run(self) -> None:
        run = np.concatenate(self._pending) if len(self._pending) > 1 else self._pending[0]
        self._moments = self._moments.merge(_measure(run.reshape(-1, self._width)))
        self._pending, self._pending_values = [], 0

    def finish(self) -> Moments:
        if self._pending:
            self._end_run()
        return self._moments


@dataclass
class MomentsTree:
    """Merges the moments of numbered parts, which may arrive in any order, along a fixed binary tree."""

    # The key is a height and an index. That node covers the 2**height parts from `index << height` on.
    nodes: dict[tuple[int, int], Moments] = field(default_factory=dict)

    def add(self, index: int, moments: Moments, height: int = 0) -> None:
        while (sibling := self.nodes.pop((height, index ^ 1), None)) is not None:
            moments = sibling.merge(moments) if index % 2 else moments.merge(sibling)
            height, index = height + 1, index // 2
        self.nodes[height, index] = moments

    def update(self, other: "MomentsTree") -> None:
        for (height, index), moments in other.nodes.items():
            self.add(index, moments, height)

    def total(self, width: int) -> Moments:
        total = Moments.empty(width)
        for key in sorted(self.nodes):
            total = self.nodes[key].merge(total)
        return total

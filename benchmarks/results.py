"""What a run found: each contender's samples, and the figures that are derived from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Outcome:
    samples: list[dict[str, float]]  # One per repeat, with the keys "cpu", "wall", "peak_mb", and the trial's counts.
    note: str = ""
    cannot: str = ""
    error: str = ""

    def values(self, key: str) -> list[float]:
        return [sample[key] for sample in self.samples]


@dataclass(frozen=True)
class Figure:
    label: str
    values: list[float]  # One per repeat. Empty if a contender that it needs has no samples.
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        """Whether the median meets the goal, or None if there is no goal."""
        if self.at_least is not None:
            return median(self.values) >= self.at_least
        return None if self.at_most is None else median(self.values) <= self.at_most


@dataclass(frozen=True)
class Section:
    suite: str
    workload: str
    method: str
    outcomes: Mapping[str, Outcome]
    figures: list[Figure]
    columns: tuple[str, ...] = ("cpu", "wall")  # The keys of the samples that the report shows.


def ratios(outcomes: Mapping[str, Outcome], above: str, below: str, key: str = "cpu") -> list[float]:
    """Divide one contender's samples by another's, repeat by repeat."""
    if above not in outcomes or below not in outcomes:
        return []
    return [a / b for a, b in zip(outcomes[above].values(key), outcomes[below].values(key), strict=False)]

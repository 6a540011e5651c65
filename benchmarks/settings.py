"""The options of one benchmark run."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks import workloads

CHECKOUT = Path(__file__).resolve().parent.parent
STORES = ("s3", "gcs", "azure")
STORE_CASES = ("shards", "parquet", "row", "row-10000", "large", "append", "commits", "writers", "lock", "cache")


@dataclass(frozen=True)
class Settings:
    cache: Path  # Tables, the peers' environments and logs, kept between runs.
    scratch: Path  # Whatever contenders write, removed after the run.
    workloads: tuple[str, ...]
    scale: float
    repeats: int
    peers: bool
    jar: Path | None
    stores: tuple[str, ...]
    cases: tuple[str, ...]  # Of the suite `stores`.

    def table(self, workload: str, *, times: float = 1, one_row_group: bool = False) -> Path:
        """Return the Parquet folder of a workload, with `times` as many rows as this run's scale has."""
        return workloads.table(self.cache, workload, self.scale * times, one_row_group=one_row_group)

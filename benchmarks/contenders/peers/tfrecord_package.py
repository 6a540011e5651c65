"""The `tfrecord` package, which reads records with protobuf, one row at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from tfrecord.reader import sequence_loader

from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.peers import record_keys
from benchmarks.contenders.tuning import drain


def read(source: str, files: list[str]) -> Trial:
    def rows() -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        # Pass no description of the keys: with one, the loader refuses any record in which a key is missing.
        for path in files:
            yield from sequence_loader(path, None)

    def check() -> None:
        context, sequences = record_keys.of(source)
        columns: dict[str, list[object]] = {key: [] for key in context | sequences}
        for scalars, lists in rows():
            for key in context:
                columns[key].append(_as_list(scalars.get(key, [])))
            for key in sequences:
                columns[key].append([_as_list(step) for step in lists.get(key, [])])
        wanted = values.expected(source, float32=True)
        values.compare(values.from_keys(pa.table(columns), wanted), wanted)

    return Trial(lambda: drain(rows()), check)


def _as_list(feature: Any) -> list[object]:
    """Return a feature's values as a list. The package gives a single string without a list around it."""
    return [feature] if isinstance(feature, bytes) else np.asarray(feature).tolist()

"""Has Spark send rows with nested lists in small Arrow batches, and joins those that turn out too small."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pyarrow as pa
from pyspark.errors import PySparkException

from seqcodecs.plan import Plan
from seqcodecs.wire.encoder import BATCH_BYTES

_SETTING = "spark.sql.execution.arrow.maxRecordsPerBatch"
_ROWS = 256


@contextmanager
def small_arrow_batches(session: Any, plan: Plan | None = None) -> Iterator[None]:
    """Lowers the session's batch size inside the `with` block, unless the user has chosen one.

    With a plan, it does so only for nested lists. Spark's default of 10,000 such rows can be 100 MB, and the JVM then
    spends a third of its time growing buffers.
    """
    with ExitStack() as stack:
        if plan is None or any(leaf.depth > 1 for leaf in plan.leaves):
            with suppress(PySparkException):  # A managed service may not allow this setting.
                if session.conf.get(_SETTING, None) is None:
                    session.conf.set(_SETTING, _ROWS)
                    stack.callback(session.conf.unset, _SETTING)
        yield


def join_small_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joins consecutive small batches, because each batch costs some time for each column."""
    small: list[pa.RecordBatch] = []
    total_bytes = 0
    for batch in batches:
        size = batch.get_total_buffer_size()
        is_large = size > BATCH_BYTES // 8
        if small and (is_large or total_bytes + size > BATCH_BYTES // 2):
            yield pa.concat_batches(small)
            small, total_bytes = [], 0
        if is_large:
            yield batch
        else:
            small.append(batch)
            total_bytes += size
    if small:
        yield pa.concat_batches(small)

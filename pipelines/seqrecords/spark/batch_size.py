"""Has Spark send rows with nested lists in small Arrow batches."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pyspark.errors import PySparkException

from seqcodecs.plan import Plan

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

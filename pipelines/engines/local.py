"""The local engine. Its tasks run in parallel on threads, because decoding and encoding release the GIL."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from readers.threads import check_cancelled, cpu_count, parallel_map

from ..tasks.engine import DeferredJob, OnRows, T, Work


@dataclass
class LocalEngine:
    workers: int | None
    deferred: DeferredJob | None = None

    def slots(self) -> int:
        return self.workers or cpu_count()

    def run(self, work: Work[T], tasks: Sequence[Any], on_rows: OnRows) -> T:
        progress_lock = threading.Lock()

        def report_rows(rows: int) -> None:
            check_cancelled()
            with progress_lock:
                on_rows(rows)

        return work.merge(parallel_map(lambda task: work.run(task, report_rows), tasks, self.slots()))

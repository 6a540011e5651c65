"""The driver learns from Spark's and Beam's workers how many rows are finished."""

import time
from contextlib import contextmanager

import pytest

from readers.storage.locations import locate
from seqrecords.remote import progress
from tests.helpers.converting import convert, rows
from tests.services.spark_sessions import spark  # noqa: F401


@pytest.fixture(autouse=True)
def _quick_polling(monkeypatch):
    monkeypatch.setattr(progress, "_LOCAL_POLL_SECONDS", 0.01)


def wait_for(shown, total):
    deadline = time.monotonic() + 30
    while sum(shown) < total and time.monotonic() < deadline:
        time.sleep(0.01)


def test_a_task_counts_once_and_only_if_it_has_finished(tmp_path):
    shown = []
    with progress.watch_progress(locate([tmp_path])[0], shown.append) as watched:
        with pytest.raises(OSError, match="lost"), watched.counting("failed") as on_rows:  # noqa: PT012
            on_rows(100)
            raise OSError("lost")
        for task, count in [("repeated", 3), ("repeated", 3), ("last", 4)]:
            watched.report(task, count)
        wait_for(shown, 7)
    assert sum(shown) == 7


@pytest.mark.parametrize(
    ("engine", "shuffle"),
    [("beam", None), ("beam", 1), ("spark", None), pytest.param("spark", 1, marks=pytest.mark.integration)],
)
def test_a_conversion_reports_each_row_once(engine, shuffle, tmp_path, monkeypatch, request):
    if engine == "spark":
        request.getfixturevalue("spark")
    shown = []

    @contextmanager
    def watch_to_the_end(work, _, **options):
        with progress.watch_progress(work, shown.append, **options) as watched:
            yield watched
            wait_for(shown, 60)

    monkeypatch.setattr(f"seqrecords.{engine}.engine.watch_progress", watch_to_the_end)
    convert(rows(0, 60), tmp_path, engine=engine, shards=3, shuffle=shuffle)
    assert sum(shown) == 60
    assert not (tmp_path / "_work").exists()

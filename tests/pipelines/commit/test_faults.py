"""Whichever request to a store fails, the data is the old or the new, the message says which, and a rerun finishes.

The tests give a fault to each request of one append, and to a sample of the requests of other commands. With
SEQRECORDS_FAULT_STRIDE=n, they run every n-th trial of every command on every store. With 1, that takes hours.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from readers.storage import committed, log
from readers.storage.locations import locate
from seqcodecs import Error
from tests.helpers.converting import assert_globs_are_right, contents, convert, copy_to, ids, ids_or_none, parquet, rows
from tests.services.killing import run_command
from tests.services.stores.marks import with_quick
from tests.services.stores.proxy import Proxy
from tests.services.stores.servers import REMOTE_KINDS, new_place

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}
DAYS = {"partition_by": "day"}
NEW_ROWS = "the Parquet file"

# The options of the dataset that is there first, the command that fails, and its options.
CASES = {
    "new": (None, NEW_ROWS, {}),
    "new splits": (None, NEW_ROWS, SPLIT),
    "overwrite": ({}, NEW_ROWS, {"mode": "overwrite"}),
    "append": ({}, NEW_ROWS, {"mode": "append"}),
    "overwrite-partitions": (DAYS, NEW_ROWS, {"mode": "overwrite-partitions", "keep": "1d"}),
    "splits": (SPLIT, NEW_ROWS, SPLIT | {"mode": "overwrite"}),
    "adding splits": ({}, NEW_ROWS, SPLIT | {"mode": "overwrite", "keep": "1d"}),
    "delete": (DAYS, "delete", {"where": "id=1"}),
    "drop": (DAYS, "drop", {"where": "day=a", "keep": "1d"}),
    "compact": ({"shards": 2}, "compact", {"keep": "1d"}),
}
FAULTS = ("refuse", "cut", "lose")
EXTENTS = ("that request", "all from it on")

# The store, the case, and the stride. Each request has six trials, so a stride of 5 leaves none out.
QUICK_RUN = ("gcs", "append", 31)
RUNS = [
    QUICK_RUN,
    ("gcs", "append", 5),
    *((kind, case, 13) for kind in ("s3", "azure") for case in ("append", "overwrite")),
    *(("azure", case, 79) for case in ("splits", "compact")),
    *(("gcs", case, 37) for case in ("overwrite", "new splits", "overwrite-partitions", "drop", "compact")),
]
if _stride := os.environ.get("SEQRECORDS_FAULT_STRIDE"):
    RUNS = [QUICK_RUN, *((kind, case, int(_stride)) for kind in REMOTE_KINDS for case in CASES)]


def failing(number, fault, extent):
    """Returns a function for `Proxy.fault`. The request fails again whenever a client repeats it."""
    failed = set()

    def choose(request):
        if request.number == number:
            failed.add((request.method, request.target))
        is_later = extent == "all from it on" and request.number >= number
        return fault if is_later or (request.method, request.target) in failed else None

    return choose


def commits(output):
    return [(entry.command, entry.rows) for entry in log.read_history(*committed.find_history(*locate([output])))]


def allowed_views(message, old, new):
    """Returns what the folder may load as after this message. None means that it does not load."""
    if message is None or "The new data is committed; " in message:
        return [new]
    if "Nothing is committed" in message:
        return [old]
    assert "could not be read back" in message
    return [old, new]


@pytest.mark.parametrize(("kind", "case", "stride"), with_quick(RUNS, QUICK_RUN))
def test_a_failed_request_loses_nothing_and_is_reported_truly(kind, case, stride, tmp_path):
    before, command, options = CASES[case]
    if command == NEW_ROWS:
        command = parquet(tmp_path / "new.parquet", rows(100, 106, days=["b"]))
    pin = None if before is None else convert(rows(0, 8), tmp_path / "old", **before)
    old = ids_or_none(tmp_path / "old")

    def run(fault):
        """Runs the command on a copy of the old data. Returns the folder, the error message and the requests."""
        output = copy_to(tmp_path / "old", new_place(kind))
        with Proxy(output.server.port, fault=fault) as proxy:
            try:
                run_command(command, output.through(proxy), options | {"retry_seconds": 0})
            except Error as error:
                return output, str(error), proxy.requests
        return output, None, proxy.requests

    finished, message, requests = run(None)
    assert message is None
    new, finished_files, finished_commits = ids(finished), contents(finished), commits(finished)

    def check(number, fault, extent):
        output, message, requests = run(failing(number, fault, extent))
        try:
            assert ids_or_none(output) in allowed_views(message, old, new)
            assert_globs_are_right(output)
            if "keep" in options:
                assert ids(output, spec=pin) == old
            if message or contents(output) != finished_files:  # A failure to remove work files is only a warning.
                run_command(command, output, options)
                assert contents(output) == finished_files
            assert commits(output) == finished_commits
        except Exception as error:
            error.add_note(f"{fault}, {extent}: {requests[number : number + 1]}\nThe message was: {message}")
            raise
        return message or ""

    trials = [
        (number, fault, EXTENTS[(number + turn) % 2])
        for number in range(len(requests))
        for fault in FAULTS
        for turn in range(2)
    ][::stride]
    with ThreadPoolExecutor(4) as pool:
        messages = list(pool.map(lambda trial: check(*trial), trials))
    if stride <= 5:
        for outcome in ("Nothing is committed", "could not be read back", "The new data is committed"):
            assert any(outcome in message for message in messages)

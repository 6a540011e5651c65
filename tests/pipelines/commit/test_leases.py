"""A write is shut out only for the reasons in the manual, and a late request of it never does harm."""

import itertools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from readers.storage.delete import remove
from readers.storage.locations import locate
from readers.storage.stores.azure import AzureClient
from readers.storage.stores.gcs import GcsClient
from readers.storage.stores.local import LocalClient
from readers.storage.stores.s3 import S3Client
from seqcodecs import Error
from seqrecords import compact_shards, conversion
from seqrecords.commands import clean
from seqrecords.commit import protocol
from seqrecords.commit.state import read_state
from seqrecords.job.options import make_options
from seqrecords.modes import transaction
from seqrecords.tasks.run import run_task, write_tables
from seqrecords.tasks.shard_writer import ShardWriter
from tests.helpers.converting import assert_globs_are_right, convert, files, history, ids, parquet, parts_written, rows
from tests.pipelines.commit.test_races import check_folder
from tests.services.stores.marks import quick_remote_stores, quick_stores
from tests.services.stores.proxy import Proxy

pytestmark = pytest.mark.filterwarnings("ignore:.*has no _SUCCESS")

CLIENTS = {"local": LocalClient, "s3": S3Client, "gcs": GcsClient, "azure": AzureClient}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def unfinished_append(output, table):
    """An append whose shard is written. It commits when the block ends."""
    prepared = transaction.prepare(*locate([output]), table.schema, make_options({"mode": "append"}))
    with transaction.begun(prepared) as begun:
        receipt = write_tables(begun.job, 0, [table], "rows")
        yield
        transaction.commit(begun, [receipt])


@contextmanager
def after_the_tasks(action):
    """Makes the next conversion call `action` between its tasks and its commit."""

    def run_tasks(engine, job, tasks, on_rows):
        receipts = [receipt for task in tasks for receipt in run_task(job, task)]
        conversion._run_tasks = real
        action()
        return receipts

    real = conversion._run_tasks
    with mock.patch.object(conversion, "_run_tasks", run_tasks):
        yield


def test_a_command_that_leaves_success_absent_names_the_other_write():
    convert(rows(0, 4), "out")
    with unfinished_append("out", rows(4, 8)):
        with pytest.warns(UserWarning, match="out has no _SUCCESS, .* unfinished: `convert --mode append` on "):
            convert(rows(8, 12), "out", mode="append")
        assert not Path("out/_SUCCESS").exists()
    assert ids("out") == [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7]
    check_folder("out")


def append_after_the_lease_has_run_out():
    with mock.patch.object(time, "time", return_value=time.time() + protocol.LEASE_SECONDS + 1):
        convert(rows(0, 1), "out", mode="append")


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (append_after_the_lease_has_run_out, "its lease had run out"),
        (lambda: convert(rows(0, 1), "out", mode="overwrite"), "a later write replaced the whole folder"),
        (lambda: convert(rows(0, 1), "out"), "a later write replaced the whole folder"),
        (lambda: clean.main(["out"]), "`seqrecords clean` was run"),
    ],
)
def test_a_write_that_is_shut_out_fails_and_says_why(action, cause):
    with pytest.raises(Error, match=f"was shut out, because {cause}. Nothing is committed"), after_the_tasks(action):
        convert(rows(4, 8), "out", mode="append")
    convert(rows(8, 12), "out", mode="append")
    assert set(ids("out")) - {0} == {8, 9, 10, 11}
    check_folder("out")


def test_an_overwrite_does_not_shut_out_a_write_that_began_after_it():
    convert(rows(0, 4), "out")
    later = unfinished_append("out", rows(8, 12))
    with after_the_tasks(later.__enter__):
        convert(rows(4, 8), "out", mode="overwrite")
    later.__exit__(None, None, None)
    assert ids("out") == list(range(4, 12))


@quick_stores("local", "gcs")
def test_the_same_command_takes_over_the_finished_shards_although_others_have_committed(store):
    def append_and_run_again():
        convert(rows(4, 8), store, mode="append")
        with parts_written() as written:
            convert(source, store, mode="append", shards=2)
        assert written == []

    convert(rows(0, 4), store)
    source = parquet("in.parquet", rows(8, 12))
    with pytest.raises(Error, match="the same command was started again"), after_the_tasks(append_and_run_again):
        convert(source, store, mode="append", shards=2)
    assert ids(store) == list(range(12))
    check_folder(store)


def test_a_write_whose_folder_was_removed_commits_nothing(store):
    convert(rows(0, 4), store)
    removal = after_the_tasks(lambda: remove(*locate([store]), store.files()))
    with pytest.raises(Error, match="was written, but is not there"), removal:
        convert(rows(4, 8), store, mode="append")


def test_a_living_write_renews_its_lease(monkeypatch):
    def expires():
        (lease,) = read_state(*locate(["out"])).leases
        return lease.expires

    monkeypatch.setattr(protocol, "LEASE_SECONDS", 0.2)
    with unfinished_append("out", rows(0, 4)):
        first = expires()
        assert any(time.sleep(0.01) or expires() > first for _ in range(3000))


def test_files_that_were_appended_meanwhile_are_left_out():
    old, new = parquet("table/0.parquet", rows(4, 8)), parquet("table/1.parquet", rows(8, 12))
    convert(rows(0, 4), "out")
    with after_the_tasks(lambda: convert(old, "out", mode="append")):
        convert([old, new], "out", mode="append")
    assert ids("out") == list(range(12))


def test_files_that_were_left_out_are_added_if_an_overwrite_removes_them_first():
    convert(parquet("table/0.parquet", rows(0, 4)), "out")
    parquet("table/1.parquet", rows(4, 8))
    prepared = transaction.prepare(*locate(["out"]), rows(0, 4).schema, make_options({"mode": "overwrite"}))
    overwrite = transaction.begin_without_driver(prepared)
    with after_the_tasks(lambda: transaction.commit(overwrite, [write_tables(overwrite.job, 0, [rows(8, 12)], "")])):
        convert("table", "out", mode="append")
    assert sorted(ids("out")) == list(range(12))


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_write_that_is_shut_out_stops_writing(as_stream):
    def clean_once():
        if next(calls) == 1:
            clean.main(["out"])

    def batches():
        for _ in range(50):
            yield pa.table({"id": np.arange(1_000_000)})

    convert({"id": [1]}, "out")
    calls, real = itertools.count(), ShardWriter.close
    source, options = (batches(), {"shard_size": "1MB"}) if as_stream else ({"id": range(50)}, {"shards": 50})
    closing = mock.patch.object(ShardWriter, "close", lambda writer: (real(writer), clean_once())[0])
    with pytest.raises(Error, match="`seqrecords clean` was run"), closing:
        convert(source, "out", mode="append", workers=1, **options)
    assert next(calls) == 2
    check_folder("out")


def test_a_retry_with_the_same_id_ends_the_earlier_attempt_and_both_succeed():
    def append():
        convert(rows(0, 4), "out", mode="append", append_id=1)

    def retry():
        append()
        check_folder("out")

    with after_the_tasks(retry), pytest.warns(UserWarning, match="already appended"):
        append()
    assert ids("out") == [0, 1, 2, 3]


def test_the_loser_of_a_race_is_checked_against_the_new_spec():
    def table(start, values):
        return rows(start, start + 2).select(["id"]).append_column("x", [values])

    first_write = after_the_tasks(lambda: convert(table(0, [[1], [2]]), "out", mode="append"))
    with pytest.raises(Error, match="Give every write the same --shape and --nullable"), first_write:
        convert(table(2, [[1, 2], None]), "out", mode="append")
    widen = {"mode": "append", "widen": True}
    with after_the_tasks(lambda: convert(table(4, [[1], [2]]).append_column("y", [[1, 2]]), "out", **widen)):
        convert(table(6, [[1, 2], None]), "out", **widen)
    found = seqrecords.load("out").to_arrow()
    assert found["x"].to_pylist() == [[1], [2], [1], [2], [1, 2], None]
    assert found["y"].to_pylist() == [None, None, 1, 2, None, None]


def test_a_conversion_in_place_fails_if_the_rows_changed_but_not_if_they_were_compacted():
    convert(rows(0, 4), "out", shards=2)
    with after_the_tasks(lambda: compact_shards("out")):
        convert("out", "out", mode="overwrite", compression="gzip")
    appending = after_the_tasks(lambda: convert(rows(4, 8), "out", mode="append"))
    with pytest.raises(Error, match="another write changed the rows of out"), appending:
        convert("out", "out", mode="overwrite", shards=3)
    assert ids("out") == list(range(8))
    check_folder("out")


@pytest.mark.parametrize(("method", "name"), [("DELETE", "part-"), ("P", "_spec.json")])
@quick_remote_stores("gcs")
def test_a_request_that_arrives_after_later_commits_does_no_harm(remote_store, method, name):
    """The slow writer is cut off as the request arrives, so it cannot mend anything."""
    is_held, has_arrived = threading.Event(), threading.Event()

    def fault(request):
        if is_held.is_set():
            has_arrived.wait()
            return "deny"
        if request.method.startswith(method) and name in request.target:
            is_held.set()
            return "stall"
        return None

    convert(rows(0, 4), remote_store)
    with Proxy(remote_store.server.port, fault=fault) as proxy, ThreadPoolExecutor() as pool:
        slow = pool.submit(convert, rows(4, 8), remote_store.through(proxy), mode="overwrite")
        assert is_held.wait(60)
        convert(rows(0, 4), remote_store, mode="overwrite")
        has_arrived.set()
        proxy.release()
        assert "The new data is committed" in str(slow.exception())
    assert ids(remote_store) == [0, 1, 2, 3]
    check_folder(remote_store)


@quick_stores("local", "gcs")
def test_a_store_that_ignores_conditions_takes_one_write_at_a_time(store, monkeypatch):
    client = CLIENTS[store.kind]
    monkeypatch.setattr(client, "put_if", lambda self, *arguments: self.put(*arguments[:3]) or True)
    convert(rows(0, 4), store)
    with unfinished_append(store, rows(4, 8)), pytest.raises(Error, match="cannot create a file exclusively"):
        convert(rows(8, 12), store, mode="append")
    convert(rows(8, 12), store, mode="append")
    assert ids(store) == list(range(12))
    check_folder(store)


def test_a_mount_without_hard_links_is_found_out(monkeypatch):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError(1, "Operation not permitted")))
    with unfinished_append("out", rows(0, 4)), pytest.raises(Error, match="cannot create a file exclusively"):
        convert(rows(4, 8), "out", mode="append")
    assert ids("out") == [0, 1, 2, 3]


def test_a_spec_that_no_commit_wrote_is_read_but_stops_every_write():
    convert(rows(0, 4), "out", shards=2)
    shutil.copytree("out", "theirs", ignore=shutil.ignore_patterns("_log"))
    convert(rows(4, 8), "theirs", mode="append")
    shutil.copytree("theirs", "out", ignore=shutil.ignore_patterns("_log"), dirs_exist_ok=True)
    before = files("out")
    for mode in ("append", "overwrite"):
        with pytest.raises(Error, match=r"no commit wrote out/_spec\.json.* remove out/_log"):
            convert(rows(8, 12), "out", mode=mode)
    assert (clean.main(["out"]), files("out"), ids("out")) == (1, before, list(range(8)))
    shutil.rmtree("out/_log")
    convert(rows(8, 12), "out", mode="append")
    assert (ids("out"), len(history("out"))) == (list(range(12)), 1)
    assert_globs_are_right("out")


def test_clean_removes_an_unfinished_first_write(capsys):
    with pytest.raises(Error, match="shut out"), unfinished_append("out", rows(0, 4)):
        assert (clean.main(["out"]), files("out")) == (0, {})
    assert "Shut out 1 unfinished write of out" in capsys.readouterr().out
    assert clean.main(["nothing"]) == 1

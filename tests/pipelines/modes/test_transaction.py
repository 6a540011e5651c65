"""Repeated tasks and a full disk never lose a row."""

import itertools
import os
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from readers.storage.locations import locate
from seqcodecs import Error
from seqrecords import conversion
from seqrecords.commands.convert import main
from seqrecords.job.options import make_options
from seqrecords.modes import transaction
from seqrecords.tasks import shard_writer
from seqrecords.tasks.run import PartWriter, run_task, write_tables
from tests.helpers.converting import contents, convert, ids, parquet, parts_written, rows, tree


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parquet("in.parquet", rows(10, 40), row_group_size=10)
    convert(rows(0, 10), "out")
    return tree("out")


@pytest.fixture
def engine(monkeypatch):
    """Returns a function that replaces the local engine with `run(job, tasks)`, for one conversion."""

    def use(run):
        def once(engine, job, tasks, on_rows):
            monkeypatch.setattr(conversion, "_run_tasks", real)
            return run(job, tasks)

        real = conversion._run_tasks
        monkeypatch.setattr(conversion, "_run_tasks", once)

    return use


def run_all(job, tasks):
    return [receipt for task in tasks for receipt in run_task(job, task)]


def test_tasks_that_fail_and_are_repeated_concurrently_write_the_same_files(engine):
    def unreliably(job, tasks):
        for task in tasks:
            with suppress(ZeroDivisionError):
                run_task(job, task, lambda _: 1 / 0)
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(run_all, [job] * 3, [tasks[::-1]] * 3))[1]

    options = {"mode": "overwrite", "shards": 3, "partition_by": "day"}
    convert("in.parquet", "plain", **options)
    engine(unreliably)
    convert("in.parquet", "out", **options)
    assert contents("out") == contents("plain")


def test_only_the_reported_attempt_is_kept_when_two_attempts_differ(engine):
    calls = itertools.count()
    engine(lambda job, tasks: run_all(job, tasks) and run_all(job, tasks))
    spec = convert(
        "in.parquet",
        "out",
        mode="overwrite",
        shards=3,
        transform=lambda t: {"id": t["id"], "n": [next(calls)] * len(t)},
    )
    assert ids("out") == list(range(10, 40))
    assert sorted(path.name for path in Path("out").glob("part-*")) == [shard.path for shard in spec.shards]


def losing_a_shard(job, tasks):
    receipts = run_all(job, tasks)
    os.remove(f"out/{receipts[0].shards[0][1].path}")
    return receipts


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda job, tasks: run_all(job, tasks[1:]), "has 30 rows, but 20 were read"),
        (lambda job, tasks: run_all(job, [tasks[0], *tasks[:-1]]), "reported twice"),
        (losing_a_shard, "was written, but is not there"),
    ],
)
def test_an_engine_that_loses_or_repeats_rows_commits_nothing(engine, run, message):
    engine(run)
    with pytest.raises(Error, match=message):
        convert("in.parquet", "out", mode="append", shards=3)
    assert ids("out") == list(range(10))


def test_an_input_that_changes_during_the_run_commits_nothing(engine, old):
    engine(lambda job, tasks: parquet("in.parquet", rows(10, 20)) and run_all(job, tasks))
    with pytest.raises(Error, match="has changed"):
        convert("in.parquet", "out", mode="overwrite")
    assert tree("out") == old


def test_an_interrupt_keeps_the_finished_shards(engine, capsys):
    def interrupted(job, tasks):
        run_all(job, tasks[:2])
        raise KeyboardInterrupt

    engine(interrupted)
    flags = ["--input", "in.parquet", "--output", "out", "--mode", "append", "--shards", "3"]
    assert (main(flags), capsys.readouterr().err) == (1, "interrupted\n")
    with parts_written() as written:
        assert main(flags) == 0
    assert (written, ids("out")) == ([2], list(range(40)))


def opened(table, **options):
    prepared = transaction.prepare(*locate(["out"]), table.schema, make_options(options))
    return pickle.loads(pickle.dumps(transaction.begin_without_driver(prepared)))


@pytest.mark.parametrize(
    "options", [{"mode": "append"}, {"mode": "overwrite", "split": ["a=.5", "b=.5"], "split_by": "id"}]
)
def test_a_commit_may_be_repeated(options):
    begun = opened(rows(10, 40), **options)
    receipts = [write_tables(begun.job, 0, [rows(10, 40)], "rows")]
    transaction.commit(begun, receipts)
    after = tree("out")
    transaction.commit(begun, receipts)
    assert tree("out") == after


def test_a_shard_whose_spool_was_removed_is_not_published():
    job = opened(rows(0, 4), mode="overwrite", compression="gzip").job
    with PartWriter(job, 0) as writer:
        writer.add(*rows(0, 4).to_batches(), "rows", 0)
        next(Path(job.work.path).glob("*.tmp")).unlink()
        writer.add(*rows(4, 8).to_batches(), "rows", 4)
        with pytest.raises(Error, match="was removed or changed"):
            writer.close()


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_no_room_for_a_shard_leaves_the_folder_as_it_was(old, monkeypatch):
    """Writing to /dev/full fails as on a full disk."""

    def on_a_full_disk(work):
        os.remove(spool := real(work))
        os.symlink("/dev/full", spool)
        return spool

    real = shard_writer.new_spool
    monkeypatch.setattr(shard_writer, "new_spool", on_a_full_disk)
    with pytest.raises(Error, match=r"^cannot write to out: No space left on device. Nothing is committed$"):
        convert("in.parquet", "out", mode="overwrite")
    assert tree("out") == old


def test_no_room_for_the_commit_keeps_the_old_data_and_the_new_shards():
    message = r"cannot write out/_log/\d+\.json: File too large. Nothing is committed; run this again to go on"
    with pytest.raises(Error, match=message), files_of_at_most(1200):
        convert("in.parquet", "out", mode="append", shards=10)
    assert ids("out") == list(range(10))
    with parts_written() as written:
        convert("in.parquet", "out", mode="append", shards=10)
    assert (written, ids("out")) == ([], list(range(40)))

"""Whatever writers run at once, the rows are those of some serial order of the commands that succeeded.

The tests run a sample of the trials. With SEQRECORDS_RACE_STRIDE=n, it is every n-th on a disk, and fewer on a server.
"""

import functools
import itertools
import os
import random
from dataclasses import dataclass, field
from unittest import mock

import pytest

import seqrecords
from readers.storage import committed
from readers.storage.locations import locate
from readers.storage.stores.store import Store
from seqrecords import compact_shards
from seqrecords.commands import verify
from seqrecords.commit.parser import parser_source
from tests.helpers.converting import assert_globs_are_right, convert, copy_to, files, history, ids, parquet, rows
from tests.services.killing import run_command
from tests.services.racing import HELD, Writer, race
from tests.services.stores.marks import quick_stores, with_quick
from tests.services.stores.servers import KINDS, new_place

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STRIDE = int(os.environ.get("SEQRECORDS_RACE_STRIDE", "400"))
SERVER_FACTOR = 8
POSITIONS = 100  # A writer is held at one of this many points of its work, which is about every request.
DAYS = {"partition_by": "day", "shape": {"frames": (None, 2)}}
LAYOUTS = {"days": DAYS, "splits": DAYS | {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}}
OLD = rows(0, 12, days="abc")


def pairs_of(table):
    return list(zip(table["day"].to_pylist(), table["id"].to_pylist(), strict=True))


@dataclass(frozen=True)
class Command:
    """A command, and a plain model of what it does to a list of (day, id)."""

    name: str
    source: object
    options: dict
    removes: str = ""  # The days whose rows it removes.
    adds: list = field(default_factory=list)
    deletes: int | None = None  # The id of the row that it deletes.

    def after(self, old):
        old = [row for row in old if row[1] != self.deletes]
        return [row for row in old if row[0] not in self.removes and row not in self.adds] + self.adds


def make_commands(folder, layout, output, start):
    """Returns each kind of command. Their new rows are numbered from `start`."""

    def write(name, days, removes, in_memory=False, **options):
        table = rows(first := start + 10 * next(numbers), first + 6, days)
        source = table if in_memory else parquet(folder / f"{first}.parquet", table)
        return Command(name, source, layout | options, removes, pairs_of(table))

    numbers = itertools.count()
    return [
        write("append", "ad", "", mode="append"),
        write("append from memory", "b", "", in_memory=True, mode="append", append_id=start),
        write("replace", "b", "b", mode="overwrite-partitions", keep="1d"),
        write("overwrite", "ab", "abcd", mode="overwrite"),
        Command("in place", str(output), layout | {"mode": "overwrite"}),
        Command("drop", "drop", {"where": "day=a"}, removes="a"),
        Command("delete", "delete", {"where": f"id={start // 100}"}, deletes=start // 100),
        Command("compact", "compact", {}),
        Command("clean", "clean", {}),
    ]


NAMES = ["append", "append from memory", "replace", "overwrite", "in place", "drop", "delete", "compact", "clean"]


def may_fail(command, other, message):
    """Returns whether the manual allows `other` to make `command` fail with this message."""
    if "was shut out" in message:
        is_run_again = command.name == other.name and command.name in ("compact", "drop")  # With equal arguments.
        return other.name in ("overwrite", "in place", "clean") or is_run_again
    # The input of a conversion in place may be removed under it.
    return command.name == "in place" and other.name not in ("compact", "clean")


def check_outcome(output, commands, messages):
    """A message is None for a command that succeeded, and HELD for one that was killed."""
    for command, other, message in zip(commands, commands[::-1], messages, strict=True):
        assert message in (None, HELD) or may_fail(command, other, message), message
    succeeded = [command for command, message in zip(commands, messages, strict=True) if message is None]
    killed = [command for command, message in zip(commands, messages, strict=True) if message == HELD]
    allowed = []
    for order in (order for done in (succeeded, succeeded + killed) for order in itertools.permutations(done)):
        allowed.append(pairs_of(OLD))
        for command in order:
            allowed[-1] = command.after(allowed[-1])
    found = sorted(pairs_of(seqrecords.load(output).to_arrow()))
    assert found in map(sorted, allowed)
    if killed:
        run_command("clean", output, {})
        assert sorted(pairs_of(seqrecords.load(output).to_arrow())) == found
    check_folder(output)


def check_folder(output):
    """Checks a folder in which no write is under way."""
    held, (folder,) = files(output), locate([output])
    assert "_SUCCESS" in held
    assert not [path for path in held if path.startswith("_work")]
    assert_globs_are_right(output)
    for split, spec in committed.read_specs(folder).items():
        assert held[f"{split}/_spec.json".lstrip("/")].decode() == spec.to_json()
        assert held[f"{split}/_parser.py".lstrip("/")].decode() == parser_source(spec)
    entries = history(output)
    assert [entry["number"] for entry in entries] == list(range(1, len(entries) + 1))
    assert sum(entry["rows_added"] - entry["rows_removed"] for entry in entries) == len(seqrecords.load(output))


def trials(kind, *dimensions):
    everything = list(itertools.product(*dimensions))
    random.Random(KINDS.index(kind)).shuffle(everything)
    return everything[:: STRIDE * (1 if kind == "local" else SERVER_FACTOR)]


@pytest.fixture
def start(tmp_path):
    """Returns a function that copies a dataset to a new place, and returns that with two commands for it."""
    for name, layout in LAYOUTS.items():
        convert(OLD, tmp_path / name, shards=2, **layout)

    def make(kind, layout, first, second):
        output = copy_to(tmp_path / layout, new_place(kind))
        both = [make_commands(tmp_path, LAYOUTS[layout], output, number) for number in (100, 200)]
        return output, [commands[NAMES.index(name)] for commands, name in zip(both, (first, second), strict=True)]

    return make


@pytest.mark.integration
@pytest.mark.parametrize("kind", KINDS)
def test_a_writer_is_held_at_a_request_while_another_commits(kind, start):
    @functools.cache
    def count_requests(layout, name):
        output, (command, _) = start(kind, layout, name, name)
        with mock.patch.object(Store, "request", autospec=True, side_effect=Store.request) as request:
            run_command(command.source, str(output), command.options)
        return request.call_count

    for trial in trials(kind, LAYOUTS, NAMES, NAMES, range(POSITIONS), ["goes on", "is killed"]):
        layout, first, second, position, fate = trial
        output, (held, other) = start(kind, layout, first, second)
        request = position * count_requests(layout, first) // POSITIONS
        try:
            with Writer(held.source, output, held.options, hold_at=request) as writer:
                message = writer.go().wait()
                run_command(other.source, str(output), other.options)
                if message == HELD and fate == "goes on":
                    message = writer.go().wait()
            check_outcome(output, [held, other], [message, None])
        except Exception as error:
            error.add_note(f"{trial}, request {request}")
            raise


@pytest.mark.parametrize("layout", with_quick(LAYOUTS, "days"))
def test_the_partition_is_dropped_once_if_the_same_drop_commits_while_another_begins(layout, start):
    for request in range(30):
        output, (held, other) = start("local", layout, "drop", "drop")
        with Writer(held.source, output, held.options, hold_at=request) as writer:
            message = writer.go().wait()
            run_command(other.source, str(output), other.options)
            if message == HELD:
                message = writer.go().wait()
        check_outcome(output, [held, other], [message, None])


@pytest.mark.parametrize("kind", with_quick(KINDS, "local"))
def test_two_writers_start_together(kind, start):
    for layout, first, second, _ in trials(kind, LAYOUTS, NAMES, NAMES, range(POSITIONS // 4)):
        output, commands = start(kind, layout, first, second)
        check_outcome(output, commands, race(output, [(command.source, command.options) for command in commands]))


@quick_stores("local")
def test_eight_days_are_backfilled_at_once_beside_a_compaction(store, tmp_path):
    def backfill(days):
        for day in days:
            source = tmp_path / f"table/day={day}"
            parquet(source / "0.parquet", rows(10 * day, 10 * day + 10).drop_columns("day"))
            yield str(source), DAYS | {"mode": "overwrite-partitions", "shards": 2, "keep": "1d"}

    assert race(store, backfill(range(4))) == [None] * 4  # The folder is new.
    assert race(store, [("compact", {}), *backfill(range(2, 10))]) == [None] * 9
    assert sorted(ids(store)) == list(range(100))
    compact_shards(store)
    pin = seqrecords.load(store).spec
    assert race(store, backfill(range(8))) == [None] * 8  # They all move replaced shards to _kept/.
    assert sorted(ids(store)) == sorted(ids(store, spec=pin)) == list(range(100))
    check_folder(store)
    assert verify.main([str(store)]) == 0

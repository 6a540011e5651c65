"""Random writes, kills and reruns agree with a plain model of the rows and the history, while readers are open.

For a longer run, set SEQRECORDS_LIFECYCLES to the number of random sequences.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import seqrecords
from readers.storage import committed
from readers.storage.locations import locate
from seqcodecs import Error
from tests.helpers.converting import assert_globs_are_right, convert, history, parquet, rows
from tests.services.killing import kill, run_command  # noqa: F401

# ruff: noqa: F811 (fixtures)

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}

days = st.sampled_from(["a", "b", "c", "ab", "bc", "abc"])
keeps = st.sampled_from([None, None, None, "1d", "1d", 0])
kill_steps = st.none() | st.integers(0, 40)


@dataclass(frozen=True)
class Command:
    name: str  # A mode of convert, "drop", "delete", "compact" or "clean".
    source: str  # What `run_command` takes.
    options: dict
    rows: tuple = ()  # The (day, id) of each input row.


@dataclass(frozen=True)
class Model:
    """What a dataset holds."""

    rows: tuple = ()  # The (day, id) of each row, in the order in which they were written.
    read: frozenset = frozenset()  # The files that were read since the last overwrite.

    def may_refuse(self, command):
        """A file whose rows are all gone is refused, unless a delete left other rows in one of its partitions."""
        return command.name == "append" and command.source in self.read and not set(command.rows) & set(self.rows)

    def after(self, command):
        """Returns the model after the command, and the number of rows that the command adds."""
        if command.name in ("compact", "clean") or (command.name == "append" and command.source in self.read):
            return self, 0
        if command.name == "drop":
            return replace(self, rows=tuple(row for row in self.rows if f"day={row[0]}" != command.options["where"])), 0
        if command.name == "delete":
            return replace(self, rows=tuple(row for row in self.rows if f"id={row[1]}" != command.options["where"])), 0
        if command.name == "append":
            return Model(self.rows + command.rows, self.read | {command.source}), len(command.rows)
        if command.name == "overwrite":
            return Model(command.rows, frozenset([command.source])), len(command.rows)
        new_days = {day for day, _ in command.rows}
        staying = tuple(row for row in self.rows if row[0] not in new_days)
        return replace(self, rows=staying + command.rows), len(command.rows)


def read(data):
    table = data.to_arrow()
    return list(zip(table["day"].to_pylist(), table["id"].to_pylist(), strict=True))


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, kill):
        super().__init__()
        self.kill = kill
        self.folder = Path(tempfile.mkdtemp())
        self.output = self.folder / "out"
        self.commands = []
        self.may_have_leases = False  # Those of killed commands.
        self.trainings = []  # Each is an open Dataset, its pin, and its rows.

    def teardown(self):
        shutil.rmtree(self.folder)

    @initialize(has_splits=st.booleans(), keeps_shards=st.booleans())
    def create(self, has_splits, keeps_shards):
        self.layout = {"partition_by": "day", "shape": {"frames": (None, 2)}} | (SPLIT if has_splits else {})
        convert(rows(0, 6), self.output, keep="1d" if keeps_shards else None, **self.layout)
        self.model = Model(tuple(read(seqrecords.load(rows(0, 6)))))
        self.keeps_shards = keeps_shards
        self.entries = [("convert", 6, 0, 6)]  # The command, and the rows that were added, removed and are there.

    @rule(
        mode=st.sampled_from(["append", "append", "overwrite-partitions", "overwrite"]),
        days=days,
        shards=st.integers(1, 2),
        compression=st.sampled_from(["none", "none", "gzip"]),
        keep=keeps,
        step=kill_steps,
    )
    def write(self, mode, days, shards, compression, keep, step):
        start = 10 * (len(self.commands) + 1)
        table = rows(start, start + 6, days)
        source = parquet(self.folder / f"{start}.parquet", table)
        options = self.layout | {"mode": mode, "shards": shards, "compression": compression, "keep": keep}
        self.run(Command(mode, source, options, tuple(read(seqrecords.load(table)))), step)

    @rule(day=st.sampled_from("abc"), keep=keeps, step=kill_steps)
    def drop(self, day, keep, step):
        self.run(Command("drop", "drop", {"where": f"day={day}", "keep": keep}), step)

    @precondition(lambda self: self.model.rows)
    @rule(position=st.integers(0, 100), step=kill_steps)
    def delete(self, position, step):
        _, id_ = self.model.rows[position % len(self.model.rows)]
        self.run(Command("delete", "delete", {"where": f"id={id_}"}), step)

    @rule(keep=keeps, step=kill_steps)
    def compact(self, keep, step):
        self.run(Command("compact", "compact", {"keep": keep}), step)

    @rule(step=kill_steps)
    def clean(self, step):
        self.run(Command("clean", "clean", {}), step)

    @precondition(lambda self: self.commands)
    @rule(age=st.sampled_from([1, 1, 1, 2, 3]), step=kill_steps)
    def rerun(self, age, step):
        self.run(self.commands[-min(age, len(self.commands))], step)

    @rule()
    def start_training(self):
        data = seqrecords.load(self.output)
        self.trainings = [*self.trainings[-1:], (data, data.spec.to_json(), read(seqrecords.load(self.output)))]

    def committed_specs(self):
        """Returns the text of each committed spec. An overwrite may change nothing but the appends in it."""
        return [
            committed.read_spec(*locate([self.output / split])).to_json() for split in self.layout.get("split", [""])
        ]

    def run(self, command, step):
        """Runs a command, and kills it if it reaches `step`. Then the model follows if the specs have changed."""
        if self.model.may_refuse(command):
            has_deleted = any(earlier.name == "delete" for earlier in self.commands)
            with suppress(Error) if has_deleted else pytest.raises(Error, match="dropped or replaced since"):
                run_command(command.source, self.output, command.options | {"keep": None})
            return
        self.commands.append(command)
        specs_before, shards_before = self.committed_specs(), seqrecords.load(self.output).spec.shards
        if step is None:
            run_command(command.source, self.output, command.options)
        finished = step is None or self.kill(step, command.source, self.output, command.options) is None
        is_committed = self.committed_specs() != specs_before
        shards = seqrecords.load(self.output).spec.shards

        if finished or is_committed:
            old = self.model
            self.model, added = old.after(command)
        if is_committed:
            if command.name.startswith("overwrite"):  # What already has the new shards keeps them.
                added = sum(shard.rows for shard in shards if shard not in shards_before)
            total = len(self.model.rows)
            name = command.name if command.name in ("drop", "delete", "compact") else "convert"
            self.entries.append((name, added, len(old.rows) + added - total, total))
        self.may_have_leases = not finished or (self.may_have_leases and command.name != "clean")
        if not self.may_have_leases:
            assert (self.output / "_SUCCESS").exists()
            assert not (self.output / "_work").exists()

        if command.name == "delete":  # Only the trainings that lack the row go on.
            where = command.options["where"]
            self.trainings = [each for each in self.trainings if all(f"id={id_}" != where for _, id_ in each[2])]
        keep = command.options.get("keep")
        if keep == 0:  # Even a killed run may have stored this.
            self.keeps_shards = False
        elif keep and (finished or is_committed):
            self.keeps_shards = True
        if keep == 0 or (not self.keeps_shards and not set(shards_before) <= set(shards)):
            self.trainings = []
        if keep == 0 and finished:
            assert not list(self.output.rglob("_kept/*"))

    @invariant()
    def has_the_rows_of_the_model_in_order_within_each_partition(self):
        found = [read(seqrecords.load(self.output / split)) for split in self.layout.get("split", [""])]
        assert sorted(row for split in found for row in split) == sorted(self.model.rows)
        for split in found:
            expected = [row for row in self.model.rows if row in split]
            assert sorted(split, key=lambda row: row[0]) == sorted(expected, key=lambda row: row[0])
        assert_globs_are_right(self.output)

    @invariant()
    def has_the_history_of_the_model(self):
        assert self.entries == [
            (entry["command"].split()[0], entry["rows_added"], entry["rows_removed"], entry["rows"])
            for entry in history(self.output)
        ]

    @invariant()
    def trainings_keep_their_rows(self):
        for data, pin, expected in self.trainings:
            assert read(data) == read(seqrecords.load(self.output, spec=pin)) == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.integration
def test_any_sequence_of_commands_agrees_with_the_model(kill):
    count = int(os.environ.get("SEQRECORDS_LIFECYCLES", "12"))
    # Shrinking would replay the sequence for many minutes.
    limits = settings(max_examples=count, stateful_step_count=15, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Lifecycle(kill), settings=limits)

"""Deletes rows, so that no file in the dataset's folder has them any more."""

import pickle
import shlex
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from posixpath import basename
from typing import Any

import numpy as np
import pyarrow as pa

from readers.storage import layout, log, partitions
from readers.storage.locations import Location, PathLike, suppress_damage
from readers.storage.snapshot import Snapshot, shards_by_path, short_digest
from seqcodecs import Error, Spec
from seqcodecs.columns import Array
from seqcodecs.errors import RowError, TransientError, UsageError
from seqcodecs.spec import Shard
from seqcodecs.wire.decoder import Decoder
from seqrecords.commit import protocol
from seqrecords.commit.changes import Change, OutdatedError, combine_splits, with_shards
from seqrecords.commit.protocol import Committed, Write
from seqrecords.commit.state import read_snapshot
from seqrecords.engines.choice import check_beam_options, open_engine
from seqrecords.job.conditions import Conditions
from seqrecords.job.options import Options, make_options
from seqrecords.maintenance.copying import copy_shards, is_small, read_chunks, unless_removed
from seqrecords.maintenance.redaction import Redactor, redact_log
from seqrecords.maintenance.rewrite import open_write, parse_where
from seqrecords.maintenance.row_filters import RowFilter, make_filter
from seqrecords.modes import repeats
from seqrecords.reporting import pluralize
from seqrecords.tasks.engine import OnRows, Work

_MAX_ROUNDS = 50  # Each one searches the shards that other writes have committed meanwhile.
_REMOTE_WORKERS = 8

Replacements = dict[str, Shard | None]
"""For each shard that was searched, by its path in the output: itself, its copy without the rows, or None."""


def delete_rows(
    path: PathLike,
    *,
    where: Any,
    note: str | None = None,
    engine: str = "local",
    workers: int | None = None,
    beam_options: Sequence[str] = (),
) -> Spec:
    """Erases rows from a dataset, or from all splits in a folder, in one commit. Returns the new spec.

    Args:
        path: The dataset's folder or URL.
        where: A pyarrow expression, or conditions such as "user=17" that must all hold.
        note: A text for the dataset's history, which gets no value of the condition.
        engine: "local", "spark" or "beam".
        workers: How many shards are searched at once. The default is all cores.
        beam_options: Beam's own flags.
    """
    return delete(
        path, where, make_options({"note": note, "engine": engine, "workers": workers, "quiet": True}), beam_options
    )


def delete(path: PathLike, where: Any, options: Options, beam_options: Sequence[str] = ()) -> Spec:
    check_beam_options(options, beam_options)
    conditions = parse_where(where)
    write, specs = open_write(path, "delete", options)
    output = write.output
    row_filter = make_filter(conditions, combine_splits(specs))
    # Only the lease has this digest. The log must not, because a short value could be guessed from it.
    fingerprint = short_digest(pickle.dumps(conditions))
    lease = replace(write.lease, command=f"delete by {shlex.join(row_filter.columns)}", fingerprint=fingerprint)
    with protocol.under_lease(replace(write, lease=lease), resumable=False) as write:
        result = _search_and_commit(write, conditions, options, beam_options)

    after, removed = combine_splits(result.specs), result.change.rows_removed
    if not removed and not result.change.erased:
        description = shlex.join(conditions) if isinstance(conditions, tuple) else "the condition"
        warnings.warn(f"no row of {output} matches {description}; nothing was deleted", stacklevel=3)
    elif not options.quiet:
        shards = pluralize(len(result.change.erased or ()), "shard")
        print(
            f"Deleted {pluralize(removed, 'row')} from {output}; {after.rows:,} remain.\nThis ends the pins to"
            f" {shards}. Readers' caches and the input files are not reached."
        )
    for leftover in _find_leftovers(write, after, row_filter):
        warnings.warn(f"{output} {leftover}", stacklevel=3)
    return after


def _find_leftovers(write: Write, spec: Spec, where: RowFilter) -> Iterable[str]:
    """Describes what may still tell of the rows, and cannot be removed without harm to other writes."""
    for lease in write.state.unfinished:
        yield (
            f"had an unfinished write, `{lease.command}` on {lease.host}, whose files may have such rows. Delete again"
            " when it has ended, or after `seqrecords clean`"
        )
    for (name, _), categories in spec.profile.categories.items():
        if name in where.columns and any(where.names_value(name, str(value)) for value in categories.to_pylist()):
            yield (
                f"still has the value among the ordered categories of {name}, in its spec and its log. To lose them,"
                f" convert it to a new folder with --types {name}={categories.type}"
            )
    redactor = Redactor(where, [shard.path for shard in spec.shards])
    if any(redactor.text(append_id) != append_id for append_id in write.state.snapshot.ledger.append_ids):
        yield "still has the value in an --append-id, so that this append is not repeated"


def _search_and_commit(
    write: Write, conditions: Conditions, options: Options, beam_options: Sequence[str]
) -> Committed:
    output, snapshot = write.output, write.state.snapshot
    replacements: Replacements = {}
    for _ in range(_MAX_ROUNDS):
        whole = combine_splits(snapshot.parse_specs(output))
        row_filter = make_filter(conditions, whole)
        search = _Search(output, write.work, whole, row_filter, are_kept=False)
        unsearched = [shard for shard in whole.shards if shard.path not in replacements]
        replacements |= search.run(unsearched, options, beam_options)
        kept = snapshot.kept.keys() - replacements.keys()
        replacements |= dict.fromkeys(kept)  # What cannot be searched may have the rows.
        for spec, shards in _find_specs(output, snapshot, kept):
            if _has_columns(spec, whole, row_filter):
                replacements |= replace(search, spec=spec, are_kept=True).run(shards, options, beam_options)
        written = {new.path: new for path, new in replacements.items() if new and new.path != path}
        plan = partial(_plan, output, replacements, row_filter)
        redact = partial(redact_log, output, write.work, where=row_filter)
        try:
            return protocol.commit(write, plan, written, has_strays=True, before_clean_up=redact)
        except OutdatedError:
            snapshot = read_snapshot(output)
    raise TransientError(f"other writes changed {output} each time that it had been searched")


def _find_specs(output: Location, snapshot: Snapshot, kept: set[str]) -> Iterable[tuple[Spec, list[Shard]]]:
    """Yields kept shards with the specs that they were written for, as far as the log still has those."""
    number = snapshot.number
    while kept and (number := number - 1) > snapshot.expired_files:
        if specs := log.read_file(output, number).parse_specs(output):
            spec = combine_splits(specs)
            if shards := [shard for shard in spec.shards if shard.path in kept]:
                kept = kept - {shard.path for shard in shards}
                yield spec, shards


def _has_columns(spec: Spec, current: Spec, where: RowFilter) -> bool:
    try:
        return bool(spec.view(where.columns).schema == current.view(where.columns).schema)
    except Error:
        return False


@dataclass(frozen=True)
class _Search:
    """Searches shards, and copies those that have rows to delete. A kept shard is not copied, but given up."""

    output: Location
    work: Location
    spec: Spec
    where: RowFilter
    are_kept: bool

    def run(self, shards: list[Shard], options: Options, beam_options: Sequence[str]) -> Replacements:
        if not shards:
            return {}
        keys = pa.schema([self.spec.schema.field(name) for name in self.spec.partition_by])
        possible = {partitions.parse(shard.path) for shard in self.spec.shards}
        # A condition such as day!=3 needs a partition with that value, which an earlier spec may lack.
        with suppress(UsageError) if self.are_kept else nullcontext():
            possible = self.where.possible_partitions(keys, possible)
        suspects = [shard for shard in shards if partitions.parse(shard.path) in possible]
        found: Replacements = {shard.path: shard for shard in shards if partitions.parse(shard.path) not in possible}
        if not suspects or set(self.where.columns) <= set(keys.names):
            return found | dict.fromkeys(shard.path for shard in suspects)
        if options.engine == "local" and not self.output.is_local:  # The threads mostly wait for the store.
            workers = self.output.max_requests if all(map(is_small, suspects)) else _REMOTE_WORKERS
            options = replace(options, workers=options.workers or workers)
        engine = open_engine(options, beam_options, [self.output])
        count = min(engine.slots(), len(suspects))
        work = Work(replace(self, spec=replace(self.spec, shards=(), appends=()))._run_task, _merge, self.work)
        return found | engine.run(work, [suspects[task::count] for task in range(count)], lambda rows: None)

    def _run_task(self, shards: list[Shard], on_rows: OnRows) -> Replacements:
        decoder = Decoder(self.spec, self.spec.view(self.where.columns))
        found: Replacements = {}
        for shard in shards:
            split = layout.split_of(shard.path)
            own = replace(shard, path=shard.path.removeprefix(f"{split}/"))
            if self.are_kept:
                found[shard.path] = None
                with suppress_damage():
                    found[shard.path] = None if self._find_rows(decoder, split, own).any() else shard
            else:
                found |= unless_removed(self.output, split, [own], partial(self._search, decoder, split, own)) or {}
        return found

    def _search(self, decoder: Decoder, split: str, shard: Shard) -> Replacements:
        path = layout.path_in_split(split, shard.path)
        mask = self._find_rows(decoder, split, shard)
        if mask.any() and not layout.SHARD.fullmatch(basename(path)):
            raise Error(
                f"{self.output / path} has such rows, but seqrecords did not write it; convert the dataset again"
            )
        if mask.all():
            return {path: None}
        new = copy_shards(self.output / split, [shard], self.work, ~mask) if mask.any() else shard
        return {path: replace(new, path=layout.path_in_split(split, new.path))}

    def _find_rows(self, decoder: Decoder, split: str, shard: Shard) -> Array:
        tables: list[pa.Table] = []
        try:
            for chunk in read_chunks(self.output / split, shard):
                tables.append(decoder.table(chunk.records()))
        except RowError as error:
            row = sum(map(len, tables)) + error.row
            raise error.with_location(f"{self.output / split / shard.path}, record {row}") from None
        return self.where.mask(pa.concat_tables(tables)) if tables else np.zeros(0, np.bool_)


def _merge(results: Iterable[Replacements]) -> Replacements:
    return {path: shard for result in results for path, shard in result.items()}


def _plan(output: Location, replacements: Mapping[str, Shard | None], where: RowFilter, snapshot: Snapshot) -> Change:
    old = snapshot.parse_specs(output)
    current = shards_by_path(old)
    stored = {*current, *snapshot.kept}
    if not stored <= replacements.keys():
        raise OutdatedError(f"{output} has shards that were not searched")
    untouched = {path for path in stored if (new := replacements[path]) and new.path == path}
    erased = frozenset(stored - untouched)
    ledger = Redactor(where, untouched).ledger(snapshot.ledger)
    if erased.isdisjoint(current):
        return Change(ledger=ledger, erased=erased)

    def remaining(split: str, spec: Spec) -> list[Shard]:
        copies = (replacements[layout.path_in_split(split, shard.path)] for shard in spec.shards)
        return [replace(shard, path=shard.path.removeprefix(f"{split}/")) for shard in copies if shard]

    specs = {split: with_shards(spec, remaining(split, spec)) for split, spec in old.items()}
    left = {partitions.parse(path) for path in shards_by_path(specs)}
    if not left and where.has_not_equal:
        raise UsageError(f"the conditions hold for every row of {output}, so the value after != is probably wrong")
    emptied = {partitions.parse(path) for path in current} - left
    return Change(old, specs, ledger=repeats.without_partitions(ledger, emptied, by_delete=True), erased=erased)

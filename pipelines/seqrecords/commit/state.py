"""Reads the state of an output folder for a writer, and adds snapshots to its log."""

import json
import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from posixpath import basename

from readers import threads
from readers.storage import layout, legacy, log
from readers.storage.delete import is_behind_link
from readers.storage.locations import Location
from readers.storage.snapshot import Snapshot
from seqcodecs import Error, Spec
from seqrecords.commit.changes import Lease
from seqrecords.commit.parser import is_generated, parser_source

_LEASE = ".lease"
_MAX_PAUSE_SECONDS = 0.1
_SPLIT_FILES = (layout.SPEC, layout.PARSER, layout.SUCCESS)


@dataclass(frozen=True)
class State:
    """The snapshot was read last, so it has every commit that the other fields show a trace of."""

    snapshot: Snapshot
    leases: list[Lease]  # A write that has ended keeps its lease until it has cleaned up.
    has_work: bool  # A write has not finished its clean-up.
    published: dict[str, tuple[bytes, str | None]]  # The text and the version of each spec and parser file, by path.
    users_parsers: set[str]  # The paths of the parser files that a user has written or edited. They are left alone.
    successes: set[str]  # The splits that have a _SUCCESS file.

    @property
    def unfinished(self) -> list[Lease]:
        return [lease for lease in self.leases if lease.id not in self.snapshot.ended]

    @property
    def is_clean(self) -> bool:
        """A dataset that never had a parser is clean too, so a command that changes nothing leaves it untouched."""
        stale = [path for path in self.stale_files() if path in self.published or basename(path) != layout.PARSER]
        return not self.has_work and self.successes == {"", *self.snapshot.specs} and not stale

    def stale_files(self, specs: Mapping[str, bytes] | None = None) -> dict[str, bytes | None]:
        """Returns the right text of each spec and parser file that is wrong, or None if the file should not exist.

        `specs` are the right specs by split, if they are not those of the newest commit.
        """
        wanted: dict[str, bytes | None] = dict.fromkeys(self.published)
        for split, spec in (specs or {split: text.encode() for split, text in self.snapshot.specs.items()}).items():
            wanted[layout.path_in_split(split, layout.SPEC)] = spec
            wanted[layout.path_in_split(split, layout.PARSER)] = _parser_for(spec)
        paths = sorted(wanted.keys() - self.users_parsers)
        return {path: wanted[path] for path in paths if wanted[path] != self.text_of(path)}

    def text_of(self, path: str) -> bytes | None:
        return self.published[path][0] if path in self.published else None


def lease_file(work: Location) -> Location:
    return work.parent / f"{work.name}{_LEASE}"


def read_state(output: Location, known: Snapshot | None = None) -> State:
    """Reads the folder, without listing its shards. `known` is an earlier snapshot, which may save a request."""
    if output.is_local and output.info().is_file:
        raise Error(f"the output {output} is a file, not a folder")
    splits = ["", *(known.splits if known else ())]
    work_names, *files = output.run_together(
        partial((output / layout.WORK).list, recursive=False),
        *((output / split / name).read_versioned for split in splits for name in _SPLIT_FILES),
    )
    lease_files = [(output / layout.WORK / name, info) for name, info in work_names.items() if name.endswith(_LEASE)]
    snapshot, *leases = output.run_together(
        partial(read_snapshot, output, known),
        *(partial(_read_lease, file, (info.mtime_ns, info.size)) for file, info in lease_files),
    )
    if snapshot.splits != splits[1:]:
        return read_state(output, snapshot)

    published: dict[str, tuple[bytes, str | None]] = {}
    users_parsers: set[str] = set()
    successes: set[str] = set()
    for split, spec_file, parser_file, success_file in zip(splits, files[::3], files[1::3], files[2::3], strict=True):
        is_foreign = spec_file and not snapshot.has_committed(spec_file[0]) and _is_json(spec_file[0])
        if split and split not in snapshot.specs and (is_foreign or is_behind_link(output, f"{split}/")):
            continue  # The folder of a former split has been put to another use.
        if is_foreign:
            raise Error(
                f"no commit wrote {output / split / layout.SPEC}, so an earlier release of seqrecords or an editor did."
                f" If it is right, {log.describe_removal(output)}"
            )
        published |= {layout.path_in_split(split, layout.SPEC): spec_file} if spec_file else {}
        if parser_file and _is_own_parser(parser_file[0], snapshot.specs.get(split, "")):
            published[layout.path_in_split(split, layout.PARSER)] = parser_file
        elif parser_file:
            users_parsers.add(layout.path_in_split(split, layout.PARSER))
        successes |= {split} if success_file else set()
    # Some object stores go on listing a folder that is empty.
    paths = [f"{layout.WORK}/{name}" for name in work_names if not name.startswith(".")]
    paths = [path for path in paths if not output.store.is_object_store or legacy.FILES.fullmatch(path)]
    has_work = bool(lease_files or paths)
    has_work |= output.is_local and not work_names and (output / layout.WORK).exists()
    return State(snapshot, [lease for lease in leases if lease], has_work, published, users_parsers, successes)


def read_snapshot(output: Location, known: Snapshot | None = None) -> Snapshot:
    if snapshot := log.read_newest(output, known):
        return snapshot
    snapshot = legacy.read_snapshot(output)
    return log.read_newest(output) or snapshot  # The first commit may have changed those files meanwhile.


def try_commit(output: Location, work: Location, snapshot: Snapshot, step: Callable[[Snapshot], Snapshot]) -> Snapshot:
    """Adds `step(snapshot)` to the log. If another writer takes that number, it tries again on the newer snapshot.

    A request that is sent twice conflicts with itself, so `step` must leave a snapshot as it is if it has been done.
    """
    while True:
        start = replace(snapshot, entries=())
        following = step(start)
        if following == start:
            return snapshot
        is_import = not snapshot.number and snapshot != Snapshot()  # The log starts with what an earlier release left.
        following = snapshot if is_import else following
        following = replace(following, number=snapshot.number + 1, times=[*following.times, time.time()])
        started = time.monotonic()
        if not log.create(output, following, work):
            pause(4 * random.random(), started)  # The losers should not meet again.
            following = log.read_newest(output, at_least=following.number) or following
        elif not is_import:
            return following
        snapshot = following


def pause(factor: float, started: float) -> None:
    """Waits for a multiple of the time that the requests since `started` took."""
    threads.sleep(factor * min(time.monotonic() - started, _MAX_PAUSE_SECONDS))


@lru_cache(1024)
def _read_lease(file: Location, time_and_size: object) -> Lease | None:
    """Reads each lease once, until it is renewed or released. Many writers would otherwise flood the store."""
    text = file.read()
    with suppress(ValueError, TypeError):
        return None if text is None else Lease(**json.loads(text))
    return Lease(file.name.removesuffix(_LEASE))  # A power cut can empty the file. It then counts as expired.


@lru_cache(8)
def _parser_for(spec_text: bytes) -> bytes | None:
    with suppress(Error):  # An overwrite may replace a damaged spec.
        return parser_source(Spec.from_json(spec_text)).encode()
    return None


def _is_own_parser(text: bytes, spec_text: str) -> bool:
    """A power cut can leave only the start of our file, and zeros after that."""
    return is_generated(text) or (_parser_for(spec_text.encode()) or b"").startswith(text.rstrip(b"\0"))


def _is_json(text: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False

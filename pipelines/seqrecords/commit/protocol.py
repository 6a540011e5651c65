"""The steps of every write: it takes a lease, and then commits or gives up. Each message says what the log says."""

import json
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from readers.storage import layout, log
from readers.storage.delete import remove, remove_if_empty
from readers.storage.locations import Location, MissingFileError
from readers.storage.snapshot import Snapshot, shards_by_path
from readers.storage.upload import make_folder, publish_bytes, publish_bytes_if, sync
from readers.threads import Cancelled, Scope, wait_for_any
from seqcodecs import Error, Spec
from seqcodecs.errors import TransientError
from seqcodecs.spec import Shard
from seqrecords.commit import changes
from seqrecords.commit.changes import ID_DIGITS, Change, End, Lease, Origin, OutdatedError
from seqrecords.commit.cleanup import (
    clean_up,
    describe_write,
    expire_snapshots,
    find_own,
    index_path,
    remove_successes,
    remove_work,
)
from seqrecords.commit.state import State, lease_file, pause, read_snapshot, read_state, try_commit

LEASE_SECONDS = 600
LONG_LEASE_SECONDS = 7 * 86400  # For a write that has no living driver to renew it.
_MAX_TURNS = 32

_CAUSES = {
    End.GAVE_UP: "it had no lease any more",
    End.EXPIRED: "its lease had run out",
    End.RUN_AGAIN: "the same command was started again, and took over",
    End.REPLACED: "a later write replaced the whole folder",
    End.CLEANED: "`seqrecords clean` was run",
}


class FinalError(TransientError):
    """A failure after which there is nothing to give up. Its message already says what is known about the commit."""


class _UnconfirmedError(TransientError):
    """The store did not confirm a commit, which may still arrive."""


@dataclass(frozen=True)
class Write:
    """One command's change of an output folder. It can be pickled, so its steps may run in different processes."""

    output: Location
    lease: Lease
    origin: Origin
    state: State  # The folder as the command last saw it. Once it has begun, its leases are those of earlier writes.
    # These two say that a write with the same fingerprint is certainly an earlier run of the same command.
    takes_over: bool = False  # That run is shut out at once, and this one gets its finished shards.
    is_idempotent: bool = False  # It does not matter which of the runs commits, so both succeed.
    may_be_repeated: bool = True  # Running the command again after its commit changes nothing.
    has_driver: bool = True  # A process stays alive to renew the lease.
    creates_output: bool = False  # The output folder did not exist.
    found_clean: bool = False  # When it began, the folder had exactly the committed shards, and no other lease.

    @property
    def work(self) -> Location:
        return self.output / layout.WORK / self.lease.id

    @property
    def taken_over(self) -> list[str]:
        return [former for former, owner in self.state.snapshot.owners.items() if owner == self.lease.id]

    def earlier_runs(self, leases: Sequence[Lease]) -> list[Lease]:
        is_certain = self.takes_over or self.is_idempotent
        return [other for other in leases if is_certain and other.fingerprint == self.lease.fingerprint]

    @property
    def is_alone(self) -> bool:
        """Of two writes that overlap, at least one sees the other's lease. So at most one is alone."""
        return all(lease.id in self.taken_over for lease in self.state.leases)


@dataclass(frozen=True)
class Committed:
    specs: Mapping[str, Spec]  # By split.
    change: Change = field(default_factory=Change)


def new_lease(command: str, fingerprint: str, splits: Sequence[str], contract: str = "") -> Lease:
    return Lease(uuid.uuid4().hex[-ID_DIGITS:], command, fingerprint, contract, splits, socket.gethostname())


def _begin(write: Write, shuts_out: End | None) -> Write:
    """Takes a lease, removes the _SUCCESS files, and takes over from earlier runs of the same command."""
    output, lease = write.output, write.lease
    text = _write_lease(write)
    create_again = partial(publish_bytes_if, text, lease_file(write.work), write.work, None)
    started = time.monotonic()
    state, ignores_conditions = output.run_together(
        partial(read_state, output, write.state.snapshot), partial(_despite_clean_ups, write, create_again)
    )
    # _SUCCESS promises that a glob for shards finds only committed ones, which is not true until the clean-up.
    successes = list(state.successes)
    if successes and _wait_for_turn(write, state, started, slots=1):
        successes = [split for split in successes if (output / split / layout.SUCCESS).read() is not None]
    remove_successes(output, successes)
    others = [other for other in state.leases if other.id != lease.id]
    reruns = write.earlier_runs(others) if write.takes_over or ignores_conditions else []
    expired = [other for other in others if other.expires < time.time()]
    blocking = [other for other in others if other not in reruns + expired and other.id not in state.snapshot.owners]
    if ignores_conditions and blocking and not shuts_out:
        if lease.id in (snapshot := read_snapshot(output)).ended:  # Then its lease was removed before the test.
            raise _shut_out_error(write, snapshot.ended[lease.id])
        remove_work(output, write.work)
        with suppress(Error):
            clean_up(output, write.work, state.snapshot, sweep=False)
        raise FinalError(
            f"the store of {output} cannot create a file exclusively, so it takes one write at a time. Nothing is"
            f" committed, because this write is unfinished: {describe_write(blocking[0])}"
        )

    def shut_out(snapshot: Snapshot) -> Snapshot:
        if lease.id in snapshot.ended:
            raise _shut_out_error(write, snapshot.ended[lease.id])
        if shuts_out:
            return changes.end(snapshot, others, shuts_out)
        for earlier in reruns:
            snapshot = changes.take_over(snapshot, earlier, lease)
        return changes.end(snapshot, expired, End.EXPIRED)

    snapshot = try_commit(output, write.work, state.snapshot, shut_out)
    found_clean = write.state.is_clean and not others and snapshot.number == write.state.snapshot.number > 0
    return replace(write, state=replace(state, snapshot=snapshot, leases=others), found_clean=found_clean)


def commit(
    write: Write,
    plan: Callable[[Snapshot], Change] | None,
    written: Mapping[str, Shard],
    *,
    has_strays: bool = False,
    before_clean_up: Callable[[Snapshot], None] | None = None,
) -> Committed:
    """Commits what `plan` makes of the newest snapshot, and cleans up. Without a plan, no dataset changes.

    `written` has the new shards, by their paths in the output folder. With `has_strays`, there may be others too.
    """
    output, lease = write.output, write.lease
    change, expired_files = Change(), write.state.snapshot.expired_files
    earlier_runs = write.earlier_runs(write.state.leases)

    def find_sealed(snapshot: Snapshot) -> list[str]:
        return [path for path in written if changes.is_sealed(snapshot, path)]

    def step(snapshot: Snapshot) -> Snapshot:
        nonlocal change, expired_files
        if snapshot.ended.get(lease.id) == End.COMMITTED:
            return snapshot
        if lease.id in snapshot.ended:
            if not plan or (write.is_idempotent and plan(snapshot).new is None):
                return snapshot
            if snapshot.ended[lease.id] == End.GAVE_UP:
                plan(snapshot)  # If a runner repeats a commit that was refused, this gives the cause again.
            raise _shut_out_error(write, snapshot.ended[lease.id])
        if sealed := find_sealed(snapshot):
            raise OutdatedError(f"another write's clean-up has taken the name {output / sealed[0]}; run this again")
        change, expired_files = plan(snapshot) if plan else Change(), snapshot.expired_files
        snapshot = changes.apply(snapshot, change, lease, write.origin, time.time())
        snapshot = changes.end(snapshot, earlier_runs, End.RUN_AGAIN)
        return changes.end(snapshot, write.state.leases, change.shuts_out) if change.shuts_out else snapshot

    started = time.monotonic()
    state = read_state(output, write.state.snapshot)
    snapshot = state.snapshot
    # An object store has confirmed each shard to this process, and the lease shows that the folder was not removed.
    is_confirmed = output.store.is_object_store and not has_strays and lease.id in (other.id for other in state.leases)
    if not is_confirmed and lease.id not in snapshot.ended and not find_sealed(snapshot):
        output.run_together(*(partial(_require_shard, output, path, shard) for path, shard in written.items()))
        if snapshot.specs:  # Otherwise a power cut could take the new shards after the old ones were removed.
            sync(output, [*written, *map(index_path, written)])
    if _wait_for_turn(write, state, started, slots=_MAX_TURNS):
        snapshot = read_snapshot(output, snapshot)
    try:
        snapshot = try_commit(output, write.work, snapshot, step)
    except TransientError as error:  # The store may have created the file, and then lost its reply.
        if output.is_local:
            raise
        with suppress(TransientError):
            snapshot = read_snapshot(output.with_brief_retries())
        if snapshot.ended.get(lease.id) != End.COMMITTED:
            raise _UnconfirmedError(str(error)) from None

    new = shards_by_path(change.new or {})
    has_unlisted_shards = any(path not in new for path in (*shards_by_path(change.old), *written))
    ends_others = bool(change.shuts_out or earlier_runs)
    has_garbage = has_strays or has_unlisted_shards or ends_others or snapshot.kept != write.state.snapshot.kept
    is_quiet = write.found_clean and snapshot.number == write.state.snapshot.number + 1
    try:
        if before_clean_up:
            before_clean_up(snapshot)
        output.run_together(
            partial(expire_snapshots, output, write.work, range(expired_files + 1, snapshot.expired_files + 1)),
            partial(clean_up, output, write.work, snapshot, sweep=has_garbage or output.is_local, is_checked=is_quiet),
        )
    except Error as error:
        raise _committed_error(write, error) from None
    return Committed(change.new or snapshot.parse_specs(output), change)


def keep_house(write: Write) -> Committed:
    """Ends a write that changes no dataset. It touches the folder only to clean up, or to apply --keep."""
    snapshot = write.state.snapshot
    if write.state.is_clean and changes.with_kept(snapshot, write.origin, (), time.time()) == snapshot:
        return Committed(snapshot.parse_specs(write.output))
    with under_lease(write, resumable=False) as write:
        return commit(write, None, {})


def give_up(write: Write, error: BaseException | None, *, resumable: bool) -> Error | None:
    """Ends a failed write and removes its files, unless the next run can reuse them. May return a better error."""
    if isinstance(error, FinalError) or (isinstance(error, KeyboardInterrupt) and not write.output.is_local):
        return None  # Ctrl-C must not wait for a remote store.
    write = replace(write, output=write.output.with_brief_retries())  # The store may be the reason for the failure.
    output, is_transient = write.output, isinstance(error, TransientError)
    outcome: str | None = None  # How the write has ended, if that is known.
    keeps_shards = False
    with suppress(Error):
        snapshot = read_snapshot(output)
        outcome = snapshot.ended.get(write.lease.id)
        if resumable and not outcome:
            keeps_shards = bool(find_receipts(write)) if is_transient else not isinstance(error, Error | None)
        if keeps_shards:
            _write_lease(write, is_released=True)
        elif outcome != End.COMMITTED:
            if isinstance(error, _UnconfirmedError) or snapshot != Snapshot() or not _vanish(write):
                make_folder(write.work, output)
                step = partial(changes.end, leases=[write.lease], outcome=End.GAVE_UP)
                snapshot = try_commit(output, write.work, snapshot, step)
                outcome = snapshot.ended[write.lease.id]
            clean_up(output, write.work, snapshot, sweep=True)
            if write.creates_output:
                remove_if_empty(output)

    if isinstance(error, Error) and outcome not in (None, End.COMMITTED, End.GAVE_UP):
        return _shut_out_error(write, outcome)
    if not is_transient:
        return None
    if outcome == End.COMMITTED:
        return _committed_error(write, error)
    if isinstance(error, _UnconfirmedError) and not outcome:
        advice = "run this again" if write.may_be_repeated else "see `seqrecords describe --history`"
        return TransientError(
            f"{_as_sentence(error)} The commit could not be read back, so {output} has either the old data or the new;"
            f" {advice}"
        )
    return _not_committed(error, "; run this again to go on from the finished shards" if keeps_shards else "")


def check_not_ended(output: Location, work: Location) -> None:
    """Stops the tasks of a write that was shut out. Their shards would stand beside a _SUCCESS file."""
    if not lease_file(work).exists() and work.name in read_snapshot(output).ended:
        raise Error(f"this write to {output} has ended")


@contextmanager
def under_lease(write: Write, *, resumable: bool, shuts_out: End | None = None) -> Iterator[Write]:
    """Begins a write, renews its lease in the background, and gives up if the block fails.

    With `shuts_out`, all other writes end for that reason.
    """
    stop = threading.Event()

    def renew() -> None:
        while not stop.wait(LEASE_SECONDS / 10):
            with suppress(Error, Cancelled):
                if write.lease.id in (log.read_newest(write.output, write.state.snapshot) or Snapshot()).ended:
                    return
                _write_lease(write)

    try:
        write = _begin(write, shuts_out)
        renewal = Scope().submit(renew)
        try:
            yield write
        finally:
            stop.set()
            wait_for_any([renewal], 1)
    except BaseException as error:
        if better_error := give_up(write, error, resumable=resumable):
            raise better_error from error.__cause__
        raise


def find_receipts(write: Write) -> list[Location]:
    """Returns the receipts of this write, and of those that it took over."""
    folders = [write.work.parent / write_id for write_id in (*write.taken_over, write.lease.id)]
    return [folder / name for folder in folders for name in folder.list() if name.endswith(".json")]


@contextmanager
def before_writing() -> Iterator[None]:
    """Adds to a failure of a store that nothing is committed. It is for the steps before a write begins."""
    try:
        yield
    except TransientError as error:
        raise _not_committed(error) from error.__cause__


def _not_committed(error: BaseException | None, advice: str = "") -> Error:
    return TransientError(f"{_as_sentence(error)} Nothing is committed{advice}")


def _wait_for_turn(write: Write, state: State, started: float, slots: int) -> bool:
    """Gives the unfinished writes that began earlier time to go first, because some stores are slow to settle a race.

    `state` was read since `started`. Returns whether it has waited.
    """
    queue = [lease.id for lease in sorted(state.unfinished, key=lambda lease: lease.expires)]
    ahead = min(slots, queue.index(write.lease.id)) if write.lease.id in queue else 0
    if ahead:
        pause(ahead + random.random(), started)
    return bool(ahead)


def _vanish(write: Write) -> bool:
    """Removes the files of a first write without starting a log, if no other write can come to need their names."""
    output = write.output
    _write_lease(replace(write, lease=replace(write.lease, fingerprint="")))  # Nobody takes it over from now on.
    listing, state = output.list(), read_state(output)
    own = find_own(state, listing)
    # On a remote store, a request to delete may arrive after the next write has used that name.
    if state.snapshot != Snapshot() or len(state.leases) > 1 or (own and not output.is_local):
        return False
    remove(output, own)
    for folder in {path.partition("/")[0] for path in own if "/" in path}:
        remove_if_empty(output, folder)
    remove_work(output, write.work)
    return True


def _write_lease(write: Write, *, is_released: bool = False) -> bytes:
    expires = 0 if is_released else time.time() + (LEASE_SECONDS if write.has_driver else LONG_LEASE_SECONDS)
    text = json.dumps(vars(write.lease) | {"expires": expires}).encode()
    _despite_clean_ups(write, partial(publish_bytes, text, lease_file(write.work), write.work))
    return text


def _despite_clean_ups(write: Write, publish: Callable[[], bool | None]) -> bool | None:
    """Calls `publish` again if its temporary file was removed, by a writer that had not seen our lease yet."""
    for _ in range(10):
        with suppress(MissingFileError):
            make_folder(write.work, write.output)
            return publish()
    return publish()


def _require_shard(output: Location, path: str, shard: Shard) -> None:
    if (output / path).info().size != shard.bytes:
        raise TransientError(f"{output / path} was written, but is not there. Do all workers see the same {output}?")


def _shut_out_error(write: Write, outcome: str) -> Error:
    cause = _CAUSES[End(outcome)]
    return Error(f"this write to {write.output} was shut out, because {cause}. Nothing is committed")


def _committed_error(write: Write, error: BaseException | None) -> Error:
    advice = "run this again to clean up" if write.may_be_repeated else "the next write cleans up"
    return FinalError(f"{_as_sentence(error)} The new data is committed; {advice}")


def _as_sentence(error: BaseException | None) -> str:
    text = str(error)
    return text if text.endswith((".", "?")) else f"{text}."

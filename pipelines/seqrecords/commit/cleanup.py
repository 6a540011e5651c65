"""Makes an output folder match its log. Several writers may do that at once, and each may be stopped at any point."""

import re
import time
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from posixpath import basename, dirname

from pyarrow import fs

from readers.storage import layout, legacy, log
from readers.storage.delete import is_behind_link, remove, remove_if_empty, remove_scratch_folder
from readers.storage.layout import path_in_split
from readers.storage.locations import Location, MissingFileError
from readers.storage.snapshot import Snapshot, shards_by_path, short_digest
from readers.storage.upload import copy, discard_spools, make_folder, publish_bytes, publish_bytes_if, sync
from readers.threads import parallel_map
from seqcodecs.errors import TransientError
from seqrecords.commit.changes import ID_DIGITS, End, Lease, end, format_time, is_sealed, owner_of, seal
from seqrecords.commit.state import State, lease_file, read_state, try_commit

Listing = Mapping[str, fs.FileInfo]

_STEM = r"\d+-[0-9a-f]{20,}(\.gz|\.zlib)?"
_PARTITIONS = r"([^/=]+=[^/]*/)*"
# These are relative to the folder of a dataset.
_DATA_FILE = re.compile(
    rf"{layout.INDEXES}/{_STEM}\.index|{layout.KEPT}/{_STEM}\.shard|{_PARTITIONS}{layout.SHARD.pattern}"
)
_DATA_FOLDER = re.compile(rf"{layout.INDEXES}/|{layout.KEPT}/|{_PARTITIONS}")
_PARSER_CACHE = r"__pycache__/_parser\.[^/]+\.pyc"  # Python writes this file when it imports the parser.
_MARKER = re.compile(rf"{re.escape(layout.SPEC)}|{re.escape(layout.PARSER)}|{_PARSER_CACHE}|{layout.SUCCESS}")
# These are relative to the output folder.
_WORK_PATH = re.compile(rf"{layout.WORK}/([0-9a-f]{{{ID_DIGITS}}})(\.lease|/.*)?", re.S)
_LOG_FILE = re.compile(rf"{layout.LOG}/\d+\.json")
_MAX_PASSES = 50  # For one snapshot.


def clean_up(output: Location, work: Location, snapshot: Snapshot, *, sweep: bool, is_checked: bool = False) -> None:
    """Publishes the newest specs and their parsers, removes what is not needed, and writes or removes _SUCCESS.

    A slow request can undo what a faster writer did. So this looks again after each change, until all is right.
    It lists the shards if `sweep` is set. The last write to end does so too, unless `snapshot` is still the newest and
    `is_checked` says that the folder has exactly its shards.
    """
    cleaner = _Cleaner(output, work, snapshot, sweep, snapshot.number if is_checked else 0)
    passes: Counter[int] = Counter()
    while True:
        passes[cleaner.snapshot.number] += 1
        try:
            if cleaner.run_pass():
                break
            if passes[cleaner.snapshot.number] > _MAX_PASSES:
                raise TransientError(f"the clean-up of {output} has no effect; does something else write there?")
        except MissingFileError:  # Another writer's clean-up has removed a temporary file of ours.
            if passes[cleaner.snapshot.number] > _MAX_PASSES:
                raise
    snapshot = cleaner.snapshot
    if work.name not in snapshot.owners:
        remove_work(output, work)
    if snapshot.specs and cleaner.obstacle:
        warnings.warn(f"{output} has no {layout.SUCCESS}, because {cleaner.obstacle}", stacklevel=2)
    for path in sorted(cleaner.users_parsers):
        warnings.warn(
            f"{output / path} is not as seqrecords wrote it, so it is left alone and may not fit the data; move it"
            " away, and run `seqrecords clean` to get the current parser",
            stacklevel=2,
        )


class _Cleaner:
    def __init__(self, output: Location, work: Location, snapshot: Snapshot, sweeps: bool, checked: int) -> None:
        self.snapshot = snapshot  # The newest that it has seen.
        self.obstacle: str | None = None  # Why there can be no _SUCCESS.
        self.users_parsers: set[str] = set()  # Those that stand where a dataset's parser belongs.
        self._output, self._work = output, work
        self._older_specs = len(snapshot.spec_digests) - len(snapshot.specs)
        self._sweeps = sweeps  # Whether the next pass lists the shards.
        self._checked = checked  # The number of the last snapshot that was compared with the folder's shards.
        self._mismatch: str | None = None  # How they differed.

    def run_pass(self) -> bool:
        """Looks at the folder and mends it. Returns True if there was nothing to mend."""
        output, work = self._output, self._work
        listing = output.list() if self._sweeps else None
        state = read_state(output, self.snapshot)
        is_listing_current, self.snapshot, others = state.snapshot == self.snapshot, state.snapshot, state.unfinished
        if not self.snapshot.number:
            return True
        self.users_parsers = {path for path in state.users_parsers if dirname(path) in self.snapshot.specs}
        make_folder(work, output)
        if expired := [lease for lease in others if lease.expires < time.time()]:
            self.snapshot = try_commit(output, work, self.snapshot, partial(end, leases=expired, outcome=End.EXPIRED))
            self._sweeps = True
            return False
        if others:
            self.obstacle = f"this write is unfinished: {describe_write(others[0])}"
            if listing is None and not state.successes and _has_published(state, self._older_specs):
                return True  # The newer commits are left to their own writers.
        stale_files = state.stale_files()
        if not _publish(output, work, state, stale_files):
            return False
        if listing is not None:
            listed = shards_by_path(self.snapshot.parse_specs(output))
            own = find_own(state, listing)
            unneeded = own - _needed(listed, self.snapshot.kept)
            if not others and (sealed := _seal_orphans(output, work, self.snapshot, unneeded)) != self.snapshot:
                self.snapshot = sealed
                return False
            self._mismatch = _sweep(output, work, state, listing, listed, own, unneeded)
            self._checked = self.snapshot.number if is_listing_current and not others else 0
        self._sweeps = not others and self._checked != self.snapshot.number
        if self._sweeps:
            return False
        if not others:
            self.obstacle = self._mismatch
        wanted = {"", *self.snapshot.specs} if self.snapshot.specs and not self.obstacle else set()
        _mark_success(output, work, state.successes, wanted)
        return state.successes == wanted and not stale_files


def remove_successes(output: Location, splits: Collection[str]) -> None:
    output.run_together(*(partial(remove, output / split, [layout.SUCCESS]) for split in splits))  # It may be a link.


def remove_work(output: Location, work: Location) -> None:
    """Removes the temporary files of a write, and last its lease, which shows a later run that work may be left."""
    discard_spools(work)
    try:
        remove_scratch_folder(work)
        remove(work.parent, [lease_file(work).name])
        if output.is_local:  # Elsewhere, removing a folder can take the lease of a write that is just beginning.
            remove_if_empty(work.parent)
    except TransientError as error:
        warnings.warn(f"{error}. The dataset does not need {work}, and the next write removes it", stacklevel=2)


def expire_snapshots(output: Location, work: Location, numbers: range) -> None:
    """That only saves space, so it may fail. It is left out where a file would be missing while it is replaced."""
    if output.store.replaces_atomically:
        with suppress(TransientError):
            parallel_map(lambda number: log.expire(output.with_brief_retries(), number, work), numbers)


def describe_write(lease: Lease) -> str:
    return (
        f"`{lease.command}` on {lease.host}, whose lease lasts until {format_time(lease.expires)}. If it has died, run"
        " it again on the same files or with the same id, or run `seqrecords clean`"
    )


def find_own(state: State, listing: Listing, pattern: re.Pattern[str] = _DATA_FILE) -> set[str]:
    """Returns the paths that match a pattern in the output folder, or in that of a split that a write has used."""
    splits = {*state.snapshot.splits, *(split for lease in state.leases for split in lease.splits)}
    unrelated = tuple(  # Another dataset may be inside this folder.
        f"{folder}/"
        for folder, _, name in (path.rpartition("/") for path in listing)
        if folder and name in (layout.LOG, layout.WORK, layout.SPEC) and f"{folder}/{name}" not in state.published
    )
    own = set()
    for path, info in listing.items():
        top_folder, slash, rest = (name := path if info.is_file else f"{path}/").partition("/")
        if pattern.fullmatch(rest if slash and top_folder in splits else name) and not name.startswith(unrelated):
            own.add(path)
    return own


def find_unknown(state: State, listing: Listing) -> list[str]:
    """Returns the files that seqrecords did not write, except hidden ones such as .DS_Store."""
    own = find_own(state, listing) | (find_own(state, listing, _MARKER) - state.users_parsers)
    files = (path for path, info in listing.items() if info.is_file and path not in own and basename(path)[0] != ".")
    return [path for path in files if not any(p.fullmatch(path) for p in (_WORK_PATH, _LOG_FILE, legacy.FILES))]


def remove_dataset(output: Location) -> None:
    """Removes all files of seqrecords from a folder that nobody else writes to, and then the folder if it is empty."""
    listing = output.list()
    files = {path for path, info in listing.items() if info.is_file and basename(path)[0] != "."}
    remove(output, files - set(find_unknown(read_state(output), listing)))
    remove_if_empty(output)


def index_path(shard_path: str) -> str:
    """Returns the path of a shard's index. Both paths are relative to the output folder."""
    return path_in_split(layout.split_of(shard_path), layout.index_path(shard_path))


def _kept_path(shard_path: str) -> str:
    return path_in_split(layout.split_of(shard_path), layout.kept_path(shard_path))


def _has_published(state: State, older: int) -> bool:
    """Returns whether each split has a spec file that is none of the first `older` specs, and the parser for it."""
    newer = state.snapshot.spec_digests[older:]
    specs = {split: state.text_of(path_in_split(split, layout.SPEC)) or b"" for split in state.snapshot.specs}
    if not all(short_digest(text) in newer for text in specs.values()):
        return False
    return not any(state.stale_files(specs).values())


def _publish(output: Location, work: Location, state: State, stale_files: Mapping[str, bytes | None]) -> bool:
    """Replaces the stale files, and removes those of former splits. Returns False if another writer was faster."""

    def publish(path: str, text: bytes) -> bool:
        _, version = state.published.get(path, (b"", None))
        return publish_bytes_if(text, output / path, work, version)

    puts = [partial(publish, path, text) for path, text in stale_files.items() if text is not None]
    is_done = all(output.run_together(*puts))
    remove(output, [path for path, text in stale_files.items() if text is None])
    return is_done


def _seal_orphans(output: Location, work: Location, start: Snapshot, unneeded: set[str]) -> Snapshot:
    """Seals the names of the files that are not needed, when no write is left that could own them."""
    orphans = [path for path in unneeded if not is_sealed(start, path)]
    leases = [Lease(owner) for owner in map(owner_of, orphans) if owner]

    def step(snapshot: Snapshot) -> Snapshot:  # After another writer's step, they may have an owner again.
        return end(seal(snapshot, orphans), leases, End.GAVE_UP) if snapshot.number == start.number else snapshot

    return try_commit(output, work, start, step)


def _needed(shards: Collection[str], kept: Collection[str]) -> set[str]:
    return {*shards, *(path(shard) for shard in (*shards, *kept) for path in (index_path, _kept_path))}


def _sweep(
    output: Location,
    work: Location,
    state: State,
    listing: Listing,
    listed: Collection[str],
    own: set[str],
    unneeded: set[str],
) -> str | None:
    """Removes the files that are sealed and not needed. Returns why a glob for shards is still wrong, if it is."""
    snapshot = state.snapshot
    shards = {path for path in listed if layout.SHARD.fullmatch(basename(path))}
    # If a folder was renamed, by hand or by the store, it has the only copy of a shard that seems to be missing.
    missing = {basename(path): path for path in shards - listing.keys()}
    unneeded = {path for path in unneeded if is_sealed(snapshot, path) and basename(path) not in missing}
    unneeded, behind_link = _without_links(output, unneeded, shards)
    if unneeded:
        replaced = sorted(unneeded & snapshot.kept.keys())
        parallel_map(partial(_keep, output, work, listing), replaced)
        specs = [path_in_split(split, layout.SPEC) for split in snapshot.specs]
        sync(output, [layout.LOG, *specs, *map(_kept_path, replaced)])

    # A work folder without a lease is that of a write that was killed as it began, or that will begin again.
    in_use = {work.name, *snapshot.owners, *(lease.id for lease in state.unfinished)}
    writes = {path: match[1] for path in listing if (match := _WORK_PATH.fullmatch(path)) and match[1] not in in_use}
    work_paths = {*writes, *filter(legacy.FILES.fullmatch, listing)}
    remove(output, [*unneeded, *(path for path in work_paths if listing[path].is_file)])
    for write_id in set(writes.values()):
        discard_spools(work.parent / write_id)
    folders = find_own(state, listing, _DATA_FOLDER) | layout.parent_folders(unneeded)
    folders -= layout.parent_folders(own - unneeded)
    folders |= {path for path in work_paths if not listing[path].is_file}
    parallel_map(partial(remove_if_empty, output), sorted(path for path in folders if dirname(path) not in folders))
    if missing:
        return f"its shard {min(missing.values())} is missing; write that data again, or drop its partition"
    if behind_link:
        return f"{behind_link} is not in the dataset, but is behind a link, so seqrecords does not remove it"
    return None


def _keep(output: Location, work: Location, listing: Listing, path: str) -> None:
    """Copies a shard to the folder of kept shards. A stopped upload of the same shard never replaces a whole copy."""
    size, kept = listing[path].size, listing.get(_kept_path(path))
    if not kept or kept.size < size:
        try:
            copy(output / path, output / _kept_path(path), size, work)
        except TransientError:
            if (output / path).exists():  # Otherwise another writer has moved it.
                raise


def _without_links(output: Location, unneeded: set[str], shards: Collection[str]) -> tuple[set[str], str | None]:
    """Leaves out the files behind a link, and those that a listed shard reaches through a link.

    Also returns one of those shards that is outside the folder, where a glob finds it though the spec does not list it.
    """
    if not output.is_local or not unneeded:
        return unneeded, None
    root = output.resolved()
    linked = {path for path in unneeded if is_behind_link(output, path)}
    outside = [path for path in linked if (output / path).resolved().relative_to(root) is None]
    targets = {(output / path).resolved() for path in shards}
    stray = min((path for path in outside if layout.SHARD.fullmatch(basename(path))), default=None)
    return {path for path in unneeded - linked if root / path not in targets}, stray


def _mark_success(output: Location, work: Location, found: set[str], wanted: set[str]) -> None:
    """Gives a _SUCCESS file to exactly the wanted splits."""
    remove_successes(output, found - wanted)
    for split in found - wanted - {""}:
        if wanted:  # It is a former split.
            remove_if_empty(output, split)
    for split in sorted(wanted - found, reverse=True):  # That of the output folder comes last.
        publish_bytes(b"", output / split / layout.SUCCESS, work)

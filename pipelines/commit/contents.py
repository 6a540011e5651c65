"""Lists an output folder, and distinguishes the files that seqrecords wrote from all other files."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from posixpath import basename

from pyarrow import fs

from readers.storage import layout
from readers.storage.locations import Location
from seqcodecs import Error, Spec
from seqcodecs.spec import Shard

from .history import History, digest_specs

CLAIM_SUFFIX = ".split"
"""A work file named `<split>.split` says that seqrecords owns the folder of that split, even while it has no spec."""

# A file in the work folder of a job, the journal, the pending history, or the commit marker of an older version.
_WORK_PATH = re.compile(rf"{layout.WORK}/([0-9a-f]{{24}}(/.*|\.committed)|commit\.json|history\.json)", re.S)
_JOB_FOLDER = re.compile(rf"{layout.WORK}/([0-9a-f]{{24}})")
_STEM = r"\d+-[0-9a-f]{20,}(\.gz|\.zlib)?"
_PARTITION_FOLDER = r"([^/=]+=[^/]*/)"
# The files and folders that seqrecords writes, relative to the folder of their dataset.
_OWN_FILE = re.compile(
    rf"{re.escape(layout.SPEC)}|{layout.SUCCESS}|{layout.INDEXES}/{_STEM}\.index|{layout.KEPT}/{_STEM}\.shard"
    rf"|{_PARTITION_FOLDER}*{layout.SHARD.pattern}"
)
# The empty path is the folder of a split.
_OWN_FOLDER = re.compile(rf"|{layout.INDEXES}/|{layout.KEPT}/|{_PARTITION_FOLDER}+")


@dataclass(frozen=True)
class Contents:
    """The files of an output folder. Paths are relative to that folder, and "own" means written by seqrecords."""

    specs: dict[str, bytes]  # The text of each committed spec, by split. The key "" is the output folder itself.
    published_specs: dict[str, bytes]  # The text of each spec file. It can be older than `specs` if a journal exists.
    own_files: dict[str, int]  # The size of each file, by path. Work files are not included.
    work_files: list[str]
    unknown_files: list[str]
    own_folders: list[str]  # The folders that seqrecords may have created, except its work folders.
    history: History
    published_history: History  # The content of the history file. It can be older than `history`.
    has_unconfirmed_commit: bool  # A run began to commit specs that are not the current ones.
    work_folders: set[str] | None  # The names of the jobs' work folders, or None if no run has left any work.
    exists: bool

    def receipt_names(self, work: Location) -> list[str]:
        prefix = f"{layout.WORK}/{work.name}/"
        return [basename(path) for path in self.work_files if path.startswith(prefix) and path.endswith(".json")]

    def was_committed_by(self, fingerprint: str) -> bool:
        """Returns whether a run of this command made the last commit, and was stopped before its clean-up ended."""
        history = self.history
        is_last = history.fingerprint == fingerprint and history.specs == digest_specs(self.specs)
        return is_last and self.work_folders is not None and self.work_folders <= {history.work}

    def first_missing_shard(self, shards: Iterable[tuple[str, Shard]]) -> str | None:
        """Returns the path of the first shard that does not exist or has the wrong size, if there is one."""
        for split, shard in shards:
            path = path_in_split(split, shard.path)
            if self.own_files.get(path) != shard.bytes:
                return path
        return None


def list_contents(output: Location, splits_being_written: Collection[str] = ()) -> Contents:
    """Lists an output folder. A file belongs to seqrecords only if both its name and its folder match the layout."""
    if output.is_local:
        _require_folder(output)
    listing, spec_text, history_text = output.run_together(
        output.list, partial(layout.read_json, output / layout.SPEC), partial(layout.read_json, output / layout.HISTORY)
    )
    exists = bool(listing) or _require_folder(output)
    sizes = {path: info.size for path, info in listing.items() if info.type != fs.FileType.Directory}
    work_files = [path for path in sizes if is_work_path(path)]
    journal = layout.read_journal(output) if layout.JOURNAL in sizes else None
    published_specs, unrelated_folders = _find_datasets(output, listing, journal or {})
    if spec_text is not None:
        published_specs = {"": spec_text} | published_specs
    specs = published_specs if journal is None else journal

    pending = None
    if layout.PENDING_HISTORY in sizes:
        pending = History.from_json(layout.read_json(output / layout.PENDING_HISTORY) or b"")
    is_pending_committed = pending is not None and pending.specs == digest_specs(specs)
    published_history = History() if history_text is None else History.from_json(history_text)
    history = pending if is_pending_committed else published_history
    if history is None and specs:
        raise Error(
            f"{output / layout.HISTORY} is damaged; restore it, or remove it to start a new history without --keep"
        )
    is_history_own = history is not None
    history, published_history = history or History(), published_history or History()

    claimed = {basename(path).removesuffix(CLAIM_SUFFIX) for path in work_files if path.endswith(CLAIM_SUFFIX)}
    splits = {*published_specs, *(journal or {}), *claimed, *splits_being_written}
    splits |= set(map(split_of, (*history.kept, *published_history.kept)))

    def is_own(path: str, pattern: re.Pattern[str]) -> bool:
        if path.startswith(unrelated_folders):
            return False
        top_folder, slash, rest = path.partition("/")
        path_in_dataset = rest if slash and top_folder in splits else path
        return bool(pattern.fullmatch(path_in_dataset))

    own_files = {path: size for path, size in sizes.items() if is_own(path, _OWN_FILE)}
    if layout.HISTORY in sizes and is_history_own:
        own_files[layout.HISTORY] = sizes[layout.HISTORY]
    other_files = sizes.keys() - own_files.keys() - set(work_files)
    # Hidden files such as .DS_Store do not prevent a conversion, and they are not removed.
    unknown_files = sorted(path for path in other_files if basename(path)[0] != ".")
    own_folders = [path for path in listing if path not in sizes and is_own(f"{path}/", _OWN_FOLDER)]
    work_folders = {match[1] for path in listing if (match := _JOB_FOLDER.fullmatch(path))}
    # A file such as .DS_Store keeps the folder for work files from being removed, though every clean-up has ended.
    has_only_other_files = not work_files and any(path.startswith(f"{layout.WORK}/") for path in other_files)
    return Contents(
        specs=specs,
        published_specs=published_specs,
        own_files=own_files,
        work_files=work_files,
        unknown_files=unknown_files,
        own_folders=own_folders,
        history=history,
        published_history=published_history,
        has_unconfirmed_commit=pending is not None and not is_pending_committed,
        work_folders=work_folders if layout.WORK in listing and not has_only_other_files else None,
        exists=exists,
    )


def _require_folder(output: Location) -> bool:
    """Raises an error if the output is a file. Returns whether it exists."""
    info = output.info()
    if info.is_file:
        raise Error(f"the output {output} is a file, not a folder")
    return info.type != fs.FileType.NotFound


def path_in_split(split: str, path: str) -> str:
    return f"{split}/{path}" if split else path


def split_of(shard_path: str) -> str:
    """Returns the split of a shard, given its path in the output folder."""
    top_folder, slash, _ = shard_path.partition("/")
    return top_folder if slash and "=" not in top_folder else ""


def find_split_parent(folder: Location, spec: Spec) -> Location | None:
    """Returns the output folder that has `folder` as one of its splits, if there is one. `folder` may be a link."""
    if layout.is_split_folder(folder, spec):
        return folder.parent
    resolved = folder.resolved()
    return replace(resolved, display_path=resolved.path).parent if layout.is_split_folder(resolved, spec) else None


def shard_paths(specs: Mapping[str, Spec]) -> set[str]:
    return {path_in_split(split, shard.path) for split, spec in specs.items() for shard in spec.shards}


def is_work_path(path: str) -> bool:
    return bool(_WORK_PATH.fullmatch(path))


def parse_specs(output: Location, texts: Mapping[str, bytes]) -> dict[str, Spec]:
    return {split: layout.parse_spec(text, output / path_in_split(split, layout.SPEC)) for split, text in texts.items()}


def _find_datasets(
    output: Location, paths: Collection[str], journal_splits: Collection[str]
) -> tuple[dict[str, bytes], tuple[str, ...]]:
    """Returns the spec texts of the output's splits, and the folders of unrelated datasets inside the output."""
    specs = {}
    unrelated_folders = []
    for path in paths:
        folder, _, name = path.rpartition("/")
        if name == layout.SPEC and folder and "/" not in folder:
            text = layout.read_json(output / path) or b""
            if folder in journal_splits or _parse_split_name(text) == folder:
                specs[folder] = text
                continue
        if folder and name in (layout.SPEC, layout.WORK):
            unrelated_folders.append(f"{folder}/")
    return specs, tuple(unrelated_folders)


def _parse_split_name(spec_text: bytes) -> str | None:
    with suppress(Error):
        return Spec.from_json(spec_text).split
    return None

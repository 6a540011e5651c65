"""Lists an output folder, and distinguishes the files that seqrecords wrote from all other files."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from posixpath import basename

from pyarrow import fs

from readers.storage import layout
from readers.storage.locations import Location
from seqcodecs import Error, Spec
from seqcodecs.spec import Shard

CLAIM_SUFFIX = ".split"
"""A work file named `<split>.split` says that seqrecords owns the folder of that split, even while it has no spec."""

# A file in the work folder of a job, a commit marker, or the journal.
_WORK_PATH = re.compile(rf"{layout.WORK}/([0-9a-f]{{24}}(/.*|\.committed)|commit\.json)", re.S)
_PARTITION_FOLDER = r"([^/=]+=[^/]*/)"
# The files and folders that seqrecords writes, relative to the folder of their dataset.
_OWN_FILE = re.compile(
    rf"{re.escape(layout.SPEC)}|{layout.SUCCESS}|{layout.INDEXES}/\d+-[0-9a-f]{{20,}}(\.gz|\.zlib)?\.index"
    rf"|{_PARTITION_FOLDER}*{layout.SHARD.pattern}"
)
_OWN_FOLDER = re.compile(rf"|{layout.INDEXES}/|{_PARTITION_FOLDER}+")  # The empty path is the folder of a split.


@dataclass(frozen=True)
class Contents:
    """The files of an output folder. Paths are relative to that folder, and "own" means written by seqrecords."""

    specs: dict[str, bytes]  # The text of each committed spec, by split. The key "" is the output folder itself.
    published_specs: dict[str, bytes]  # The text of each spec file. It can be older than `specs` if a journal exists.
    own_files: dict[str, int]  # The size of each file, by path. Work files are not included.
    work_files: list[str]
    unknown_files: list[str]
    own_folders: list[str]  # The folders that seqrecords may have created, except its work folders.

    def first_missing_shard(self, shards: Iterable[tuple[str, Shard]]) -> str | None:
        """Returns the path of the first shard that does not exist or has the wrong size, if there is one."""
        for split, shard in shards:
            path = path_in_split(split, shard.path)
            if self.own_files.get(path) != shard.bytes:
                return path
        return None


def list_contents(output: Location, splits_being_written: Collection[str] = ()) -> Contents:
    """Lists an output folder. A file belongs to seqrecords only if both its name and its folder match the layout."""
    if output.info().is_file:
        raise Error(f"the output {output} is a file, not a folder")
    listing = output.list()
    sizes = {path: info.size for path, info in listing.items() if info.type != fs.FileType.Directory}
    work_files = [path for path in sizes if is_work_path(path)]
    journal = layout.read_journal(output) if layout.JOURNAL in sizes else None
    published_specs, unrelated_folders = _find_datasets(output, listing, journal or {})
    claimed = {basename(path).removesuffix(CLAIM_SUFFIX) for path in work_files if path.endswith(CLAIM_SUFFIX)}
    splits = {*published_specs, *(journal or {}), *claimed, *splits_being_written}

    def is_own(path: str, pattern: re.Pattern[str]) -> bool:
        if path.startswith(unrelated_folders):
            return False
        top_folder, slash, rest = path.partition("/")
        path_in_dataset = rest if slash and top_folder in splits else path
        return bool(pattern.fullmatch(path_in_dataset))

    own_files = {path: size for path, size in sizes.items() if is_own(path, _OWN_FILE)}
    other_files = sizes.keys() - own_files.keys() - set(work_files)
    # Hidden files such as .DS_Store do not prevent a conversion, and they are not removed.
    unknown_files = sorted(path for path in other_files if basename(path)[0] != ".")
    own_folders = [path for path in listing if path not in sizes and is_own(f"{path}/", _OWN_FOLDER)]
    specs = published_specs if journal is None else journal
    return Contents(specs, published_specs, own_files, work_files, unknown_files, own_folders)


def path_in_split(split: str, path: str) -> str:
    return f"{split}/{path}" if split else path


def is_work_path(path: str) -> bool:
    return bool(_WORK_PATH.fullmatch(path))


def parse_specs(output: Location, texts: Mapping[str, bytes]) -> dict[str, Spec]:
    return {split: layout.parse_spec(text, output / path_in_split(split, layout.SPEC)) for split, text in texts.items()}


def _find_datasets(
    output: Location, paths: Collection[str], journal_splits: Collection[str]
) -> tuple[dict[str, bytes], tuple[str, ...]]:
    """Returns the spec texts of the output and its splits, and the folders of unrelated datasets inside the output."""
    specs = {}
    unrelated_folders = []
    for path in paths:
        folder, _, name = path.rpartition("/")
        if name == layout.SPEC and "/" not in folder:
            text = (output / path).read() or b""
            if not folder or folder in journal_splits or _parse_split_name(text) == folder:
                specs[folder] = text
                continue
        if folder and name in (layout.SPEC, layout.WORK):
            unrelated_folders.append(f"{folder}/")
    return specs, tuple(unrelated_folders)


def _parse_split_name(spec_text: bytes) -> str | None:
    with suppress(Error):
        return Spec.from_json(spec_text).split
    return None

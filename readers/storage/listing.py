"""Expands paths, folders and globs into a list of data files."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pyarrow import fs

from readers.storage import partitions
from readers.storage.locations import Location
from readers.threads import parallel_map
from seqcodecs import Error

# For each table format, a pattern for the path of its log.
_TABLE_FORMATS = {"Delta": r"_delta_log", "Hudi": r"\.hoodie", "Iceberg": r"metadata/[^/]*\.metadata\.json(\.gz)?"}
_REMEDIES = {
    name: f"Pass the stream of the library {library} to seqrecords.to_records: see {name} in docs/inputs.md. "
    for name, library in [("Delta", "deltalake"), ("Iceberg", "pyiceberg")]
}
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True, slots=True)
class File:
    location: Location
    size: int
    partition: partitions.PartitionValues = ()
    named: bool = False  # Whether the user gave the path of this file, rather than a folder or a glob.


@dataclass(frozen=True)
class Listing:
    files: list[File]
    markers: list[Location]  # Hidden files and folders, such as _SUCCESS. They are not data.


def list_files(sources: Sequence[Location], infos: Sequence[fs.FileInfo] | None = None) -> Listing:
    """Lists each file once: in the order of `sources`, and sorted by path within a folder or glob.

    `infos` are the results of `Location.info` for the sources, if the caller has them.
    """
    threads = sources[0].max_requests
    infos = infos or parallel_map(Location.info, sources, threads)
    expanded = parallel_map(lambda pair: _expand(*pair), list(zip(sources, infos, strict=True)), threads)
    prefix_length = common_path_length([root for root, _ in expanded])
    files: dict[Location, File] = {}
    markers = []
    for source, (root, entries) in zip(sources, expanded, strict=True):
        # Two sources may be one folder. But two links to one file are two files, as in the caches of DVC and git-annex.
        resolved_root = root.resolved()
        for relative_path, info in entries.items():
            named = info.path == source.path
            location = source if named else root / relative_path
            if not named and _is_hidden(relative_path):
                markers.append(location)
            elif info.type == fs.FileType.File:
                partition = partitions.parse(info.path[prefix_length:])
                files.setdefault(resolved_root / relative_path, File(location, info.size, partition, named))
    return Listing(list(files.values()), markers)


def common_path_length(folders: Sequence[Location]) -> int:
    """Returns the length of the folders' common path. Only key=value folders below that path count as partitions."""
    length = len(posixpath.commonpath([f"/{folder.path}" for folder in folders]))
    # The common path starts with one slash. The paths of an object store start with none.
    return length if folders[0].path.startswith("/") else length - 1


def _is_hidden(relative_path: str) -> bool:
    """Checks for a name that starts with "." or "_" anywhere in the path. A folder like _key=value is not hidden."""
    *folders, name = relative_path.split("/")
    if name[0] in "._":
        return True
    return any(folder.startswith(".") or (folder.startswith("_") and "=" not in folder) for folder in folders)


def _expand(source: Location, info: fs.FileInfo) -> tuple[Location, dict[str, fs.FileInfo]]:
    """Returns a root folder, and the entries under it that `source` matches, by relative path."""
    if info.type == fs.FileType.File:
        return source.parent, {source.name: info}
    root = source
    pattern: list[str] = []  # The components of the glob below `root`.
    while info.type == fs.FileType.NotFound and _WILDCARD.search(root.path):
        pattern.insert(0, root.name)
        root = root.parent
        info = root.info()
    entries = dict(_glob(root, "", pattern, root.max_requests)) if pattern else root.list()
    if info.type == fs.FileType.NotFound or (pattern and not entries):
        raise Error(f"{source} matches no files" if pattern else f"{source} does not exist")
    _refuse_table_formats(root, entries, is_complete=not pattern)
    if pattern:
        # A glob can match the files of a table without matching its log, so check each folder above the matches too.
        prefixes = {path[: slash.start()] for path in entries for slash in re.finditer("/", f"{path}/")}
        folders = [path for path in sorted(prefixes) if path not in entries or not entries[path].is_file]
        possible_tables = [root / path for path in folders if "=" not in path.rpartition("/")[2]]
        parallel_map(lambda folder: _refuse_table_formats(folder, {}), possible_tables)
    if root.is_local:
        _refuse_broken_links(root, entries, pattern)
    return root, dict(sorted(entries.items()))


def _glob(root: Location, prefix: str, pattern: list[str], threads: int) -> Iterator[tuple[str, fs.FileInfo]]:
    """Yields the entries under `root / prefix` that match `pattern`, and everything in the folders that match.

    Only folders that can contain a match are listed.
    """
    first, rest = pattern[0], pattern[1:]
    if first == "**" and rest:  # ** also matches zero folders.
        yield from _glob(root, prefix, rest, threads)
    folder = root / prefix.rstrip("/") if prefix else root
    matches = {prefix + name: info for name, info in folder.list(recursive=False).items() if fnmatchcase(name, first)}
    if not rest:
        yield from matches.items()
    subfolders = [path for path, info in matches.items() if info.type == fs.FileType.Directory]

    def list_subfolder(path: str) -> list[tuple[str, fs.FileInfo]]:
        if rest:
            return list(_glob(root, f"{path}/", pattern if first == "**" else rest, threads // len(subfolders)))
        return [(f"{path}/{child_path}", info) for child_path, info in (root / path).list().items()]

    for entries in parallel_map(list_subfolder, subfolders, threads):
        yield from entries


def _refuse_broken_links(root: Location, entries: dict[str, fs.FileInfo], pattern: list[str]) -> None:
    """Raises for a broken symbolic link. pyarrow does not list such links, so their rows would be silently missing."""
    parents = (path.rpartition("/")[0] for path in entries)
    patterns_by_folder = dict.fromkeys(parents, pattern[-1] if pattern else "*")
    patterns_by_folder |= {path: "*" for path, info in entries.items() if info.type == fs.FileType.Directory}
    for folder_path, name_pattern in patterns_by_folder.items():
        folder = root / folder_path if folder_path else root
        if _is_hidden(f"{folder_path}/file"):  # Every file in this folder is hidden.
            continue
        with folder.translate_errors(), os.scandir(folder.path) as children:
            for child in children:
                broken = child.is_symlink() and not os.path.exists(child.path)
                if broken and fnmatchcase(child.name, name_pattern) and not _is_hidden(child.name):
                    raise Error(f"{folder / child.name} is a link to {os.readlink(child.path)}, which does not exist")


def _find_logs(folder: Location) -> list[str]:
    """Returns the paths in `folder` that may be the log of a table."""
    names = ("_delta_log", ".hoodie", "metadata")
    infos = dict(zip(names, parallel_map(lambda name: (folder / name).info(), names), strict=True))
    logs = [name for name, info in infos.items() if info.type != fs.FileType.NotFound]
    if infos["metadata"].type == fs.FileType.Directory:
        logs += [f"metadata/{name}" for name in (folder / "metadata").list(recursive=False)]
    return logs


def _is_beside_metadata(folder: Location) -> bool:
    """Returns whether this may be the data folder of an Iceberg table."""
    return folder.name == "data" and not folder.is_bucket and (folder.parent / "metadata").exists()


def _refuse_table_formats(root: Location, entries: dict[str, fs.FileInfo], *, is_complete: bool = False) -> None:
    """Raises if `root` is in a Delta, Hudi or Iceberg table, or if `entries` include such a table.

    These tables keep files whose rows were deleted, and only the table's log says which files those are.
    `is_complete` says that `entries` has everything below `root`.
    """
    table_root = root
    while "=" in table_root.name or _is_beside_metadata(table_root):
        table_root = table_root.parent
    logs = [] if is_complete and table_root == root else _find_logs(table_root)
    for folder, paths in ((table_root, logs), (root, entries)):
        for format_name, log_pattern in _TABLE_FORMATS.items():
            log_path = re.compile(f"(?P<table>.*/)?{log_pattern}")
            for match in filter(None, map(log_path.fullmatch, paths)):
                table = folder / match["table"].removesuffix("/") if match["table"] else folder
                raise Error(
                    f"{table} is a table in {format_name} format, not a plain folder"
                    f" of Parquet: its files may hold rows that were deleted. {_REMEDIES.get(format_name, '')}"
                    "Spark can read it for pipelines.spark.write, or you can name its current files one by one"
                )

"""Expands paths, folders and globs into a list of data files."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from pyarrow import fs

from readers.storage import layout, partitions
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
SPARK_LOG = "_spark_metadata"
TEMPORARY = "_temporary"
_MARKERS_ABOVE = (SPARK_LOG, TEMPORARY, layout.SUCCESS)  # These describe the key=value folders below them too.


@dataclass(frozen=True, slots=True)
class File:
    """An entry of a listing. Only a hidden one may be a folder."""

    location: Location
    size: int
    partition: partitions.PartitionValues = ()
    named: bool = False  # Whether the user gave the path of this file, rather than a folder or a glob.
    # Its path below the folder that the user named, or that a glob matched. It is "" if the user chose it itself.
    path_in_folder: str = ""
    hidden: bool = False  # Whether its name says that it is no data, as _SUCCESS does.


def list_files(sources: Sequence[Location], infos: Sequence[fs.FileInfo] | None = None) -> list[File]:
    """Lists each file once: in the order of `sources`, and sorted by path within a folder or glob.

    `infos` are the results of `Location.info` for the sources, if the caller has them.
    """
    threads = sources[0].max_requests
    infos = infos or parallel_map(Location.info, sources, threads)
    expanded = parallel_map(lambda pair: _expand(*pair), list(zip(sources, infos, strict=True)), threads)
    prefix_length = common_path_length([found.root for found in expanded])
    files: dict[Location, File] = {}
    for source, (root, entries, pattern, markers_above) in zip(sources, expanded, strict=True):
        # Two sources may be one folder. But two links to one file are two files, as in the caches of DVC and git-annex.
        resolved_root = root.resolved()
        for path, info in entries.items():
            named = info.path == source.path
            hidden = not named and _is_hidden(path, pattern)
            if hidden or info.is_file:
                partition = partitions.parse(info.path[prefix_length:])
                in_folder = "" if named else _path_below_match(path, pattern)
                file = File(source if named else root / path, info.size or 0, partition, named, in_folder, hidden)
                if files.setdefault(resolved_root / path, file).hidden and not hidden:
                    files[resolved_root / path] = file
        for marker in markers_above:
            files.setdefault(marker.resolved(), File(marker, 0, path_in_folder=f"../{marker.name}", hidden=True))
    return list(files.values())


def common_path_length(folders: Sequence[Location]) -> int:
    """Returns the length of the folders' common path. Only key=value folders below that path count as partitions."""
    length = len(posixpath.commonpath([f"/{folder.path}" for folder in folders]))
    # The common path starts with one slash. The paths of an object store start with none.
    return length if folders[0].path.startswith("/") else length - 1


def _is_hidden(path: str, pattern: Sequence[str] = ()) -> bool:
    """Returns whether a name in the path marks it as no data, unless the glob `pattern` spells out that mark."""
    *folders, name = path.split("/")
    marked = [folder for folder in folders if folder.startswith((".", "beam-temp-")) or re.match("_[^=]*$", folder)]
    if name.startswith((".", "_", "beam-temp-")) or name.endswith("._COPYING_"):
        marked.append(name)
    explicit = [part for part in pattern if part.startswith((".", "_", "beam-temp-")) or part.endswith("_COPYING_")]
    return any(not any(fnmatchcase(name, part) for part in explicit) for name in marked)


def _path_below_match(path: str, pattern: Sequence[str]) -> str:
    """Returns what is left of a path after the folder that the glob `pattern` matched."""
    names = path.split("/")
    if "**" not in pattern:
        return "/".join(names[len(pattern) :])
    matched = max(index for index, name in enumerate(names) if fnmatchcase(name, pattern[-1]))
    return "/".join(names[matched + 1 :])


class _Expanded(NamedTuple):
    root: Location
    entries: dict[str, fs.FileInfo]  # Those under `root` that the source matches, by relative path.
    pattern: Sequence[str] = ()  # The components of the glob below `root`.
    markers_above: Sequence[Location] = ()  # Those of the table that `root` is a partition of.


def _expand(source: Location, info: fs.FileInfo) -> _Expanded:
    if info.type == fs.FileType.File:
        return _Expanded(source.parent, {source.name: info})
    root = source
    pattern: list[str] = []
    while info.type == fs.FileType.NotFound and _WILDCARD.search(root.path):
        pattern.insert(0, root.name)
        root = root.parent
        info = root.info()
    entries = dict(_glob(root, "", pattern, root.max_requests)) if pattern else root.list()
    if info.type == fs.FileType.NotFound or (pattern and not entries):
        raise Error(f"{source} matches no files" if pattern else f"{source} does not exist")
    table = _find_table(root)
    logs = [] if table == root and not pattern else _find_logs(table)
    _refuse_table_formats(table, logs)
    _refuse_table_formats(root, entries)
    if pattern:
        # A glob can match the files of a table without matching its log, so check each folder above the matches too.
        prefixes = {path[: slash.start()] for path in entries for slash in re.finditer("/", f"{path}/")}
        folders = [path for path in sorted(prefixes) if path not in entries or not entries[path].is_file]
        tables = [_find_table(root / path) for path in folders if "=" not in path.rpartition("/")[2]]
        parallel_map(lambda folder: _refuse_table_formats(folder, _find_logs(folder)), tables)
    if root.is_local:
        _refuse_broken_links(root, entries, pattern)
    # A glob chooses folders even if their job is unfinished. But only the log can tell which of their files count.
    wanted = (SPARK_LOG,) if pattern else _MARKERS_ABOVE
    markers_above = [table / name for name in logs if name in wanted and (pattern or "=" in root.name)]
    return _Expanded(root, dict(sorted(entries.items())), pattern, markers_above)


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
    """Returns the paths in `folder` that may be the log of a table, or say whether its job has finished."""
    names = ("_delta_log", ".hoodie", "metadata", *_MARKERS_ABOVE)
    infos = dict(zip(names, parallel_map(lambda name: (folder / name).info(), names), strict=True))
    logs = [name for name, info in infos.items() if info.type != fs.FileType.NotFound]
    if infos["metadata"].type == fs.FileType.Directory:
        logs += [f"metadata/{name}" for name in (folder / "metadata").list(recursive=False)]
    return logs


def _find_table(folder: Location) -> Location:
    """Returns the root of the table that `folder` may be a partition of, or the data folder, as in Iceberg."""
    while "=" in folder.name or (
        folder.name == "data" and not folder.is_bucket and (folder.parent / "metadata").exists()
    ):
        folder = folder.parent
    return folder


def _refuse_table_formats(folder: Location, paths: Iterable[str]) -> None:
    """Raises if the paths in a folder include the log of a Delta, Hudi or Iceberg table.

    These tables keep files whose rows were deleted, and only the table's log says which files those are.
    """
    for format_name, log_pattern in _TABLE_FORMATS.items():
        log_path = re.compile(f"(?P<table>.*/)?{log_pattern}")
        for match in filter(None, map(log_path.fullmatch, paths)):
            table = folder / match["table"].removesuffix("/") if match["table"] else folder
            raise Error(
                f"{table} is a table in {format_name} format, not a plain folder"
                f" of Parquet: its files may hold rows that were deleted. {_REMEDIES.get(format_name, '')}"
                "Spark can read it for seqrecords.spark.write, or you can name its current files one by one"
            )

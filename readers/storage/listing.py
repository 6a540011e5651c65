"""Finds the data files that paths, folders and globs name."""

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

_TABLE_FORMATS = {"Delta": r"_delta_log", "Hudi": r"\.hoodie", "Iceberg": r"metadata/[^/]*\.metadata\.json(\.gz)?"}
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True, slots=True)
class File:
    location: Location
    size: int
    modified: int = 0
    partition: partitions.PartitionValues = ()
    named: bool = False  # The user gave its own path, not that of a folder or a glob.


@dataclass(frozen=True)
class Listing:
    files: list[File]
    markers: list[Location]  # Files and folders whose names hide them from readers of the data.


def list_files(sources: Sequence[Location]) -> Listing:
    """In the order given, and by path within a folder or glob. Each file counts once."""
    found = parallel_map(_expand, sources)
    shared = shared_length([root for root, _ in found])
    files: dict[Location, File] = {}
    markers = []
    for source, (root, entries) in zip(sources, found, strict=True):
        for relative, info in entries.items():
            location = source if info.path == source.path else root / relative
            if location is not source and _hidden(relative):
                markers.append(location)
            elif info.type == fs.FileType.File and location not in files:
                keys = partitions.parse(info.path[shared:])
                files[location] = File(location, info.size, info.mtime_ns or 0, keys, location is source)
    return Listing(list(files.values()), markers)


def shared_length(folders: Sequence[Location]) -> int:
    """Of the path that all lie in. Only the key=value folders below it tell their files apart."""
    return len(posixpath.commonpath([f"/{folder.path}" for folder in folders])) - (not folders[0].path.startswith("/"))


def _hidden(relative: str) -> bool:
    *folders, name = relative.split("/")
    return name[0] in "._" or any(part[:1] == "." or (part[:1] == "_" and "=" not in part) for part in folders)


def _expand(source: Location) -> tuple[Location, dict[str, fs.FileInfo]]:
    """A folder, and the entries under it that the source names."""
    info = source.info()
    if info.type == fs.FileType.File:
        return source.parent, {source.name: info}
    root, pattern = source, list[str]()
    while info.type == fs.FileType.NotFound and _WILDCARD.search(root.path):
        root, pattern = root.parent, [root.name, *pattern]
        info = root.info()
    entries = dict(_glob(root, "", pattern)) if pattern else root.list()
    if info.type == fs.FileType.NotFound or (pattern and not entries):
        raise Error(f"{source} matches no files" if pattern else f"{source} does not exist")
    _refuse_table_formats(root, entries)
    if pattern:  # It passes over the logs of the tables that it leads into.
        passed = {path[: slash.start()] for path in entries for slash in re.finditer("/", f"{path}/")}
        folders = [path for path in sorted(passed) if path not in entries or not entries[path].is_file]
        tops = [root / path for path in folders if "=" not in path.rpartition("/")[2]]
        parallel_map(lambda top: _refuse_table_formats(top, {}), tops)
    if root.is_local:
        _refuse_broken_links(root, entries, pattern)
    return root, dict(sorted(entries.items()))


def _glob(root: Location, prefix: str, pattern: list[str]) -> Iterator[tuple[str, fs.FileInfo]]:
    """Lists only the folders that can match. A folder that matches gives all that it holds."""
    first, rest = pattern[0], pattern[1:]
    if first == "**" and rest:
        yield from _glob(root, prefix, rest)
    for name, info in (root / prefix.rstrip("/") if prefix else root).list(recursive=False).items():
        path = prefix + name
        if not fnmatchcase(name, first):
            continue
        if not rest:
            yield path, info
        if info.type == fs.FileType.Directory and rest:
            yield from _glob(root, f"{path}/", pattern if first == "**" else rest)
        elif info.type == fs.FileType.Directory:
            yield from ((f"{path}/{inner}", held) for inner, held in (root / path).list().items())


def _refuse_broken_links(root: Location, entries: dict[str, fs.FileInfo], pattern: list[str]) -> None:
    """pyarrow does not list them, so their rows would be left out in silence."""
    wanted = dict.fromkeys((path.rpartition("/")[0] for path in entries), pattern[-1] if pattern else "*")
    wanted |= {path: "*" for path, info in entries.items() if info.type == fs.FileType.Directory}
    for above, names in wanted.items():
        place = root / above if above else root
        if _hidden(f"{above}/file"):
            continue
        with place.translate_errors(), os.scandir(place.path) as found:
            for entry in found:
                broken = entry.is_symlink() and not os.path.exists(entry.path)
                if broken and fnmatchcase(entry.name, names) and not _hidden(entry.name):
                    raise Error(f"{place / entry.name} is a link to {os.readlink(entry.path)}, which does not exist")


def _refuse_table_formats(root: Location, entries: dict[str, fs.FileInfo]) -> None:
    """Their folders keep files whose rows were deleted, which only their logs tell from the rest."""
    top = root
    while "=" in top.name or (top.name == "data" and (top.parent / "metadata").exists()):
        top = top.parent
    logs = [name for name in ("_delta_log", ".hoodie") if (top / name).exists()]
    if (top / "metadata").info().type == fs.FileType.Directory:
        logs += [f"metadata/{name}" for name in (top / "metadata").list(recursive=False)]
    for folder, paths in ((top, logs), (root, entries)):
        for name, marker in _TABLE_FORMATS.items():
            if match := next(filter(None, map(re.compile(f"(.*/)?{marker}").fullmatch, paths)), None):
                raise Error(
                    f"{folder / match[1][:-1] if match[1] else folder} is a table in {name} format, not a plain folder"
                    " of Parquet: its files may hold rows that were deleted. Read it with Spark and use"
                    " pipelines.spark.write, or name its current files one by one"
                )

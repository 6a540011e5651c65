"""Follows what other writers have recorded about their files, and refuses the folders that they did not finish.

It applies only to the files that were found in a folder. Those of a list or a glob are the user's choice.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from urllib.parse import unquote

from readers.storage import layout
from readers.storage.listing import SPARK_LOG, TEMPORARY, File
from readers.storage.locations import Location
from readers.tfds.folder import translate_json_errors
from readers.threads import parallel_map
from seqcodecs import Error

CHOOSE_FILES = "to read some files anyway, name them in a list or with a glob"

_SPARK_BATCH = re.compile(r"(\d+)(\.compact)?")
_DATABRICKS_MARKER = re.compile(r"_(started|committed)_(\w+)")
_DATABRICKS_FILE = re.compile(r".*-tid-(\d+)-.*")
_HIVE_FOLDER = re.compile(r"(?:base|(?P<delete>delete_)?delta_(?P<first>\d+))_(?P<last>\d+)(_\d+)?(_v\d+)?")

_translate_json_errors = partial(
    translate_json_errors, problem="should list the committed files, but is not valid", advice=f"; {CHOOSE_FILES}"
)


def select_committed(entries: list[File]) -> list[File]:
    """Returns the entries of a listing, without the files that their writer did not commit."""
    files = [entry for entry in entries if not entry.hidden and entry.path_in_folder]
    markers = [entry.location for entry in entries if entry.hidden and entry.path_in_folder]
    by_folder: dict[Location, list[File]] = defaultdict(list)
    for _, (first, *others) in groupby(files, lambda file: file.location.path.rpartition("/")[0]):
        by_folder[first.location.parent] += [first, *others]
    _refuse_unfinished_jobs(markers, list(by_folder))
    _refuse_hive_transactions(folder for folder, inside in by_folder.items() if "/" in inside[0].path_in_folder)
    uncommitted = set(_uncommitted_in_databricks(markers, by_folder))
    for marker in markers:
        if marker.name == SPARK_LOG:
            uncommitted.update(_uncommitted_in_sink(marker, files))
    return [entry for entry in entries if entry not in uncommitted] if uncommitted else entries


def _refuse_unfinished_jobs(markers: list[Location], data_folders: list[Location]) -> None:
    """Hadoop's committers, which Spark uses, remove `_temporary` and then write `_SUCCESS`."""
    finished = {marker.parent for marker in markers if marker.name == layout.SUCCESS}
    for folder in [marker.parent for marker in markers if marker.name == TEMPORARY]:
        unfinished = [other for other in data_folders if other not in finished]
        if folder not in finished and any(other == folder or other.relative_to(folder) for other in unfinished):
            raise Error(
                f"{folder} has {TEMPORARY} and no {layout.SUCCESS}, so the job that writes it is running or has failed,"
                f" and rows may be missing. Wait for it, or run it again; {CHOOSE_FILES}"
            )


def _refuse_hive_transactions(subfolders: Iterable[Location]) -> None:
    """Only Hive's metastore knows which folders of a transactional table are current."""
    tables: dict[Location, dict[str, re.Match[str]]] = defaultdict(dict)
    for folder in subfolders:
        if match := _HIVE_FOLDER.fullmatch(folder.name):
            tables[folder.parent][match[0]] = match
    for table, folders in tables.items():
        # Each folder has the rows of a range of writes. A base has those of all earlier ones too.
        ranges = sorted({(int(match["first"] or 0), int(match["last"])) for match in folders.values()})
        overlaps = any(start <= stop for (_, stop), (start, _) in pairwise(ranges))
        kinds = {name.partition("_")[0] for name in folders}
        is_padded = all(len(match["last"]) == 7 for match in folders.values())  # As Hive does it. A date has 8 digits.
        if "delete" in kinds or len(kinds) > 1 or (overlaps and is_padded):
            names = sorted(folders)
            raise Error(
                f"{table} is a transactional table of Hive: {names[0]} and {names[-1]} may hold the same rows, or"
                f" deleted ones. Read it with Hive or Spark; {CHOOSE_FILES}"
            )


def _uncommitted_in_sink(log: Location, files: list[File]) -> list[File]:
    """Follows the log of Spark's streaming file sink. A compacted file in it replaces all before it."""
    batches = {int(match[1]): match for match in map(_SPARK_BATCH.fullmatch, log.list(recursive=False)) if match}
    first = max((number for number, match in batches.items() if match[2]), default=0)
    numbers = sorted(number for number in batches if number >= first)
    if (gap := next((i for i, number in enumerate(numbers, first) if i != number), None)) is not None:
        raise Error(f"{log} lacks batch {gap}, so it cannot say which files were committed; {CHOOSE_FILES}")
    committed: set[str] = set()
    batch_files = [log / batches[number][0] for number in numbers]
    for batch, text in zip(batch_files, parallel_map(Location.read, batch_files, log.max_requests), strict=True):
        with _translate_json_errors(batch):
            version, *lines = (text or b"").splitlines()
            if version != b"v1":
                raise ValueError(f"it starts with {version[:20]!r}, and not with v1")
            for entry in map(json.loads, lines):
                update = committed.discard if entry.get("action") == "delete" else committed.add
                update(_path_in_sink(unquote(entry["path"])))

    sink = log.parent
    inside = {file: path for file in files if (path := file.location.relative_to(sink))}
    # The user may have asked only for some partitions of the sink.
    requested = tuple({path[: -len(file.path_in_folder)] for file, path in inside.items()})
    found = {_path_in_sink(path) for path in inside.values()}
    # The log does not say where the sink was, so a path may start with key=value folders that were above it.
    outer = next((path.removesuffix(own) for own in sorted(found) for path in _ending_with(own, committed)), "")
    committed = {path.removeprefix(outer) for path in committed}
    if missing := [path for path in committed - found if path.startswith(requested)]:
        raise Error(f"{sink / min(missing)} is missing, though {log} lists it; {CHOOSE_FILES}")
    return [file for file, path in inside.items() if path not in committed]


def _path_in_sink(path: str) -> str:
    """Returns the name of a file with the key=value folders above it. The rest changes when the sink is moved."""
    *folders, name = path.split("/")
    while folders and "=" in folders[-1]:
        name = f"{folders.pop()}/{name}"
    return name


def _ending_with(end: str, paths: set[str]) -> list[str]:
    return [end] if end in paths else [path for path in paths if path.endswith(f"/{end}")]


def _uncommitted_in_databricks(markers: list[Location], by_folder: dict[Location, list[File]]) -> Iterator[File]:
    """Follows the markers that Databricks writes into each folder. The name of a file has its transaction's id.

    `_started_ID` hides the files of a transaction, and `_committed_ID` lists those that it added and removed.
    Databricks deletes both after a while, and the files then stay visible.
    """
    matches = {marker: match for marker in markers if (match := _DATABRICKS_MARKER.fullmatch(marker.name))}
    if not matches:
        return
    transactions = {(marker.parent, match[2]) for marker, match in matches.items()}
    commits = [marker for marker, match in matches.items() if match[1] == "committed"]
    added: dict[Location, Location] = {}  # The commit of each file.
    removed: set[Location] = set()
    for commit, text in zip(commits, parallel_map(Location.read, commits), strict=True):
        with _translate_json_errors(commit):
            changes = json.loads(text or b"")
            added |= {commit.parent / name: commit for name in _names(changes["added"])}
            removed.update(commit.parent / name for name in _names(changes["removed"]))
    present = {file.location for files in by_folder.values() for file in files}
    for location, commit in added.items():
        if location not in present and location not in removed:
            # People often rename the one file that a job wrote, and leave its marker.
            siblings = by_folder.get(commit.parent, [])
            if all(_DATABRICKS_FILE.fullmatch(file.location.name) for file in siblings):
                raise Error(f"{location} is missing, though {commit} lists it; {CHOOSE_FILES}")
    for folder in {folder for folder, _ in transactions}:
        for file in by_folder.get(folder, ()):
            match = _DATABRICKS_FILE.fullmatch(file.location.name)
            is_pending = match and (folder, match[1]) in transactions and file.location not in added
            if is_pending or file.location in removed:
                yield file


def _names(value: Sequence[str]) -> Sequence[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ValueError("it has no list of names")
    return value

"""Names the files in a dataset's folder."""

import re
from collections.abc import Iterable, Sequence

from readers.storage.locations import Location
from seqcodecs import Error, Spec
from seqcodecs.errors import UsageError

SPEC = "_spec.json"
PARSER = "_parser.py"
SUCCESS = "_SUCCESS"
INDEXES = "_index"
LOG = "_log"
KEPT = "_kept"  # The folder for shards that were replaced, but that running readers may still need.
WORK = "_work"  # The folder for the leases and temporary files of unfinished writes.
ALL_SPLITS = "all"  # The value of `split` that asks for every split, unless one has this name.
SHARD = re.compile(r"part-(?P<number>\d{5,})-[0-9a-f]{20,}\.tfrecord(\.gz|\.zlib)?")


def index_path(shard_path: str) -> str:
    return f"{INDEXES}/{_stem(shard_path)}.index"


def kept_path(shard_path: str) -> str:
    return f"{KEPT}/{_stem(shard_path)}.shard"


def _stem(shard_path: str) -> str:
    """Returns a shard's name without its prefix and extension, so that no glob for shards matches it."""
    return shard_path.rpartition("/")[2].removeprefix("part-").replace(".tfrecord", "")


def path_in_split(split: str, path: str) -> str:
    """Returns a path relative to the output folder. The split "" is that folder itself."""
    return f"{split}/{path}" if split else path


def split_of(shard_path: str) -> str:
    """Returns the split of a shard, given its path in the output folder."""
    top_folder, slash, _ = shard_path.partition("/")
    return top_folder if slash and "=" not in top_folder else ""


def parent_folders(paths: Iterable[str]) -> set[str]:
    """Returns every folder above the paths: "a" and "a/b" for "a/b/c"."""
    parents = {path.rpartition("/")[0] + "/" for path in paths}
    return {parent[:i] for parent in parents for i, character in enumerate(parent) if character == "/"} - {""}


def choose_splits(folder: Location, names: Sequence[str], split: str | None) -> Sequence[str]:
    """Returns those of the folder's splits that `split` asks for. Without it, the folder must have only one."""
    if split is not None and split in names:
        return [split]
    if split is None and len(names) > 1:
        raise UsageError(ask_for_split(folder, names))
    if split not in (None, ALL_SPLITS):
        raise UsageError(f"{folder} has no split {split!r}; its splits are {', '.join(names)}")
    return names


def ask_for_split(folder: Location, names: Sequence[str]) -> str:
    return (
        f"{folder} has the splits {', '.join(names)}; choose one with split= in load, input_split= in to_records, or"
        f' --input-split, or mix their rows with "{ALL_SPLITS}"'
    )


def is_split_folder(folder: Location, spec: Spec) -> bool:
    """Returns whether the folder's parent is the output of a conversion with splits, as far as the spec can tell."""
    return spec.split == folder.name and not folder.is_bucket


def parse_spec(text: str | bytes, origin: Location) -> Spec:
    try:
        return Spec.from_json(text)
    except Error as error:
        raise Error(f"{origin}: {error}") from None

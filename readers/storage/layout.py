"""Names the files in a dataset's folder, and reads the dataset's current spec."""

import json
import re
from collections.abc import Iterable, Sequence

from readers.storage.locations import Location
from seqcodecs import Error, Spec
from seqcodecs.errors import UsageError

SPEC = "_spec.json"
SUCCESS = "_SUCCESS"
INDEXES = "_index"
HISTORY = "_history.json"
KEPT = "_kept"  # The folder for shards that were replaced, but that running readers may still need.
WORK = "_work"  # The folder for the temporary files of an unfinished conversion.
JOURNAL = f"{WORK}/commit.json"  # Holds each split's spec during a commit that needs several file operations.
PENDING_HISTORY = f"{WORK}/history.json"  # The history as it is once the unfinished commit has happened.
SHARD = re.compile(r"part-(?P<number>\d{5,})-[0-9a-f]{20,}\.tfrecord(\.gz|\.zlib)?")


def index_path(shard_path: str) -> str:
    return f"{INDEXES}/{_stem(shard_path)}.index"


def kept_path(shard_path: str) -> str:
    return f"{KEPT}/{_stem(shard_path)}.shard"


def _stem(shard_path: str) -> str:
    """Returns a shard's name without its prefix and extension, so that no glob for shards matches it."""
    return shard_path.rpartition("/")[2].removeprefix("part-").replace(".tfrecord", "")


def parent_folders(paths: Iterable[str]) -> set[str]:
    """Returns every folder above the paths: "a" and "a/b" for "a/b/c"."""
    parents = {path.rpartition("/")[0] + "/" for path in paths}
    return {parent[:i] for parent in parents for i, character in enumerate(parent) if character == "/"} - {""}


def choose_split(folder: Location, names: Sequence[str], split: str | None) -> str:
    """Returns `split` if it is among the folder's splits. Without `split`, the folder must have only one."""
    if split is None and len(names) > 1:
        raise UsageError(f"{folder} has the splits {', '.join(names)}; choose one with split= or --input-split")
    if split is not None and split not in names:
        raise UsageError(f"{folder} has no split {split!r}; its splits are {', '.join(names)}")
    return names[0] if split is None else split


def read_json(file: Location) -> bytes | None:
    """Returns the text of a JSON file that a writer may be replacing, or None if it does not exist.

    pyarrow asks a store for the size first, so it can return a mixture of two versions. That is not valid JSON.
    """
    previous = None
    text = file.read()
    while text and text != previous and not file.is_local and not _is_json(text):
        previous, text = text, file.read()
    return text


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def read_spec(folder: Location) -> Spec | None:
    """Returns the committed spec of the dataset in `folder`, or None if there is none.

    A journal takes precedence over the spec files that it replaces, so that all splits change at the same time.
    """
    text = read_json(folder / SPEC)
    if not text:  # Some stores remove or empty a file while they replace it.
        text = (read_journal(folder) or {}).get("", text)
    if not text and folder.name in (journal_above := _journal_above_lost_spec(folder, text)):
        return parse_spec(journal_above[folder.name], folder.parent / JOURNAL)
    if not text and not folder.store.replaces_atomically:  # That commit may have ended meanwhile.
        text = read_json(folder / SPEC)
    if text is None:
        return None
    spec = parse_spec(text, folder / SPEC)
    if not is_split_folder(folder, spec):
        return spec
    journal = read_journal(folder.parent)
    if journal is None:
        return spec
    if folder.name not in journal:
        return None
    return parse_spec(journal[folder.name], folder.parent / JOURNAL)


def is_split_folder(folder: Location, spec: Spec) -> bool:
    """Returns whether the folder's parent is the output of a conversion with splits, as far as the spec can tell."""
    return spec.split == folder.name and not folder.is_bucket


def _journal_above_lost_spec(folder: Location, text: bytes | None) -> dict[str, bytes]:
    """Returns the parent's journal if the folder may be a split whose spec is being replaced, and otherwise nothing.

    The parent of any other folder is not read, because the user may have no access to it.
    """
    may_be_split = text == b"" or (not folder.store.is_object_store and (folder / INDEXES).exists())
    return (read_journal(folder.parent) or {}) if may_be_split and not folder.is_bucket else {}


def read_journal(folder: Location) -> dict[str, bytes] | None:
    """Returns the JSON text of each split's spec, or None if there is no journal. Without splits, the key is empty."""
    text = read_json(folder / JOURNAL)
    if not text:
        return None
    try:
        return {split: spec.encode() for split, spec in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise Error(f"{folder / JOURNAL} is damaged; remove it, and convert again with --mode overwrite") from None


def encode_journal(specs: dict[str, bytes]) -> bytes:
    """Returns the contents of a journal file for these specs."""
    return json.dumps({split: text.decode() for split, text in specs.items()}).encode()


def parse_spec(text: bytes, origin: Location) -> Spec:
    try:
        return Spec.from_json(text)
    except Error as error:
        raise Error(f"{origin}: {error}") from None


def find_spec(source: "Spec | Location") -> Spec:
    """Returns the spec that `source` refers to: a Spec, a spec file or a dataset's folder."""
    if isinstance(source, Spec):
        return source
    spec = parse_spec(source.read() or b"", source) if source.info().is_file else read_spec(source)
    if spec is None:
        raise Error(f"{source} is neither a spec nor a dataset with a {SPEC}; if it has splits, name one of them")
    return spec

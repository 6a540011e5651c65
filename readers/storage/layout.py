"""The names in a dataset's folder, and the spec that is in force there."""

import json
import re

from readers.storage.locations import Location
from seqcodecs import Error, Spec

SPEC = "_spec.json"
SUCCESS = "_SUCCESS"
INDEXES = "_index"
WORK = "_work"  # What a conversion keeps until it is done.
JOURNAL = f"{WORK}/commit.json"  # The specs of a commit that takes more than one step, by split.
SHARD = re.compile(r"part-(?P<number>\d{5,})-[0-9a-f]{20,}\.tfrecord(\.gz|\.zlib)?")


def index_path(shard_path: str) -> str:
    """Without the shard's prefix or extension, so that no glob for shards finds it."""
    return f"{INDEXES}/{shard_path.rpartition('/')[2].removeprefix('part-').replace('.tfrecord', '')}.index"


def read_spec(folder: Location) -> Spec | None:
    """A journal comes before the files that it replaces, so that all splits change at one moment."""
    text = (folder / SPEC).read()
    if not text:  # Some stores remove or empty a file while they replace it.
        text = (read_journal(folder) or {}).get("", text)
    if text is None:
        return None
    spec = parse_spec(text, folder / SPEC)
    if spec.split != folder.name or (journal := read_journal(folder.parent)) is None:
        return spec
    return parse_spec(journal[folder.name], folder.parent / JOURNAL) if folder.name in journal else None


def read_journal(folder: Location) -> dict[str, bytes] | None:
    if not (text := (folder / JOURNAL).read()):
        return None
    try:
        return {split: spec.encode() for split, spec in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise Error(f"{folder / JOURNAL} is damaged; remove it, and convert again with --mode overwrite") from None


def write_journal(specs: dict[str, bytes]) -> bytes:
    return json.dumps({split: text.decode() for split, text in specs.items()}).encode()


def parse_spec(text: bytes, origin: Location) -> Spec:
    try:
        return Spec.from_json(text)
    except Error as error:
        raise Error(f"{origin}: {error}") from None


def find_spec(spec: "Spec | Location") -> Spec:
    """A spec, from itself, its file or its dataset's folder."""
    if isinstance(spec, Spec):
        return spec
    found = parse_spec(spec.read() or b"", spec) if spec.info().is_file else read_spec(spec)
    if found is None:
        raise Error(f"{spec} is neither a spec nor a dataset with a {SPEC}; if it has splits, name one of them")
    return found

"""Names the files in a dataset's folder, and reads the dataset's current spec."""

import json
import re

from readers.storage.locations import Location
from seqcodecs import Error, Spec

SPEC = "_spec.json"
SUCCESS = "_SUCCESS"
INDEXES = "_index"
WORK = "_work"  # The folder for the temporary files of an unfinished conversion.
JOURNAL = f"{WORK}/commit.json"  # Holds each split's spec during a commit that needs several file operations.
SHARD = re.compile(r"part-(?P<number>\d{5,})-[0-9a-f]{20,}\.tfrecord(\.gz|\.zlib)?")


def index_path(shard_path: str) -> str:
    """Returns the path of a shard's index. It omits the prefix and extension, so no glob for shards matches it."""
    shard_name = shard_path.rpartition("/")[2]
    stem = shard_name.removeprefix("part-").replace(".tfrecord", "")
    return f"{INDEXES}/{stem}.index"


def read_spec(folder: Location) -> Spec | None:
    """Returns the committed spec of the dataset in `folder`, or None if there is none.

    A journal takes precedence over the spec files that it replaces, so that all splits change at the same time.
    """
    text = (folder / SPEC).read()
    if not text:  # Some stores remove or empty a file while they replace it.
        text = (read_journal(folder) or {}).get("", text)
    if text is None:
        return None
    spec = parse_spec(text, folder / SPEC)
    if spec.split != folder.name:
        return spec
    journal = read_journal(folder.parent)
    if journal is None:
        return spec
    if folder.name not in journal:
        return None
    return parse_spec(journal[folder.name], folder.parent / JOURNAL)


def read_journal(folder: Location) -> dict[str, bytes] | None:
    """Returns the JSON text of each split's spec, or None if there is no journal. Without splits, the key is empty."""
    text = (folder / JOURNAL).read()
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

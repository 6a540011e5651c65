"""Writes and reads the JSON file of a preprocessor, as docs/format.md describes it."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from seqcodecs.errors import Error
from seqcodecs.preprocess.figures import VALUE_TYPES, Scaling, Vocabulary, digest_of

VERSION = 1
_MAX_EXACT = 2**53  # JavaScript and jq read JSON's numbers as doubles, which round larger integers.


def write(vocabularies: Sequence[Vocabulary], scalings: Sequence[Scaling]) -> str:
    """Returns the text, with one line for each vocabulary and scaling. It is ASCII, so any encoding can store it."""
    sections: dict[str, list[dict[str, Any]]] = {
        "vocabularies": list(map(_write_vocabulary, vocabularies)),
        "standardize": [
            {"leaf": each.leaf, "type": each.type, "width": each.width, "mean": each.means, "std": each.deviations}
            for each in scalings
        ],
    }
    members = [f'"preprocessor_version": {VERSION}']
    for name, entries in sections.items():
        lines = ",".join(f"\n    {json.dumps(entry, allow_nan=False)}" for entry in entries)
        members.append(f'"{name}": [{lines}\n  ]')
    return "{\n  " + ",\n  ".join(members) + "\n}\n"


def _write_vocabulary(vocabulary: Vocabulary) -> dict[str, Any]:
    values = _plain_values(vocabulary.values)
    entry = {"leaves": vocabulary.leaves, "kind": vocabulary.kind, "count": len(values)}
    if pa.types.is_integer(vocabulary.values.type) and max(map(abs, values), default=0) > _MAX_EXACT:
        entry["digest"] = digest_of(vocabulary, len(values))
    return entry | {"values": values}


def _plain_values(values: pa.Array) -> list[Any]:
    if pa.types.is_integer(values.type):
        return values.to_numpy().tolist()
    try:
        return values.cast(pa.large_string()).to_numpy(zero_copy_only=False).tolist()
    except pa.ArrowInvalid:
        return [_text_or_hex(value) for value in values.to_numpy(zero_copy_only=False)]


def _text_or_hex(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"hex": value.hex()}


def read(text: str | bytes) -> tuple[tuple[Vocabulary, ...], tuple[Scaling, ...]]:
    """Parses the text that `write` returned. Raises an Error if it is damaged."""
    try:
        return _parse(json.loads(text))
    except KeyError as error:
        raise Error(f"this is not a valid preprocessor: it lacks {error}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise Error(f"this is not a valid preprocessor: {error}") from None


def _parse(document: Any) -> tuple[tuple[Vocabulary, ...], tuple[Scaling, ...]]:
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    version = document["preprocessor_version"]
    if type(version) is not int or version < 1:
        raise ValueError(f"its version is {version!r}")
    if version > VERSION:
        raise Error(
            f"this preprocessor has version {version}, and this seqrecords reads up to {VERSION}; upgrade seqrecords"
        )
    vocabularies = tuple(map(_parse_vocabulary, _list_of(document["vocabularies"], {dict}, "vocabularies")))
    scalings = tuple(map(_parse_scaling, _list_of(document["standardize"], {dict}, "standardize")))
    leaves = [leaf for vocabulary in vocabularies for leaf in vocabulary.leaves] + [each.leaf for each in scalings]
    for leaf, count in Counter(leaves).items():
        if count > 1:
            raise ValueError(f"it names the column {leaf} twice")
    return vocabularies, scalings


def _parse_vocabulary(entry: dict[str, Any]) -> Vocabulary:
    leaves = tuple(_list_of(entry["leaves"], {str}, "the leaves of a vocabulary"))
    if not leaves:
        raise ValueError("a vocabulary has no leaves")
    subject = f"the vocabulary of {','.join(leaves)}"
    kind = entry["kind"]
    if not isinstance(kind, str) or kind not in VALUE_TYPES:
        raise ValueError(f"{subject} has the unknown kind {kind!r}")
    type_ = VALUE_TYPES[kind]
    items = _list_of(entry["values"], {int} if pa.types.is_integer(type_) else {str, dict}, subject)
    if len(items) != entry["count"]:
        raise ValueError(f"{subject} has {len(items):,} values, but its count is {entry['count']!r}")
    try:
        if not pa.types.is_integer(type_):
            items = [item if type(item) is str else _parse_hex(item["hex"]) for item in items]
        values = pa.array(items, type_)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{subject} has a value that is not of the kind {kind}: {error}") from None
    vocabulary = Vocabulary(leaves, kind, values)
    if "digest" in entry and entry["digest"] != digest_of(vocabulary, len(values)):
        raise ValueError(
            f"{subject} does not match its digest, so a JSON tool may have rounded its long integers; use the original"
        )
    if _has_repeats(items, values):
        raise ValueError(f"{subject} has a value twice")
    return vocabulary


def _parse_hex(digits: str) -> bytes:
    value = bytes.fromhex(digits)
    if isinstance(_text_or_hex(value), str):  # With two spellings of one value, `_has_repeats` would miss a repeat.
        raise ValueError(f"the bytes {digits:.60} are UTF-8, so they are written as text")
    return value


def _has_repeats(items: list[Any], values: pa.Array) -> bool:
    """Sorts hashes first, which takes a fraction of the time and memory that a hash table of all values would."""
    hashes = np.fromiter(map(hash, items), np.int64, len(items))
    ordered = np.sort(hashes)
    suspects = values.filter(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    return len(suspects.unique()) < len(suspects)


def _parse_scaling(entry: dict[str, Any]) -> Scaling:
    leaf, type_ = _list_of([entry["leaf"], entry["type"]], {str}, "the leaf or type of a standardized column")
    width = entry["width"]
    if width is not None and (type(width) is not int or width < 1):
        raise ValueError(f"the width of {leaf} is {width!r}")
    figures = {}
    for name in ("mean", "std"):
        subject = f"the {name} of {leaf}"
        figures[name] = tuple(map(float, _list_of(entry[name], {int, float}, subject)))
        if len(figures[name]) != (width or 1):
            raise ValueError(f"{subject} has {len(figures[name]):,} numbers instead of {width or 1:,}")
        if not all(map(math.isfinite, figures[name])):
            raise ValueError(f"{subject} is not finite")
    if min(figures["std"]) <= 0:
        raise ValueError(f"the std of {leaf} is not above 0")
    return Scaling(leaf, type_, width, figures["mean"], figures["std"])


def _list_of(items: Any, types: set[type], subject: str) -> list[Any]:
    """Returns `items`, after checking that it is a list whose items have exactly these types."""
    if not isinstance(items, list):
        raise ValueError(f"a list is expected for {subject}")
    if not set(map(type, items)) <= types:
        wrong = next(item for item in items if type(item) not in types)
        raise ValueError(f"{wrong!r:.60} does not belong in {subject}")
    return items

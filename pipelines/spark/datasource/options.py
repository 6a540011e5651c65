"""The data source's options: those of the two connectors, and ours as text."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from seqcodecs.errors import UsageError

from ...job.options import Options, make_options, takes_several

_RECORD_TYPES = {"sequenceexample": "sequence-example", "example": "example", "bytearray": None}
_CODECS = {
    **dict.fromkeys(("none", "uncompressed", ""), "none"),
    **dict.fromkeys(("gzip", "gzipcodec"), "gzip"),
    **dict.fromkeys(("zlib", "deflate", "defaultcodec", "deflatecodec"), "zlib"),
}
_CONNECTORS = ("path", "paths", "recordtype", "codec")
_NOT_HERE = {
    "shards": "repartition the frame",
    "workers": "coalesce the frame",
    "transform": "use pipelines.spark.write",
    "engine": "leave it out",
    "mode": 'use .mode("append") or .mode("overwrite"), or pipelines.spark.write for the other modes',
}


def paths_of(given: Mapping[str, str]) -> list[str]:
    paths = [*json.loads(given.get("paths", "[]")), *filter(None, [given.get("path")])]
    if not paths:
        raise UsageError("give a path to load(...) or save(...)")
    return paths


def is_byte_array(given: Mapping[str, str]) -> bool:
    if (named := given.get("recordtype", "Example")).lower() not in _RECORD_TYPES:
        raise UsageError(f"recordType is Example, SequenceExample or ByteArray, not {named!r}")
    return named.lower() == "bytearray"


def require_only_connectors(given: Mapping[str, str], purpose: str, *more: str) -> None:
    """An option that was passed over, such as a filter on file names, would change the result in silence."""
    if unknown := next((name for name in given if name not in (*_CONNECTORS, *more)), None):
        raise UsageError(f"there is no option {unknown} for {purpose}; there are recordType and codec")


def writing_options(given: Mapping[str, str], overwrite: bool) -> Options:
    """Spark gives the names in lower case. Lists of columns take commas, and lists of shapes or splits spaces."""
    fields = {field.name.replace("_", ""): field for field in dataclasses.fields(Options)}
    options: dict[str, Any] = {}
    for name, text in given.items():
        if name in _NOT_HERE:
            raise UsageError(f"the data source has no option {name}; {_NOT_HERE[name]}")
        if name in _CONNECTORS or (name, text) == ("writelocality", "distributed"):
            continue
        field = fields.get(name.replace("_", ""))
        if field and takes_several(field):
            options[field.name] = text.split() if "=" in field.metadata["metavar"] else map(str.strip, text.split(","))
        else:
            options[field.name if field else name] = text
    if "recordtype" in given and not is_byte_array(given):
        options["record"] = _RECORD_TYPES[given["recordtype"].lower()]
    if "codec" in given:
        if (compression := given["codec"].rpartition(".")[2].lower()) not in _CODECS:
            raise UsageError(f"codec is GzipCodec or DefaultCodec, which TensorFlow can read, not {given['codec']!r}")
        options["compression"] = _CODECS[compression]
    return make_options(options | {"engine": "spark", "mode": "overwrite" if overwrite else "append"})

"""Parses the data source's options, which Spark passes as text, with their names in lower case.

It accepts the options of seqrecords, and those of the two connectors that the data source replaces: spark-tfrecord and
spark-tensorflow-connector.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from seqcodecs.errors import UsageError
from seqrecords.job.options import Options, make_options, takes_multiple_values

_RECORD_TYPES = {"sequenceexample": "sequence-example", "example": "example", "bytearray": None}
_CODECS = {
    **dict.fromkeys(("none", "uncompressed", ""), "none"),
    **dict.fromkeys(("gzip", "gzipcodec"), "gzip"),
    **dict.fromkeys(("zlib", "deflate", "defaultcodec", "deflatecodec"), "zlib"),
}
_CONNECTOR_OPTIONS = ("path", "paths", "recordtype", "codec")
# Options of seqrecords that the data source does not have, and what to do instead.
_UNSUPPORTED_OPTIONS = {
    "shards": "repartition the frame",
    "workers": "coalesce the frame",
    "transform": "use seqrecords.spark.write",
    "shuffle": "use seqrecords.spark.write, because Spark gives a data source no way to exchange rows",
    "engine": "leave it out",
    "mode": 'use .mode("append") or .mode("overwrite"), or seqrecords.spark.write for the other modes',
}


def parse_paths(spark_options: Mapping[str, str]) -> list[str]:
    paths = list(json.loads(spark_options.get("paths", "[]")))
    if path := spark_options.get("path"):
        paths.append(path)
    if not paths:
        raise UsageError("give a path to load(...) or save(...)")
    return paths


def is_byte_array(spark_options: Mapping[str, str]) -> bool:
    record_type = spark_options.get("recordtype", "Example")
    if record_type.lower() not in _RECORD_TYPES:
        raise UsageError(f"recordType is Example, SequenceExample or ByteArray, not {record_type!r}")
    return record_type.lower() == "bytearray"


def parse_overwrite_mode(spark_options: Mapping[str, str]) -> str | None:
    text = spark_options.get("partitionoverwritemode")
    if text is not None and text.lower() not in ("static", "dynamic"):
        raise UsageError(f"partitionOverwriteMode is static or dynamic, not {text!r}")
    return text and text.lower()


def check_option_names(spark_options: Mapping[str, str], purpose: str, *also_allowed: str) -> None:
    """Refuses unknown options. Ignoring one, such as a filter on file names, would silently change the result."""
    allowed = (*_CONNECTOR_OPTIONS, *also_allowed)
    for name in spark_options:
        if name not in allowed:
            raise UsageError(f"there is no option {name or repr(name)} for {purpose}; there are recordType and codec")


def parse_write_options(spark_options: Mapping[str, str], overwrite: bool) -> Options:
    fields = {field.name.replace("_", ""): field for field in dataclasses.fields(Options)}
    options: dict[str, Any] = {}
    for name, text in spark_options.items():
        if name in _UNSUPPORTED_OPTIONS:
            raise UsageError(f"the data source has no option {name}; {_UNSUPPORTED_OPTIONS[name]}")
        if name in (*_CONNECTOR_OPTIONS, "partitionoverwritemode") or (name, text) == ("writelocality", "distributed"):
            continue
        field = fields.get(name.replace("_", ""))
        if field is None:
            options[name] = text  # `make_options` reports the unknown name.
        elif not takes_multiple_values(field):
            options[field.name] = text
        elif field.metadata["metavar"] != "COL":  # These are separated by spaces, which a type may have after a comma.
            options[field.name] = re.sub(r", +(?=\d+\)|-|tz=)", ",", text).split()
        else:  # Column names are separated by commas.
            options[field.name] = map(str.strip, text.split(","))
    if "recordtype" in spark_options and not is_byte_array(spark_options):
        options["record"] = _RECORD_TYPES[spark_options["recordtype"].lower()]
    if "codec" in spark_options:
        codec = spark_options["codec"]
        short_name = codec.rpartition(".")[2].lower()  # The codec may be the full name of a Java class.
        if short_name not in _CODECS:
            raise UsageError(f"codec is GzipCodec or DefaultCodec, which TensorFlow can read, not {codec!r}")
        options["compression"] = _CODECS[short_name]
    mode = "append" if not overwrite else "overwrite-partitions" if "replace" in options else "overwrite"
    return make_options(options | {"engine": "spark", "mode": mode})

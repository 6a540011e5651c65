"""Computes the digests by which a conversion recognizes an earlier run of the same command.

The digest of an append is stored in users' specs. What is hashed is the repr of Python values, so the values in
`inputs` and `records`, their types and their order must never change. Otherwise a newer version of seqrecords would
append the same rows a second time.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from readers.parquet.footers import ParquetFile
from readers.storage.files import OpenedFile
from seqcodecs import Spec
from seqcodecs.schema.leaf_types import format_types

from ..job import transforms
from ..job.job import Receipt
from ..job.options import Options

InputFile = ParquetFile | OpenedFile


@dataclass(frozen=True)
class Fingerprints:
    """The digests that identify a conversion."""

    inputs: str  # Covers the paths of the input files, the selected columns and the split rule.
    # Covers `inputs`, the current state of those files, and the transform. It is None if a change cannot be detected,
    # as with a table in memory.
    version: str | None
    command: str  # Covers both of the above, the schema, and every option that changes what is written.

    def job_fingerprint(self, kept_specs: Mapping[str, bytes]) -> str:
        """Returns the name of the work folder. It covers the kept specs, because finished shards fit only those."""
        return _digest(self.command, sorted(kept_specs.items()))

    def records(self, total: Receipt) -> str:
        """Returns the digest of the written records and their input paths. An append stores it, to detect a repeat."""
        return _digest(self.inputs, total.rows_kept, total.digest)


def take_fingerprints(
    files: Sequence[InputFile] | None, schema: pa.Schema, options: Options, like: Spec | None
) -> Fingerprints:
    """Returns the fingerprints of a conversion. `files` is None if the input does not come from files."""
    paths = sorted((file.location.store.kind, file.location.resolved().path) for file in files or ())
    inputs = _digest(paths, options.columns, options.split_rule)

    transform_version = transforms.version(options)
    if files is None or transform_version is None:
        version = None
    else:
        file_states = [
            (file.location.path, file.stamp.size, file.stamp.version, file.digest, file.partition) for file in files
        ]
        version = _digest(inputs, file_states, transform_version)

    # `engine`, `workers` and `quiet` do not change the output. `like` is hashed as JSON below, and
    # `transform` is part of `version`. Some other options are not in the repr.
    output_options = replace(options, engine="local", workers=None, quiet=False, like=None, transform=None)
    like_json = like.to_json() if like else None
    command = _digest(inputs, version, output_options, str(schema), like_json)
    if options.types:
        command = _digest(command, format_types(options.types))
    return Fingerprints(inputs, version, command)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]

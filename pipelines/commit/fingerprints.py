"""Computes the digests by which a conversion recognizes an earlier run of the same command.

These digests are stored in users' datasets: in the specs, and in the names of work files. What is hashed is the repr of
Python values, so the values, their types and their order must never change. Otherwise a newer version of seqrecords
would append the same rows a second time, or would not resume an interrupted conversion.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from readers.storage import layout
from readers.storage.listing import File
from seqcodecs import Spec

from ..job import transforms
from ..job.job import Receipt
from ..job.options import Options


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

    def commit_marker(self, specs: Mapping[str, bytes]) -> str:
        """Returns the path of the file that says: this command committed these specs, but may not have cleaned up."""
        return f"{layout.WORK}/{_digest(self.command, sorted(specs.items()), 'committed')}.committed"

    def append_digests(self, total: Receipt) -> tuple[str, ...]:
        """Returns the digests that an append stores in the spec, so that a repeated append can be detected.

        `version` detects it before any work is done. The digest of the records detects it afterwards, even if the
        modification times of the input files have changed.
        """
        records_digest = _digest(self.inputs, total.rows_kept, total.digest)
        return (self.version, records_digest) if self.version else (records_digest,)


def take_fingerprints(
    files: Sequence[File] | None, schema: pa.Schema, options: Options, like: Spec | None
) -> Fingerprints:
    """Returns the fingerprints of a conversion. `files` is None if the input does not come from files."""
    paths = sorted((file.location.filesystem.type_name, file.location.resolved().path) for file in files or ())
    inputs = _digest(paths, options.columns, options.split_rule)

    transform_version = transforms.version(options)
    if files is None or transform_version is None:
        version = None
    else:
        file_states = [(file.location.path, file.size, file.modified, file.partition) for file in files]
        version = _digest(inputs, file_states, transform_version)

    # `engine`, `workers` and `quiet` do not change the output. `like` is hashed as JSON below, and
    # `transform` is part of `version`.
    output_options = replace(options, engine="local", workers=None, quiet=False, like=None, transform=None)
    like_json = like.to_json() if like else None
    command = _digest(inputs, version, output_options, str(schema), like_json)
    return Fingerprints(inputs, version, command)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]

"""Digests by which a conversion knows an earlier run of itself."""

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


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Fingerprints:
    inputs: str  # Which files are read, and how.
    version: str | None  # Those files and the transform as they are now. None where that cannot be told.
    command: str  # That, and every option that changes what is written.

    def work(self, kept: Mapping[str, bytes]) -> str:
        """Finished shards fit only the specs that they were written to join."""
        return digest(self.command, sorted(kept.items()))

    def commit_mark(self, specs: Mapping[str, bytes]) -> str:
        """The file that says that this command committed these specs, and may not have cleaned up."""
        return f"{layout.WORK}/{digest(self.command, sorted(specs.items()), 'committed')}.committed"

    def append_marks(self, done: Receipt) -> tuple[str, ...]:
        """The first spares a repeated append its work. The second knows it even if its files were touched."""
        return *filter(None, [self.version]), digest(self.inputs, done.rows_kept, done.digest)


def take_fingerprints(
    files: Sequence[File] | None, schema: pa.Schema, options: Options, like: Spec | None
) -> Fingerprints:
    paths = sorted((file.location.filesystem.type_name, file.location.resolved().path) for file in files or ())
    inputs = digest(paths, options.columns, options.split_rule)
    transform = transforms.identity(options)
    states = [(file.location.path, file.size, file.modified, file.partition) for file in files or ()]
    version = None if files is None or transform is None else digest(inputs, states, transform)
    neutral = replace(options, engine="local", workers=None, quiet=False, like=None, transform=None)
    return Fingerprints(inputs, version, digest(inputs, version, neutral, str(schema), like and like.to_json()))

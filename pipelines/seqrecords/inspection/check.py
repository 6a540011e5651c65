"""Finds the problems of TFRecord files: damage, wrong counts, bad indexes and unlisted files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from readers.discovery.datasets import StoredDataset
from readers.discovery.discover import Discovered
from readers.sources.factory import LoadOptions, open_records
from readers.storage import layout
from readers.storage.listing import list_files
from readers.tfrecord.decompress import Chunk, Compression
from readers.tfrecord.index import scan_index
from readers.tfrecord.shards import DamagePolicy, ShardFile, detect_compression, read_index, read_shard
from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqcodecs.wire.decoder import Decoder
from seqcodecs.wire.infer import Survey
from seqrecords.reporting import pluralize


class Problem(NamedTuple):
    kind: str  # One word, which `verify` prints before the message.
    message: str  # Names the file.


@dataclass
class Findings:
    """The result of checking one file or folder. A problem makes `verify` fail, and a note does not."""

    rows: int = 0
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def shards_to_check(discovered: Discovered) -> Iterator[tuple[ShardFile, Decoder | None]]:
    """Yields each file with the decoder of its spec. Files of other tools have no spec, so their decoder is None."""
    if discovered.tfds:
        source = open_records(discovered, LoadOptions())
        # What a sample says about unknown features is no reason to call a record wrong.
        tfds_decoder = (
            None if source.decoder.spec.inferred else Decoder(source.decoder.stored, source.decoder.spec, strict=False)
        )
        yield from ((shard, tfds_decoder) for shard in source.shards)
        return
    for file in discovered.files:
        yield ShardFile(file.location, file.size), None
    for dataset in discovered.datasets:
        decoder = Decoder(dataset.spec, dataset.spec)
        for shard in dataset.shards:
            yield dataset.file_of(shard), decoder


def check_shard(shard: ShardFile, decoder: Decoder | None) -> Findings:
    """Checks a file's size, records, row count and index. It continues to read after a damaged record."""
    findings = Findings()
    location = shard.location
    try:
        info = location.info()
        if not info.is_file:
            return Findings(problems=[Problem("missing", f"{location} is not there, though the spec lists it")])
        if info.size != shard.size:
            kind = "cut" if info.size < shard.size else "grown"
            message = f"{location} ends at byte {info.size}, and the spec says {shard.size}"
            return Findings(problems=[Problem(kind, message)])
        compression = detect_compression(shard)
        scanned = scan_index(_check_chunks(shard, compression, decoder, findings), compression, shard.size)
        if not findings.problems and shard.expected_rows not in (None, findings.rows):
            findings.problems.append(Problem("count", shard.describe_wrong_count(findings.rows)))
        if shard.index is None:  # A file of another tool has no index to check.
            return findings

        index = read_index(shard)
        if index is None and not shard.index.exists():
            findings.notes.append(f"{shard.index} is missing, so readers scan its shard first")
            return findings
        if index is not None:
            if findings.problems:  # The scan of a bad shard cannot show whether the index is right.
                return findings
            if index.compression is compression and np.array_equal(index.blocks, scanned.blocks):
                return findings
        message = f"{shard.index} is damaged, or does not fit {location.name}; remove it"
        findings.problems.append(Problem("index", message))
    except Error as error:
        if isinstance(error, TransientError) and not location.is_local:  # Every other file would wait for it too.
            raise
        findings.problems.append(Problem("unreadable", str(error)))
    return findings


def check_folder(dataset: StoredDataset) -> Findings:
    """Checks that a dataset's folder has its success marker, and no record files that the spec does not list.

    seqrecords ignores an unlisted file, but a reader that finds its files with a glob would read it.
    """
    findings = Findings()
    folder = dataset.folder
    if dataset.shards != dataset.spec.shards:  # The user asked for only some of the shards.
        return findings
    listed = {(folder / shard.path).resolved() for shard in dataset.shards}
    for file in list_files([folder]):
        if not file.hidden and file.location.resolved() not in listed:
            findings.problems.append(Problem("stray", f"{file.location} is not among the shards that the spec lists"))
    if not (folder / layout.SPEC).exists():
        findings.notes.append(
            f"{folder / layout.SPEC} is missing, which stock TensorFlow needs; `seqrecords clean` writes it"
        )
    if not (folder / layout.SUCCESS).exists():
        findings.notes.append(f"{folder / layout.SUCCESS} is missing: a conversion may be running, or was interrupted")
    return findings


def _check_chunks(
    shard: ShardFile, compression: Compression, decoder: Decoder | None, findings: Findings
) -> Iterator[Chunk]:
    """Yields the chunks of a file, and adds its row count, first damage and first parse error to `findings`."""
    damage = DamagePolicy(skip=True)
    survey = Survey()
    parse = decoder.table if decoder else survey.observe
    first_damage = None
    damaged_count = 0
    mismatch = None
    for shard_records in read_shard(shard, damage):
        first_damage = first_damage or damage.check_chunk(shard, compression, 0, shard_records.chunk)
        findings.rows += len(shard_records.records)
        damaged_count += len(shard_records.damaged)
        try:
            with shard_records.locate_errors():
                if len(shard_records.records) and not mismatch:
                    parse(shard_records.records)
        except Error as error:
            mismatch = str(error)
        yield shard_records.chunk
    if first_damage:
        kind = "cut" if "file is cut short" in first_damage else "damaged"
        others = f" (and {pluralize(damaged_count - 1, 'more place')})" if damaged_count > 1 else ""
        findings.problems.append(Problem(kind, first_damage + others))
    if mismatch:
        findings.problems.append(Problem("misfit", mismatch))

"""Finds the problems of TFRecord files: damage, wrong counts, bad indexes and unlisted files."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from tqdm import tqdm

from readers.discovery.datasets import StoredDataset
from readers.discovery.discover import Discovered
from readers.sources.factory import LoadOptions, open_records
from readers.storage import layout
from readers.storage.listing import list_files
from readers.tfrecord.decompress import Chunk, Compression
from readers.tfrecord.index import Index, scan_index
from readers.tfrecord.shards import DamagePolicy, ShardFile, detect_compression, read_index, read_shard
from readers.threads import ThreadGroup, cpu_count
from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqcodecs.wire.decoder import Decoder
from seqcodecs.wire.infer import Survey
from seqrecords.reporting import format_bytes, pluralize

_NOTE = "note"  # Any other kind of finding is a problem, which makes `verify` fail.


@dataclass
class _Findings:
    """The result of checking one file or folder."""

    rows: int = 0
    lines: list[tuple[str, str]] = field(default_factory=list)  # One word for the kind, and a message naming the file.

    def add(self, kind: str, message: str) -> None:
        self.lines.append((kind, message))


def check_all(discovered: Discovered, consequence: str) -> None:
    """Prints each finding, and a summary. If there are problems, that is an error which ends with `consequence`."""
    shards = _shards_with_decoders(discovered)
    checks = [partial(_check_shard, shard, decoder) for shard, decoder in shards]
    checks += [partial(_check_folder, dataset) for dataset in discovered.datasets]
    rows = problems = 0
    with ThreadGroup() as thread_group, tqdm(total=len(checks), leave=False, disable=None) as bar:
        findings: _Findings
        for findings in thread_group.run(checks, threads=min(cpu_count(), 8), ahead=64):
            rows += findings.rows
            for kind, message in findings.lines:
                problems += kind != _NOTE
                bar.write(f"{kind + ':':8} {message}", sys.stdout)
            bar.update()
    sys.stdout.flush()
    size = format_bytes(sum(shard.size for shard, _ in shards))
    files = f"{pluralize(len(shards), 'shard' if discovered.datasets else 'file')}, {size}"
    if problems:
        raise Error(f"found {pluralize(problems, 'problem')} in {files}{consequence}")
    checked = "checksums and counts" if all(shard.expected_rows is not None for shard, _ in shards) else "checksums"
    print(f"All {checked} are right: {pluralize(rows, 'row')} in {files}.", flush=True)


def _shards_with_decoders(discovered: Discovered) -> list[tuple[ShardFile, Decoder | None]]:
    """Files of other tools have no spec, so their decoder is None."""
    decoder = None
    if discovered.tfds:
        tfds = open_records(discovered, LoadOptions()).decoder
        if not tfds.spec.inferred:  # What a sample says about unknown features is no reason to call a record wrong.
            decoder = Decoder(tfds.stored, tfds.spec, strict=False)
    if not discovered.datasets:
        return [(shard, decoder) for shard in discovered.shards]
    decoders = [(dataset, Decoder(dataset.spec, dataset.spec)) for dataset in discovered.datasets]
    return [(dataset.file_of(shard), own) for dataset, own in decoders for shard in dataset.shards]


def _check_shard(shard: ShardFile, decoder: Decoder | None) -> _Findings:
    """Checks a file's size, records, row count and index. It continues to read after a damaged record."""
    findings = _Findings()
    location = shard.location
    try:
        info = location.info()
        if not info.is_file:
            findings.add("missing", f"{location} is not there, though the spec lists it")
        elif info.size != shard.size:
            kind = "cut" if info.size < shard.size else "grown"
            findings.add(kind, f"{location} ends at byte {info.size}, and the spec says {shard.size}")
        else:
            compression = detect_compression(shard)
            scanned = scan_index(_check_chunks(shard, compression, decoder, findings), compression, shard.size)
            if not findings.lines and shard.expected_rows not in (None, findings.rows):
                findings.add("count", shard.describe_wrong_count(findings.rows))
            _check_index(shard, scanned, findings)
    except Error as error:
        if isinstance(error, TransientError) and not location.is_local:  # Every other file would wait for it too.
            raise
        findings.add("unreadable", str(error))
    return findings


def _check_index(shard: ShardFile, scanned: Index, findings: _Findings) -> None:
    if shard.index is None:  # A file of another tool has none.
        return
    index = read_index(shard)
    if index is None and not shard.index.exists():
        findings.add(_NOTE, f"{shard.index} is missing, so readers scan its shard first")
        return
    differs = index and (index.compression != scanned.compression or not np.array_equal(index.blocks, scanned.blocks))
    if index is None or (differs and not findings.lines):  # The scan of a bad shard says nothing about its index.
        findings.add("index", f"{shard.index} is damaged, or does not fit {shard.location.name}; remove it")


def _check_folder(dataset: StoredDataset) -> _Findings:
    """Checks that a dataset's folder has its success marker, and no record files that the spec does not list.

    seqrecords ignores an unlisted file, but a reader that finds its files with a glob would read it.
    """
    findings = _Findings()
    folder = dataset.folder
    if dataset.shards != dataset.spec.shards:  # The user asked for only some of the shards.
        return findings
    listed = {folder / shard.path for shard in dataset.shards}
    others = [file.location for file in list_files([folder]) if not file.hidden and file.location not in listed]
    targets = {location.resolved() for location in listed} if others else ()  # Another name may be a link to a shard.
    for location in others:
        if location.resolved() not in targets:
            findings.add("stray", f"{location} is not among the shards that the spec lists")
    if not (spec := folder / layout.SPEC).exists():
        findings.add(_NOTE, f"{spec} is missing, which stock TensorFlow needs; `seqrecords clean` writes it")
    if not (success := folder / layout.SUCCESS).exists():
        findings.add(_NOTE, f"{success} is missing: a conversion may be running, or was interrupted")
    return findings


def _check_chunks(
    shard: ShardFile, compression: Compression, decoder: Decoder | None, findings: _Findings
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
        findings.add(kind, first_damage + others)
    if mismatch:
        findings.add("misfit", mismatch)

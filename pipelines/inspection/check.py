"""Finds what is wrong with the files of records: damage, wrong counts, bad indexes and strays."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from readers.sources.discovery import Discovered, StoredDataset
from readers.storage import layout
from readers.storage.listing import list_files
from readers.tfrecord.decompress import Chunk, Compression
from readers.tfrecord.index import scan_index
from readers.tfrecord.shards import DamagePolicy, ShardFile, detect_compression, read_index, read_shard
from seqcodecs import Error
from seqcodecs.wire.decoder import Decoder
from seqcodecs.wire.infer import Survey

from ..reporting import pluralize


@dataclass
class Findings:
    """Each problem is a word for its kind, and a message that names the file."""

    rows: int = 0
    problems: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_shard(shard: ShardFile, decoder: Decoder | None) -> Findings:
    """Reads all of a file, whatever it finds. The records of another tool's have no decoder to satisfy."""
    found, place = Findings(), shard.location
    try:
        if not (info := place.info()).is_file:
            return Findings(problems=[("missing", f"{place} is not there, though the spec lists it")])
        if info.size != shard.size:
            sizes = f"{place} ends at byte {info.size}, and the spec says {shard.size}"
            return Findings(problems=[("cut" if info.size < shard.size else "grown", sizes)])
        compression = detect_compression(shard)
        scanned = scan_index(_checked_chunks(shard, compression, decoder, found), compression, shard.size)
        if shard.index is None:
            return found
        if not found.problems and found.rows != shard.rows:
            found.problems.append(("count", f"{place} holds {found.rows} records, and the spec says {shard.rows}"))
        index = read_index(shard)
        if index is None and not shard.index.exists():
            found.notes.append(f"{shard.index} is missing, so readers scan its shard first")
        elif index is None or not (
            found.problems or (index.compression is compression and np.array_equal(index.blocks, scanned.blocks))
        ):
            found.problems.append(("index", f"{shard.index} is damaged, or does not fit {place.name}; remove it"))
    except Error as error:
        found.problems.append(("unreadable", str(error)))
    return found


def _checked_chunks(
    shard: ShardFile, compression: Compression, decoder: Decoder | None, found: Findings
) -> Iterator[Chunk]:
    damage, survey = DamagePolicy(skip=True), Survey()
    first, damaged, mismatch = None, 0, None
    for read in read_shard(shard, damage, compression):
        first = first or damage.check_chunk(shard, compression, 0, read.chunk)
        found.rows += len(read.records)
        damaged += len(read.damaged)
        try:
            with read.locate_errors():
                if len(read.records) and not mismatch:
                    (decoder.table if decoder else survey.observe)(read.records)
        except Error as error:
            mismatch = str(error)
        yield read.chunk
    if first:
        more = f" (and {pluralize(damaged - 1, 'more place')})" if damaged > 1 else ""
        found.problems.append(("cut" if "file is cut short" in first else "damaged", first + more))
    if mismatch:
        found.problems.append(("misfit", mismatch))


def check_folder(dataset: StoredDataset) -> Findings:
    """A file that the spec does not list is harmless to our reader, but not to one that goes by a glob."""
    found, top = Findings(), dataset.folder
    if dataset.shards != dataset.spec.shards:  # Only a part of it was asked for.
        return found
    listed = {shard.path for shard in dataset.shards}
    for file in list_files([top]).files:
        if file.location.relative_to(top) not in listed:
            found.problems.append(("stray", f"{file.location} is not among the shards that the spec lists"))
    if not (top / layout.SUCCESS).exists():
        found.notes.append(f"{top / layout.SUCCESS} is missing: a conversion may be running, or was interrupted")
    return found


def shards_to_check(found: Discovered) -> Iterator[tuple[ShardFile, Decoder | None]]:
    yield from ((ShardFile(file.location, file.size), None) for file in found.files)
    for dataset in found.datasets:
        top, decoder = dataset.folder, Decoder(dataset.spec, dataset.spec)
        for shard in dataset.shards:
            yield ShardFile(top / shard.path, shard.bytes, shard.rows, top / layout.index_path(shard.path)), decoder

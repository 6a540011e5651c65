"""Shuffled epochs of seqrecords with and without packing, and the scan that comes before them."""

import gc
import tracemalloc
from collections import deque
from collections.abc import Iterator

import numpy as np

import seqrecords
from benchmarks.child import Trial
from benchmarks.contenders.packing import rows

MAX_ELEMENTS = 8 * rows.LENGTH
PACKED_KEYS = ("tokens", "segment_ids", "positions")


def _batches(data: seqrecords.Dataset, operation: str) -> seqrecords.Batches:
    if operation == "plain":
        return data.shuffle(0).batches(256)
    if operation == "budget":
        return data.shuffle(0).batches(MAX_ELEMENTS, bucket_by="tokens", max_elements=MAX_ELEMENTS, pad=True)
    if operation == "split":  # Some rows are longer than these packs.
        return data.pack("tokens", rows.LENGTH // 2, long="split").shuffle(0).batches(2 * rows.PACKS_IN_A_BATCH)
    pad = seqrecords.Pad(sizes=dict.fromkeys(PACKED_KEYS, rows.LENGTH)) if operation == "padded" else False
    return data.pack("tokens", rows.LENGTH).shuffle(0).batches(rows.PACKS_IN_A_BATCH, pad=pad)


def _rows_of(batches: seqrecords.Batches) -> Iterator[np.ndarray]:
    for batch in batches:
        if "segment_ids" in batch:
            for pack in zip(*(batch[key] for key in PACKED_KEYS), strict=True):
                yield from rows.unpack(*pack)
        elif "tokens.mask" in batch:
            yield from (row[mask] for row, mask in zip(batch["tokens"], batch["tokens.mask"], strict=True))
        else:
            yield from batch["tokens"]


def _check(batches: seqrecords.Batches, source: str, operation: str) -> None:
    rows.check(_rows_of(batches), source, rows.LENGTH // 2 if operation == "split" else rows.LENGTH)


def epoch(source: str, folder: str, operation: str) -> Trial:
    batches = _batches(seqrecords.load(folder), operation)
    counts = {}
    if operation in ("pack", "budget"):
        steps_or_packs = len(batches) if operation == "budget" else sum(len(batch["tokens"]) for batch in batches)
        room = steps_or_packs * (MAX_ELEMENTS if operation == "budget" else rows.LENGTH)
        counts["full"] = 100 * sum(map(len, rows.read(source))) / room
    return Trial(lambda: deque(batches, 0), lambda: _check(batches, source, operation), counts=counts.copy)


def scan(source: str, folder: str, operation: str, cache: str | None = None) -> Trial:
    data = seqrecords.load(folder, cache=cache)
    _batches(data, operation)  # This imports modules, reads the indexes, and fills the cache.
    tracemalloc.start()
    batches = _batches(data, operation)
    gc.collect()
    arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    tracemalloc.stop()
    kept = {"bytes_per_row": sum(trace.size for trace in arrays.traces) / len(data)}
    return Trial(lambda: _batches(data, operation), lambda: _check(batches, source, operation), counts=kept.copy)

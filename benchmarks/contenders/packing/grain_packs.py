"""grain's first fit, on rows that are already in memory, and without the threads that only slow it down there."""

import grain

from benchmarks.child import Trial
from benchmarks.contenders.packing import rows


def epoch(source: str, bins: int) -> Trial:
    in_memory = rows.read(source)
    elements = sum(map(len, in_memory))
    dataset = grain.MapDataset.source([{"tokens": row} for row in in_memory])
    iterable = dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    packs = grain.experimental.FirstFitPackIterDataset(
        iterable, length_struct={"tokens": rows.LENGTH}, num_packing_bins=bins
    )
    counts = {}

    def run() -> None:
        count = sum(len(batch["tokens"]) for batch in packs.batch(rows.PACKS_IN_A_BATCH))
        counts["full"] = 100 * elements / (count * rows.LENGTH)

    def check() -> None:
        keys = ("tokens", "tokens_segment_ids", "tokens_positions")
        rows.check((row for pack in packs for row in rows.unpack(*(pack[key] for key in keys))), source)

    return Trial(run, check, counts=counts.copy)

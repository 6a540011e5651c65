"""The progress bar and the closing summary."""

import math
import time
from typing import Any

from tqdm import tqdm

from seqcodecs import Spec

from .commit.transaction import Transaction
from .job.job import Job, Receipt


def progress_bar(rows: int, done: int, quiet: bool) -> Any:
    """It shows only on a terminal."""
    return tqdm(total=rows, initial=done, unit=" rows", unit_scale=True, leave=False, disable=quiet or None)


def format_bytes(size: float) -> str:
    power = min(int(math.log10(max(size, 1))) // 3, 5)
    return f"{size / 1000**power:.{min(power, 1)}f} {['', 'k', 'M', 'G', 'T', 'P'][power]}B"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def report_nothing(transaction: Transaction, spec: Spec) -> Spec:
    """Says why there was nothing to write. A repeated append has warned already."""
    options, output = transaction.job.options, transaction.job.output
    if transaction.committed and not options.quiet:
        print(f"An earlier run had committed this to {output}; cleaned up after it.")
    elif options.mode == "ignore" and not options.quiet:
        print(f"{output} already holds a dataset; nothing was written.")
    return spec


def report(job: Job, spec: Spec, done: Receipt, resumed: Receipt, started: float) -> Spec:
    added = {shard.path.rpartition("/")[2] for shard in spec.shards}  # A repeated append adds none.
    if not job.options.quiet and (not done.shards or done.shards[0][1].path.rpartition("/")[2] in added):
        print(_summary(job, done, resumed, time.perf_counter() - started))
    return spec


def _summary(job: Job, done: Receipt, resumed: Receipt, seconds: float) -> str:
    """`done` counts all that this conversion wrote, and `resumed` what an earlier run had written of that."""
    size = sum(shard.bytes for _, shard in done.shards)
    rows_now, bytes_now = done.rows_kept - resumed.rows_kept, done.record_bytes - resumed.record_bytes
    lines = [
        f"Wrote {pluralize(done.rows_kept, 'row')} to {job.output} in {pluralize(len(done.shards), 'shard')},"
        f" {format_bytes(size)} ({seconds:.1f} s, {rows_now / seconds:,.0f} rows/s, {format_bytes(bytes_now / seconds)}/s)."
    ]
    if resumed.shards:
        lines.append(f"Kept {pluralize(len(resumed.shards), 'shard')} that an earlier run had finished.")
    if done.rows_read != done.rows_kept:
        lines.append(f"The transform was given {pluralize(done.rows_read, 'row')}.")
    for split in job.options.split:
        lines.append(f"  {split}: {pluralize(sum(s.rows for owner, s in done.shards if owner == split), 'row')}")
    if done.exact_bytes:
        before = "" if size == done.record_bytes else " before compression"
        lines.append(
            f"Exact doubles take {format_bytes(done.exact_bytes)}, {done.exact_bytes / done.record_bytes:.0%} of the"
            f" size{before}; --doubles float32 leaves them out."
        )
    return "\n".join(lines)

"""Shows the progress of a conversion, and prints its summary."""

import math
import time
import warnings
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from seqcodecs import Spec
from seqrecords.commit.changes import combine_splits
from seqrecords.commit.protocol import Committed
from seqrecords.job.job import Job, Receipt, sum_receipts
from seqrecords.modes.transaction import Transaction

_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")


def progress_bar(total_rows: int | None, finished_rows: int, quiet: bool) -> Any:
    """Returns a progress bar that is shown only on a terminal."""
    disable = True if quiet else None  # With None, tqdm checks whether it writes to a terminal.
    return tqdm(total=total_rows, initial=finished_rows, unit=" rows", unit_scale=True, leave=False, disable=disable)


def format_bytes(size: float) -> str:
    """Formats a size with a decimal unit, such as "512 B" or "1.5 MB"."""
    power = min(int(math.log10(max(size, 1))) // 3, len(_BYTE_UNITS) - 1)
    decimals = 1 if power else 0
    return f"{size / 1000**power:.{decimals}f} {_BYTE_UNITS[power]}"


def pluralize(count: int, noun: str) -> str:
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def report(transaction: Transaction, result: Committed, receipts: Sequence[Receipt], start_time: float) -> Spec:
    """Prints the summary of a conversion, and returns the dataset's spec."""
    job, change = transaction.job, result.change
    spec, total = combine_splits(result.specs), sum_receipts(receipts)
    if job.options.mode == "append" and change.new is None:
        what = "this input" if job.options.append_id is None else f"the id {job.options.append_id!r}"
        warnings.warn(f"{what} was already appended to {job.output}; nothing was added", stacklevel=4)
    elif job.options.mode == "overwrite-partitions" and change.old and not total.shards and not change.rows_removed:
        warnings.warn(f"the input has no rows, and no partition of {job.output} was replaced", stacklevel=4)
    if job.options.quiet:
        return spec
    if transaction.intent.left_out:
        print(f"Left out {pluralize(len(transaction.intent.left_out), 'file')} that an earlier write has read.")
    if change.new is not None and (change.rows_added or not total.shards):
        print(_format_summary(job, total, sum_receipts(transaction.finished), time.perf_counter() - start_time))
    elif transaction.intent.follows_commit and transaction.write.takes_over:
        print(f"An earlier run had committed this to {job.output}; cleaned up after it.")
    elif job.options.mode == "ignore":
        print(f"{job.output} already holds a dataset; nothing was written.")
    else:
        print(f"{job.output} already has these rows.")
    if total.bad_rows:
        rows = pluralize(total.bad_rows, "bad row")
        print(f"Set aside {rows} in {transaction.bad_rows_folder}, such as {total.first_bad_row}.")
    if change.old or change.new is None:  # A new dataset has nothing to compare with.
        print(f"Removed {pluralize(change.rows_removed, 'row')}; the dataset has {spec.rows:,}.")
    return spec


def _format_summary(job: Job, total: Receipt, resumed: Receipt, seconds: float) -> str:
    stored_bytes = sum(shard.bytes for _, shard in total.shards)
    rows_per_second = (total.rows_kept - resumed.rows_kept) / seconds
    bytes_per_second = (total.record_bytes - resumed.record_bytes) / seconds
    lines = [
        f"Wrote {pluralize(total.rows_kept, 'row')} to {job.output} in {pluralize(len(total.shards), 'shard')},"
        f" {format_bytes(stored_bytes)}"
        f" ({seconds:.1f} s, {rows_per_second:,.0f} rows/s, {format_bytes(bytes_per_second)}/s)."
    ]
    if resumed.shards:
        lines.append(f"Kept {pluralize(len(resumed.shards), 'shard')} that an earlier run had finished.")
    if job.transform and total.rows_read != total.rows_kept:
        lines.append(f"The transform was given {pluralize(total.rows_read, 'row')}.")
    for split in job.options.split:
        split_rows = sum(shard.rows for shard_split, shard in total.shards if shard_split == split)
        lines.append(f"  {split}: {pluralize(split_rows, 'row')}")
    if total.exact_bytes:
        exact_fraction = total.exact_bytes / total.record_bytes
        qualifier = "" if stored_bytes == total.record_bytes else " before compression"
        lines.append(
            f"Exact doubles take {format_bytes(total.exact_bytes)}, {exact_fraction:.0%} of the size{qualifier};"
            " --doubles float32 leaves them out."
        )
    return "\n".join(lines)

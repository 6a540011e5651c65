"""Shows the progress of a conversion, and prints its summary."""

import math
import time
from posixpath import basename
from typing import Any

from tqdm import tqdm

from seqcodecs import Spec

from .commit.transaction import Transaction
from .job.job import Job, Receipt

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


def print_nothing_written(transaction: Transaction, spec: Spec) -> Spec:
    """Prints why there was nothing to write, and returns `spec`."""
    job = transaction.job
    if job.options.quiet:
        return spec
    # Without a version, the earlier run may have had other rows.
    if transaction.committed_records is not None and transaction.fingerprints.version:
        print(f"An earlier run had committed this to {job.output}; cleaned up after it.")
    elif job.options.mode == "ignore":
        print(f"{job.output} already holds a dataset; nothing was written.")
    return spec


def print_summary(job: Job, spec: Spec, total: Receipt, resumed: Receipt, start_time: float) -> Spec:
    """Prints the summary of a conversion, and returns `spec`.

    `total` counts everything that the conversion wrote, and `resumed` counts how much of it an earlier run wrote.
    """
    if job.options.quiet:
        return spec
    committed_names = {basename(shard.path) for shard in spec.shards}
    if not total.shards or any(basename(shard.path) in committed_names for _, shard in total.shards):
        print(_format_summary(job, total, resumed, time.perf_counter() - start_time))
    elif job.options.mode != "append":  # A repeated append has already given a warning.
        print(f"{job.output} already has these rows; nothing has changed.")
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
    if total.rows_read != total.rows_kept:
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

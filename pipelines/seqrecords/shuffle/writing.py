"""The stage after the exchange: writes the shards of each group."""

from collections.abc import Iterable
from dataclasses import replace

from seqcodecs.errors import TransientError
from seqrecords.commit.protocol import check_not_ended
from seqrecords.job.job import Job, Receipt, sum_receipts
from seqrecords.shuffle.groups import Group, Summary
from seqrecords.shuffle.runs import Run, RunBuffer
from seqrecords.shuffle.spill import CHUNK_BYTES, Spill
from seqrecords.tasks.engine import OnRows
from seqrecords.tasks.shard_set import ShardSet


def write_group(job: Job, spill: Spill, group: Group, on_rows: OnRows = lambda rows: None) -> Receipt:
    """Returns a receipt that has only the group's shards and the digest of its records."""
    shards, receipt = ShardSet(job, group.number), Receipt(group.number)
    start, stop = group.rows.start, group.rows.stop  # They count from the next run.
    try:
        for run in spill.read(group.destination, group.first_key, group.last_key, group.memory):
            for chunk in run[max(start, 0) : max(stop, 0)].split(CHUNK_BYTES):
                records = chunk.encoded()
                receipt.add_to_digest(records.checksums)
                for full_shard in shards.add(group.destination, records):
                    shards.publish(full_shard)
                on_rows(len(chunk))
            start, stop = start - len(run), stop - len(run)
        receipt.shards = shards.close()
    finally:
        shards.discard()
    check_not_ended(job.output, job.work)
    return receipt


def write_received(job: Job, group: Group, pieces: Iterable[Run]) -> Receipt:
    """Writes a group whose records an engine has brought to this worker, in any order."""
    buffer = RunBuffer()
    with Spill(job.work) as spill:
        for piece in pieces:
            buffer.add(piece)
            if buffer.is_full:
                spill.add(buffer.take())
        spill.add(buffer.take())
        spill.merge_runs()
        return write_group(job, spill, group)


def combine_receipts(summary: Summary, written: Iterable[Receipt]) -> list[Receipt]:
    """Returns the receipts to commit, after checking that the exchange has brought each record exactly once."""
    total = sum_receipts(written)
    if total.digest != sum(receipt.digest for receipt in summary.receipts) % 2**64:
        raise TransientError(
            "the shuffled records are not those that were encoded, as happens if a lost task gives other rows when it"
            " is repeated"
        )
    return [*summary.receipts, replace(total, digest=0)]

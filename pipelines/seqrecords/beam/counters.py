"""The counters that a pipeline reports as metrics."""

from apache_beam.metrics import Metrics

from seqrecords.job.job import Receipt


def increment_counters(**amounts: int) -> None:
    for name, amount in amounts.items():
        Metrics.counter("seqrecords", name).inc(amount)


def count_receipts(receipts: list[Receipt]) -> list[Receipt]:
    increment_counters(rows_read=sum(receipt.rows_read for receipt in receipts))
    return list(map(count_written, receipts))


def count_written(receipt: Receipt) -> Receipt:
    size = sum(shard.bytes for _, shard in receipt.shards)
    increment_counters(rows_written=receipt.rows_kept, bytes_written=size, shards_written=len(receipt.shards))
    return receipt

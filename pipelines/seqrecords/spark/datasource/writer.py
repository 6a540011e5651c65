"""The data source's writer. Spark creates it, runs its tasks and commits it in different processes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import DataSourceArrowWriter, WriterCommitMessage

from readers.storage.delete import remove_scratch_folder
from readers.storage.locations import locate
from seqcodecs import Error
from seqrecords.commit.protocol import give_up
from seqrecords.modes.transaction import Transaction, begin_without_driver, commit, prepare
from seqrecords.spark.bootstrap import Deployment
from seqrecords.spark.dataframe import SOURCE, overwrite_dynamically, write_partition
from seqrecords.spark.datasource import byte_arrays
from seqrecords.spark.datasource.options import (
    check_option_names,
    is_byte_array,
    parse_overwrite_mode,
    parse_paths,
    parse_write_options,
)
from seqrecords.spark.outcomes import check_shared_output
from seqrecords.spark.shipping import ShippedObject
from seqrecords.spark.types import receive_batches, source_schema


def make_writer(deployment: Deployment, spark_options: Mapping[str, str], schema: Any, overwrite: bool) -> Any:
    options = parse_write_options(spark_options, overwrite)
    (target,) = locate(parse_paths(spark_options), retry_seconds=options.retry_seconds)
    if is_byte_array(spark_options):
        check_option_names(spark_options, "ByteArray records", "compression", "writelocality")
        return _BytesWriter(deployment, byte_arrays.prepare(target, source_schema(schema, options), options))
    overwrite_mode = parse_overwrite_mode(spark_options)
    if overwrite_mode == "dynamic":
        options = overwrite_dynamically(target, options)
    transaction = prepare(target, source_schema(schema, options), options, sources=[SOURCE], all_columns=schema.names)
    intent = replace(transaction.intent, always_appends=True, may_be_dynamic=overwrite_mode is None)
    return _Writer(deployment, begin_without_driver(replace(transaction, intent=intent)), schema.names)


@dataclass(frozen=True)
class _Message(WriterCommitMessage):
    """The result of a task: a Receipt, or for ByteArray records the staged file's name. None if it wrote nothing."""

    content: Any


@dataclass(frozen=True)
class _Writer(ShippedObject, DataSourceArrowWriter):
    transaction: Transaction
    names: list[str]

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Message:
        job = self.transaction.job
        if not self.transaction.needs_writing:
            return _Message(None)
        check_shared_output(job.work)
        return _Message(write_partition(job, receive_batches(iterator, self.names, job.source_schema)))

    def commit(self, messages: list[_Message]) -> None:
        commit(self.transaction, [message.content for message in messages])

    def abort(self, messages: list[_Message | None]) -> None:
        give_up(self.transaction.write, None, resumable=False)


@dataclass(frozen=True)
class _BytesWriter(ShippedObject, DataSourceArrowWriter):
    pending: byte_arrays.PendingWrite

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Message:
        return _Message(byte_arrays.stage(self.pending, TaskContext.get().partitionId(), iterator))

    def commit(self, messages: list[_Message]) -> None:
        byte_arrays.commit(self.pending, [message.content for message in messages if message.content])

    def abort(self, messages: list[_Message | None]) -> None:
        with suppress(Error):
            remove_scratch_folder(self.pending.staging)

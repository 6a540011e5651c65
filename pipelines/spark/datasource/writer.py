"""The data source's writer. Spark makes it, runs its tasks and commits it, each in another process."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import DataSourceArrowWriter, WriterCommitMessage

from readers.storage.delete import remove_folder
from readers.storage.locations import locate
from seqcodecs import Error

from ...commit.transaction import Transaction, abort, begin, commit, prepare
from ..bootstrap import Deployment
from ..dataframe import write_partition
from ..outcomes import require_shared
from ..shipping import ShippedObject
from ..types import received, source_schema
from . import byte_arrays
from .options import is_byte_array, paths_of, require_only_connectors, writing_options


def make_writer(deployment: Deployment, given: Mapping[str, str], schema: Any, overwrite: bool) -> Any:
    (target,) = locate(paths_of(given))
    options = writing_options(given, overwrite)
    if is_byte_array(given):
        require_only_connectors(given, "ByteArray records", "compression", "writelocality")
        return _BytesWriter(deployment, byte_arrays.prepare(target, source_schema(schema, options), options))
    transaction = prepare(target, source_schema(schema, options), options)
    begin(transaction)
    return _Writer(deployment, transaction, schema.names)


@dataclass(frozen=True)
class _Message(WriterCommitMessage):
    content: Any


@dataclass(frozen=True)
class _Writer(ShippedObject, DataSourceArrowWriter):
    transaction: Transaction
    names: list[str]

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Message:
        require_shared(self.transaction.job)
        return _Message(write_partition(self.transaction.job, received(iterator, self.names)))

    def commit(self, messages: list[_Message]) -> None:
        commit(self.transaction, [message.content for message in messages], once=False)

    def abort(self, messages: list[_Message | None]) -> None:
        abort(self.transaction)


@dataclass(frozen=True)
class _BytesWriter(ShippedObject, DataSourceArrowWriter):
    writing: byte_arrays.Writing

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Message:
        return _Message(byte_arrays.stage(self.writing, TaskContext.get().partitionId(), iterator))

    def commit(self, messages: list[_Message]) -> None:
        byte_arrays.commit(self.writing, [message.content for message in messages if message.content])

    def abort(self, messages: list[_Message | None]) -> None:
        with suppress(Error):
            remove_folder(self.writing.staging)

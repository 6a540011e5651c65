"""tfx-bsl's C++ coders, alone and under Beam's WriteToTFRecord, which has no encoder of its own."""

import os
from collections.abc import Iterator

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.coders.example_coder import RecordBatchToExamples
from tfx_bsl.coders.sequence_example_coder import SequenceExamplesToRecordBatchDecoder

from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.peers import record_keys, stock_records
from benchmarks.contenders.tuning import drain, fastest_decoder

SEQUENCES = "##SEQUENCE##"
NARROWED = {pa.float64(): pa.float32(), pa.string(): pa.binary()}
TYPES = {"int64": schema_pb2.INT, "float": schema_pb2.FLOAT, "bytes": schema_pb2.BYTES}


def write(source: str, output: str) -> Trial:
    decode = fastest_decoder(source, _encode)

    def run() -> None:
        os.mkdir(output)
        with tf.io.TFRecordWriter(os.path.join(output, "records")) as writer:
            for batch in decode():
                for record in _encode(batch):
                    writer.write(record)

    return Trial(run, lambda: _check_examples(output, source), output)


def write_with_beam(source: str, output: str) -> Trial:
    decode = fastest_decoder(source, _encode)

    def run() -> None:
        # The default runner would first download Prism.
        with beam.Pipeline("FnApiRunner", beam.options.pipeline_options.PipelineOptions([])) as pipeline:
            batches = pipeline | beam.Impulse() | beam.FlatMap(lambda _: decode())
            batches | beam.FlatMap(_encode) | beam.io.WriteToTFRecord(os.path.join(output, "records"))

    return Trial(run, lambda: _check_examples(output, source), output)


def read(source: str, files: list[str], batch_size: int) -> Trial:
    context, sequences = record_keys.of(source)
    schema = schema_pb2.Schema()
    lists = schema.feature.add(name=SEQUENCES, type=schema_pb2.STRUCT).struct_domain
    for parent, keys in [(schema, context), (lists, sequences)]:
        for key, kind in keys.items():
            parent.feature.add(name=key, type=TYPES[kind])
    decoder = SequenceExamplesToRecordBatchDecoder(SEQUENCES, schema.SerializeToString())
    records = stock_records.batches(files, batch_size)

    def batches() -> Iterator[pa.RecordBatch]:
        return (decoder.DecodeBatch(batch.tolist()) for batch in records.as_numpy_iterator())

    def check() -> None:
        keys = pa.Table.from_batches(batches()).flatten()
        keys = keys.rename_columns([name.removeprefix(f"{SEQUENCES}.") for name in keys.column_names])
        wanted = values.expected(source, float32=True)
        values.compare(values.from_keys(keys, wanted), wanted)

    return Trial(lambda: drain(batches()), check)


def _encode(batch: pa.RecordBatch) -> list[bytes]:
    """Encode rows as Examples. The encoder needs each column as one flat list per row, of int64, float32 or bytes."""
    columns = []
    for array in batch.columns:
        offsets = np.arange(len(array) + 1, dtype=np.int32)
        while pa.types.is_list(array.type):
            offsets, array = array.offsets.to_numpy()[offsets], array.values
        columns.append(pa.ListArray.from_arrays(offsets, array.cast(NARROWED.get(array.type, array.type))))
    return RecordBatchToExamples(pa.record_batch(columns, batch.column_names))


def _check_examples(folder: str, source: str) -> None:
    # An Example parses as a SequenceExample that has only a context.
    context, sequences = record_keys.of(source)
    actual = record_keys.parse(folder, context | sequences, {})
    values.compare(actual, values.joined(values.expected(source, float32=True)))

"""Writes records as tutorials do: one protobuf message per row, in a Python loop."""

import os

import pyarrow as pa
import tensorflow as tf

from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.peers import record_keys
from benchmarks.contenders.tuning import fastest_decoder


def write(source: str, output: str) -> Trial:
    decode = fastest_decoder(source)
    schema = pa.schema((field.name, _with_bytes(field.type)) for field in next(decode()).schema)
    context, sequences = record_keys.of(source)
    context_fields = [(key, f"{kind}_list") for key, kind in context.items()]
    sequence_fields = [(key, f"{kind}_list") for key, kind in sequences.items()]

    def encode(row: dict[str, list[object]]) -> bytes:
        # Filling one message in place is much faster than building nested ones, which protobuf copies.
        message = tf.train.SequenceExample()
        features, feature_lists = message.context.feature, message.feature_lists.feature_list
        for key, field in context_fields:
            value = row[key]
            getattr(features[key], field).value.extend(value if isinstance(value, list) else (value,))
        for key, field in sequence_fields:
            steps = feature_lists[key].feature
            for step in row[key]:
                getattr(steps.add(), field).value.extend(step)
        return message.SerializeToString()

    def run() -> None:
        os.mkdir(output)
        with tf.io.TFRecordWriter(os.path.join(output, "records")) as writer:
            for batch in decode():
                for row in batch.cast(schema).to_pylist():
                    writer.write(encode(row))

    def check() -> None:
        wanted = values.expected(source, float32=True)
        values.compare(values.from_keys(record_keys.parse(output, context, sequences), wanted), wanted)

    return Trial(run, check, output)


def _with_bytes(kind: pa.DataType) -> pa.DataType:
    """Replace strings with bytes in a type. Protobuf needs bytes, and this cast costs nothing in Arrow."""
    if pa.types.is_list(kind):
        return pa.list_(_with_bytes(kind.value_type))
    return pa.binary() if kind == pa.string() else kind

"""Padded and ragged batches from stock tf.data and from seqrecords, each taken in a Python loop."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

import readers
from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders import tf_data
from benchmarks.contenders.tuning import drain, fastest

TUNING_ROWS = 4096


def stock(source: str, folder: str, files: list[str], batch_size: int, pad: bool) -> Trial:
    parse = tf_data.stock_parser(folder)

    def parse_and_pad(records: tf.Tensor) -> dict[str, Any]:
        parsed = parse(records)
        return {key: each.to_tensor() if isinstance(each, tf.RaggedTensor) else each for key, each in parsed.items()}

    def build(buffer_size: int | None, autotune: bool) -> tf.data.Dataset:
        options = tf.data.Options()
        options.autotune.enabled = autotune
        records = tf.data.TFRecordDataset(files, buffer_size=buffer_size).batch(batch_size)
        return records.map(parse_and_pad if pad else parse).with_options(options)

    # The settings are tried on the first batches, in the same kind of loop that is timed.
    choices = [build(size, autotune) for size in (None, 1 << 20) for autotune in (False, True)]
    dataset = fastest(choices, lambda choice: drain(choice.take(TUNING_ROWS // batch_size)))
    return _trial(dataset, source, batch_size, pad=pad, masks=False)


def ours(source: str, folder: str, batch_size: int, pad: bool, tensorflow: bool) -> Trial:
    batches = readers.load(folder).batches(batch_size, pad=pad)
    dataset = batches.to_tensorflow() if tensorflow else batches
    return _trial(dataset, source, batch_size, pad=pad, masks=True)


def _trial(batches: Iterable[Mapping[str, Any]], source: str, batch_size: int, *, pad: bool, masks: bool) -> Trial:
    """`masks` says whether the batches have masks, of both padding and nulls."""

    def check() -> None:
        wanted = values.expected(source, float32=True, nulls=masks)
        if pad:
            values.compare_padded(batches, wanted, batch_size, masks=masks)
        else:
            values.compare(values.with_scalars(values.from_batches(batches), wanted), wanted)

    return Trial(lambda: drain(batches), check)

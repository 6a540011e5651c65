"""Stock tf.data and seqrecords in TensorFlow, each taken in a Python loop. The import limits TensorFlow's threads."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import tensorflow as tf

import readers
import readers.tensorflow
import seqrecords
from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.tuning import drain, fastest

TUNING_ROWS = 4096
Parser = Callable[[tf.Tensor], Mapping[str, Any]]

# Thread pools cost CPU seconds as they wake and spin.
tf.config.set_visible_devices([], "GPU")
tf.config.threading.set_inter_op_parallelism_threads(1)
tf.config.threading.set_intra_op_parallelism_threads(1)


def shards(folder: str) -> list[str]:
    return [f"{folder}/{shard.path}" for shard in seqrecords.load(folder).spec.shards]


def stock_parser(folder: str, *, pad: bool = False) -> Parser:
    """Return `parse_sequence_example` for the float32 keys, so doubles lose their exact bits."""
    context, sequences = (
        # The feature of each leaf already parses the leaf's #len keys.
        {key: feature for key, feature in features.items() if "#len" not in key and "#exact" not in key}
        for features in readers.tensorflow.features(seqrecords.load(folder).spec)
    )

    def parse(records: tf.Tensor) -> dict[str, Any]:
        scalars, lists, _ = tf.io.parse_sequence_example(records, context, sequences)
        return {
            key: each.to_tensor() if pad and isinstance(each, tf.RaggedTensor) else each
            for key, each in (scalars | lists).items()
        }

    return parse


def tuned(files: list[str], batch_size: int, parser: Parser, compression: str = "") -> tf.data.Dataset:
    """Return parsed batches, with the settings that gave the first batches fastest."""

    def build(buffer_size: int | None, autotune: bool) -> tf.data.Dataset:
        options = tf.data.Options()
        options.autotune.enabled = autotune
        records = tf.data.TFRecordDataset(files, compression, buffer_size).batch(batch_size)
        return records.map(parser).with_options(options)

    choices = [build(size, autotune) for size in (None, 1 << 20) for autotune in (False, True)]
    return fastest(choices, lambda choice: drain(choice.take(TUNING_ROWS // batch_size)))


def stock(source: str, folder: str, batch_size: int, pad: bool = False) -> Trial:
    dataset = tuned(shards(folder), batch_size, stock_parser(folder, pad=pad))
    return _trial(dataset, source, batch_size, pad=pad, masks=False)


def stock_gzip(source: str, folder: str, file: str, batch_size: int) -> Trial:
    """Read `file`. If it is missing, TensorFlow first writes the records of `folder` into it, as TFX would."""
    if not os.path.exists(file):
        with tf.io.TFRecordWriter(f"{file}.draft", "GZIP") as writer:
            for batch in tf.data.TFRecordDataset(shards(folder)).batch(batch_size):
                drain(map(writer.write, batch.numpy()))
        os.rename(f"{file}.draft", file)
    return _trial(tuned([file], batch_size, stock_parser(folder), "GZIP"), source, batch_size, masks=False)


def parse(source: str, folder: str, batch_size: int) -> Trial:
    parser = partial(readers.tensorflow.parse, spec=seqrecords.load(folder).spec, floats="float32")
    return _trial(tuned(shards(folder), batch_size, parser), source, batch_size)


def ours(
    source: str,
    folder: str,
    batch_size: int,
    *,
    pad: bool = False,
    shuffle: bool = False,
    tensorflow: bool = True,
    float32: bool = False,
) -> Trial:
    """`float32` says whether the doubles of the records were narrowed."""
    data = seqrecords.load(folder)
    batches = (data.shuffle(0) if shuffle else data).batches(batch_size, pad=pad)
    dataset = batches.to_tensorflow() if tensorflow else batches
    return _trial(dataset, source, batch_size, pad=pad, shuffle=shuffle, float32=float32)


def _trial(
    batches: Iterable[Mapping[str, Any]],
    source: str,
    batch_size: int,
    *,
    pad: bool = False,
    masks: bool = True,
    shuffle: bool = False,
    float32: bool = True,
) -> Trial:
    """`masks` says whether the batches have masks, of both padding and nulls."""

    def check() -> None:
        wanted = values.expected(source, float32=float32, nulls=masks)
        if pad:
            values.compare_padded(batches, wanted, batch_size, masks=masks)
        else:
            compare = values.compare_shuffled if shuffle else values.compare
            compare(values.with_scalars(values.from_batches(batches), wanted), wanted)

    return Trial(lambda: drain(batches), check)

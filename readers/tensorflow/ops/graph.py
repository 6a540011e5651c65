"""Reads a recipe's batches with stock ops alone, so that the pipeline can run where Python does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from readers.batching import order
from readers.batching.batch_spec import SupervisedKeys
from readers.batching.iterator import BatchConfig
from readers.batching.schedule import Schedule
from readers.sources.records import RecordSource
from readers.storage.locations import Location
from readers.tensorflow.ops.parsing import parse_batch
from readers.tfrecord.decompress import Compression
from readers.tfrecord.shards import DamagePolicy, ShardFile, check_size, detect_compression
from readers.threads import parallel_map
from seqcodecs.columns import Array, offsets_of
from seqcodecs.errors import UsageError

_COMPRESSIONS = {Compression.NONE: "", Compression.GZIP: "GZIP", Compression.ZLIB: "ZLIB"}


@dataclass(frozen=True)
class _Shards:
    paths: Array
    compressions: Array
    firsts: Array  # The number of each one's first row, and at last the number of rows.


def read_in_graph(config: BatchConfig, supervised_keys: SupervisedKeys, rows: int | None) -> tf.data.Dataset:
    """`rows` is the batches' static size."""
    shards, schedule = _inspect(_require_plain_records(config).shards), config.schedule
    first, count = 0, config.chain.source.rows
    for step in config.chain.ordering:
        part: Any = step.of(count) if isinstance(step, order.WorkerShare) else step
        first, count = first + part.start, part.stop - part.start
    epoch = partial(_epoch, shards, first, schedule)
    if config.start == config.stop:
        batches = epoch(schedule.steps)
    else:
        done, resumed = divmod(config.start, schedule.steps)
        more = -1 if config.stop is None else config.stop // schedule.steps - done - 1
        batches = epoch(resumed).concatenate(epoch(0).repeat(more))

    @tf.autograph.experimental.do_not_convert
    def parse(number: tf.Tensor, records: tf.Tensor) -> Any:
        paths, firsts = tf.constant(shards.paths, tf.string), tf.constant(shards.firsts)

        def place(row: tf.Tensor) -> tf.Tensor:
            shard = tf.searchsorted(firsts, number + row, "right") - 1
            return tf.gather(paths, shard) + ", record " + tf.strings.as_string(number + row - tf.gather(firsts, shard))

        return supervised_keys.split(parse_batch(records, config.batch_spec, rows, place))

    return batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)


def _require_plain_records(config: BatchConfig) -> RecordSource:
    source = config.chain.source
    if config.chain.maps:
        needs, remedy = "map", "map the tf.data.Dataset instead"
    elif not isinstance(source, RecordSource):
        needs, remedy = "Parquet or a table", "convert it first"
    elif source.spec.inferred or any(shard.rows is None for shard in source.shards):
        needs, remedy = "TFRecord files outside a converted dataset", "give a TFRecordDataset's batches to parse"
    elif any(isinstance(step, order.Shuffle) for step in config.chain.ordering):
        needs, remedy = "shuffle", "shuffle the tf.data.Dataset instead"
    elif config.bucket_by is not None:
        needs, remedy = "bucket_by", "leave it out"
    elif source.damage.skip:
        needs, remedy = 'on_error="skip"', "leave it out"
    else:
        return source
    raise UsageError(f'decoder="graph" runs no Python, which {needs} needs; {remedy}, or use decoder="native"')


def _inspect(shards: Sequence[ShardFile]) -> _Shards:
    def compression_name(shard: ShardFile) -> str:
        check_size(shard, DamagePolicy())
        return _COMPRESSIONS[detect_compression(shard)]

    return _Shards(
        np.array([_path_of(shard.location) for shard in shards], object),
        np.array(parallel_map(compression_name, shards), object),
        offsets_of(np.array([shard.rows for shard in shards], np.int64)),
    )


def _path_of(location: Location) -> str:
    if location.is_local:
        return location.path
    scheme, is_url, _ = location.display_path.partition("://")
    if is_url and scheme in tf.io.gfile.get_registered_schemes():
        return location.display_path
    raise UsageError(
        f'decoder="graph" leaves the reading to TensorFlow, which has no file system for {location};'
        ' use decoder="native"'
    )


def _epoch(shards: _Shards, first: int, schedule: Schedule, start: int) -> tf.data.Dataset:
    """From the step `start`: the number of each batch's first row, and its records."""

    def steps(begin: int, end: int) -> tf.data.Dataset:
        low, high = first + schedule.first_row(begin), first + schedule.first_row(end)
        if low == high:
            return tf.data.Dataset.from_tensors((np.int64(low), tf.zeros([0], tf.string))).repeat(end - begin)
        numbers = tf.data.Dataset.range(low, high, schedule.size)
        return tf.data.Dataset.zip((numbers, _records(shards, low, high).batch(schedule.size)))

    # Plain batching gives every step but a halved batch, or an empty one that pads a short share.
    plain = schedule.steps - 2 if schedule.split_last else min(-(-schedule.rows // schedule.size), schedule.steps)
    batches = steps(start, max(start, plain))
    for step in range(max(start, plain), schedule.steps):
        batches = batches.concatenate(steps(step, step + 1))
    return batches


def _records(shards: _Shards, start: int, stop: int) -> tf.data.Dataset:
    firsts = shards.firsts[:-1]
    lows, highs = np.maximum(firsts, start), np.minimum(shards.firsts[1:], stop)
    parts = shards.paths, shards.compressions, lows - firsts, highs - lows
    return tf.data.Dataset.from_tensor_slices(tuple(part[lows < highs] for part in parts)).flat_map(_read_shard)


@tf.autograph.experimental.do_not_convert
def _read_shard(path: tf.Tensor, compression_name: tf.Tensor, skip: tf.Tensor, count: tf.Tensor) -> tf.data.Dataset:
    # TensorFlow takes some cuts for a clean end. What follows the records is reached only if there were too few.
    too_few = tf.data.Dataset.from_tensors(path).flat_map(_fail_as_cut)
    return tf.data.TFRecordDataset(path, compression_name).skip(skip).concatenate(too_few).take(count)


@tf.autograph.experimental.do_not_convert
def _fail_as_cut(path: tf.Tensor) -> tf.data.Dataset:
    message = path + " is cut short: it holds fewer records than the spec says; get the file again"
    with tf.control_dependencies([tf.raw_ops.Assert(condition=False, data=[message])]):
        return tf.data.Dataset.from_tensors(tf.identity(path))

"""Reads the batches of a BatchConfig with only stock ops, so that the pipeline can run without Python."""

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
from readers.derived.base import Derived
from readers.sources.records import RecordSource
from readers.storage.locations import Location
from readers.storage.stores.client import Stamp
from readers.tensorflow.ops.parsing import parse_batch, refuse_random_crops
from readers.tfrecord.decompress import Compression
from readers.tfrecord.shards import DamagePolicy, ShardFile, check_size, detect_compression
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.columns import Array, offsets_of
from seqcodecs.errors import UsageError

_COMPRESSION_NAMES = {Compression.NONE: "", Compression.GZIP: "GZIP", Compression.ZLIB: "ZLIB"}


@dataclass(frozen=True)
class _Shards:
    paths: Array
    compressions: Array
    first_rows: Array  # The index of each shard's first row, followed by the total number of rows.


def read_in_graph(config: BatchConfig, supervised_keys: SupervisedKeys, rows: int | None) -> tf.data.Dataset:
    """Returns the batches as a dataset of stock ops. `rows` is the static size of a batch, or None if it varies."""
    refuse_random_crops(config.batch_spec, 'decoder="graph"')
    shards, schedule = _inspect_shards(_require_plain_records(config).shards), config.schedule
    selected = order.contiguous_range(config.chain.source.rows, config.chain.ordering)
    assert selected
    read_epoch = partial(_read_epoch, shards, selected.start, schedule)
    if config.start == config.stop:
        batches = read_epoch(schedule.steps)  # An empty dataset.
    else:
        first_epoch, first_step = divmod(config.start, schedule.steps)
        # `repeat(-1)` repeats forever.
        more_epochs = -1 if config.stop is None else config.stop // schedule.steps - first_epoch - 1
        batches = read_epoch(first_step).concatenate(read_epoch(0).repeat(more_epochs))

    @tf.autograph.experimental.do_not_convert
    def parse(batch_start: tf.Tensor, records: tf.Tensor) -> Any:
        paths, first_rows = tf.constant(shards.paths, tf.string), tf.constant(shards.first_rows)

        def locate_row(row: tf.Tensor) -> tf.Tensor:
            shard = tf.searchsorted(first_rows, batch_start + row, "right") - 1
            return (
                tf.gather(paths, shard)
                + ", record "
                + tf.strings.as_string(batch_start + row - tf.gather(first_rows, shard))
            )

        return supervised_keys.split(parse_batch(records, config.batch_spec, rows, locate_row))

    return batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)


def _require_plain_records(config: BatchConfig) -> RecordSource:
    """Returns the source, after checking that the batches need nothing that only Python can do."""
    source = config.chain.source
    if config.chain.maps or config.batch_spec.functions:
        unsupported, remedy = "map", "map the tf.data.Dataset instead"
    elif isinstance(source, Derived):
        unsupported, remedy = "filter, a list of rows, windows, pack or mix", "use the operations of tf.data instead"
    elif config.timeline.first_step:
        unsupported, remedy = "a state from other workers or another batch size", "pass a step as start"
    elif not isinstance(source, RecordSource):
        unsupported, remedy = "Parquet or a table", "convert it first"
    elif source.decoder.spec.inferred or any(shard.rows is None for shard in source.shards):
        unsupported, remedy = "TFRecord files outside a converted dataset", "give a TFRecordDataset's batches to parse"
    elif config.chain.has_shuffle:
        unsupported, remedy = "shuffle", "shuffle the tf.data.Dataset instead"
    elif config.bucket_by is not None:
        unsupported, remedy = "bucket_by", "leave it out"
    elif source.damage.skip:
        unsupported, remedy = 'on_error="skip"', "leave it out"
    elif source.decoder.spec.casts:
        unsupported, remedy = "types", "convert with it"
    elif source.decoder.folder_keys:
        unsupported, remedy = "a column from key=value folders", "leave it out with columns="
    elif source.indexes.cache:
        unsupported, remedy = "cache", "leave it out"
    else:
        return source
    raise UsageError(f'decoder="graph" runs no Python, which {unsupported} needs; {remedy}, or use decoder="native"')


def _inspect_shards(shards: Sequence[ShardFile]) -> _Shards:
    """Checks the size of each shard, and detects its compression."""

    def compression_name(shard: ShardFile) -> str:
        info = shard.location.info()
        if not info.is_file:
            raise Error(f'{shard.location} is missing, though the spec lists it; decoder="graph" reads no kept shards')
        check_size(shard, DamagePolicy(), Stamp(info.size))
        return _COMPRESSION_NAMES[detect_compression(shard)]

    return _Shards(
        np.array([_tensorflow_path(shard.location) for shard in shards], object),
        np.array(parallel_map(compression_name, shards), object),
        offsets_of(np.array([shard.rows for shard in shards], np.int64)),
    )


def _tensorflow_path(location: Location) -> str:
    if location.is_local:
        return location.path
    scheme, is_url, _ = location.display_path.partition("://")
    if is_url and scheme in tf.io.gfile.get_registered_schemes():
        return location.display_path
    raise UsageError(
        f'decoder="graph" leaves the reading to TensorFlow, which has no file system for {location};'
        ' use decoder="native"'
    )


def _read_epoch(shards: _Shards, first_row: int, schedule: Schedule, start_step: int) -> tf.data.Dataset:
    """Returns an epoch from `start_step`. Each element is the index of a batch's first row, and its records."""

    def read_steps(begin: int, end: int) -> tf.data.Dataset:
        low, high = first_row + schedule.first_row(begin), first_row + schedule.first_row(end)
        if low == high:
            return tf.data.Dataset.from_tensors((np.int64(low), tf.zeros([0], tf.string))).repeat(end - begin)
        batch_starts = tf.data.Dataset.range(low, high, schedule.size)
        return tf.data.Dataset.zip((batch_starts, _read_records(shards, low, high).batch(schedule.size)))

    # `batch` can produce every step except the two steps of a halved batch, and an empty batch that pads a short share.
    # Those steps are read one by one.
    regular_steps = (
        schedule.steps - 2 if schedule.split_last else min(-(-schedule.rows // schedule.size), schedule.steps)
    )
    batches = read_steps(start_step, max(start_step, regular_steps))
    for step in range(max(start_step, regular_steps), schedule.steps):
        batches = batches.concatenate(read_steps(step, step + 1))
    return batches


def _read_records(shards: _Shards, start: int, stop: int) -> tf.data.Dataset:
    """Returns the serialized records from row `start` up to row `stop`."""
    first_rows = shards.first_rows[:-1]
    lows, highs = np.maximum(first_rows, start), np.minimum(shards.first_rows[1:], stop)
    shard_arguments = shards.paths, shards.compressions, lows - first_rows, highs - lows
    return tf.data.Dataset.from_tensor_slices(tuple(argument[lows < highs] for argument in shard_arguments)).flat_map(
        _read_shard
    )


@tf.autograph.experimental.do_not_convert
def _read_shard(path: tf.Tensor, compression_name: tf.Tensor, skip: tf.Tensor, count: tf.Tensor) -> tf.data.Dataset:
    # TensorFlow reads some truncated files without an error. So a failing dataset follows the records, and `take`
    # reaches it only if the file has too few records.
    too_few = tf.data.Dataset.from_tensors(path).flat_map(_fail_as_truncated)
    return tf.data.TFRecordDataset(path, compression_name).skip(skip).concatenate(too_few).take(count)


@tf.autograph.experimental.do_not_convert
def _fail_as_truncated(path: tf.Tensor) -> tf.data.Dataset:
    message = path + " is cut short: it holds fewer records than the spec says; get the file again"
    with tf.control_dependencies([tf.raw_ops.Assert(condition=False, data=[message])]):
        return tf.data.Dataset.from_tensors(tf.identity(path))

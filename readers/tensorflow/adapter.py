"""Builds the tf.data.Dataset that `Batches.to_tensorflow` returns."""

from functools import partial
from typing import Any

import tensorflow as tf

from readers.batching.batch_spec import SupervisedKeys
from readers.batching.iterator import BatchConfig, iterate_batch_groups
from readers.tensorflow.bridge import (
    ENDLESS,
    dataset_from_arrays,
    with_count,
)
from readers.tensorflow.devices import prefetch
from readers.tensorflow.eager import EagerDataset
from readers.tensorflow.ops.graph import read_in_graph
from readers.tensorflow.stacks import StackFormat
from readers.tensorflow.tensors import specs_of
from seqcodecs.errors import UsageError


def to_tensorflow(config: BatchConfig, supervised_keys: SupervisedKeys, device: Any, decoder: str) -> tf.data.Dataset:
    if decoder not in ("native", "graph"):
        raise UsageError(f'decoder is "native" or "graph", not {decoder!r}')
    count = _count_steps(config)
    all_batches_full = config.batch_spec.rows or (config.schedule.drop_remainder and not config.may_skip_steps)
    rows = config.schedule.size if all_batches_full else None
    dataset = (
        read_in_graph(config, supervised_keys, rows)
        if decoder == "graph"
        else _read_natively(config, supervised_keys, rows, count)
    )
    if decoder == "graph" and count is not None:
        dataset = with_count(dataset, count)
    options = tf.data.Options()
    # Workers select their rows with `Dataset.shard`. With auto-sharding, a distribution strategy would shard again, and
    # drop most of each share.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return prefetch(EagerDataset(dataset.with_options(options), config.batch_spec, supervised_keys), device)


def _count_steps(config: BatchConfig) -> int | None:
    """Returns the number of batches, which may be ENDLESS, or None if it is not known in advance."""
    if config.may_skip_steps:
        return None
    if config.stop is None:
        return ENDLESS
    return config.stop - config.start


def _read_natively(
    config: BatchConfig, supervised_keys: SupervisedKeys, rows: int | None, count: int | None
) -> tf.data.Dataset:
    """Uses the native decoder, and passes its batches to TensorFlow in stacks."""
    stacks = StackFormat(config.batch_spec, specs_of(config.batch_spec, rows))
    open_pass = partial(iterate_batch_groups, config, cut_batches=stacks.cut)
    if stacks.needs_slicing:
        return dataset_from_arrays(
            open_pass,
            count,
            stacks.dtypes(),
            stacks.build,
            unstacked_specs=stacks.row_specs(),
            finish=lambda *row: supervised_keys.split(stacks.slice_batch(*row)),
        )
    return dataset_from_arrays(
        open_pass,
        count,
        stacks.dtypes(),
        lambda components: supervised_keys.split(stacks.build(components)),
        unstacked_specs=supervised_keys.split(stacks.row_specs()),
    )

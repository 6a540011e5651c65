"""Builds the tf.data.Dataset that `Batches.to_tensorflow` returns."""

from typing import Any

import tensorflow as tf

from readers.batching.assemble import cut_batches
from readers.batching.batch_spec import BatchSpec, SupervisedKeys
from readers.batching.iterator import BatchConfig, iterate_batch_groups
from readers.tensorflow.bridge import (
    ENDLESS,
    Components,
    component_dtypes,
    dataset_from_arrays,
    from_components,
    to_components,
    with_count,
)
from readers.tensorflow.devices import prefetch
from readers.tensorflow.ops.graph import read_in_graph
from readers.tensorflow.stacks import build_stack, cut_stacks, stack_dtypes
from readers.tensorflow.tensors import specs_of
from seqcodecs.columns import Columns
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
    return prefetch(dataset.with_options(options), device)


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
    """Uses the native decoder. Batches without padding are passed to TensorFlow in stacks, others one by one."""
    batch_spec = config.batch_spec
    specs = specs_of(batch_spec, rows)
    if not batch_spec.pad and not batch_spec.rows:
        return dataset_from_arrays(
            lambda: iterate_batch_groups(config, cut_batches=cut_stacks),
            count,
            stack_dtypes(batch_spec),
            lambda components: supervised_keys.split(build_stack(components, batch_spec)),
            unstacked_specs=supervised_keys.split(specs),
        )

    def cut_to_components(columns: Columns, edges: list[int], batch_spec: BatchSpec) -> list[Components]:
        return [to_components(batch, specs) for batch in cut_batches(columns, edges, batch_spec)]

    return dataset_from_arrays(
        lambda: iterate_batch_groups(config, cut_batches=cut_to_components),
        count,
        component_dtypes(specs),
        lambda components: supervised_keys.split(from_components(components, specs)),
    )

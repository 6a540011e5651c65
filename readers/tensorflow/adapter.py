"""Makes a tf.data.Dataset of a recipe's batches."""

from typing import Any

import tensorflow as tf

from readers.batching.assemble import cut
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
from readers.tensorflow.stacks import cut_stacks, stack_dtypes, stacked
from readers.tensorflow.tensors import specs_of
from seqcodecs.columns import Columns
from seqcodecs.errors import UsageError


def to_tensorflow(config: BatchConfig, supervised_keys: SupervisedKeys, device: Any, decoder: str) -> tf.data.Dataset:
    if decoder not in ("native", "graph"):
        raise UsageError(f'decoder is "native" or "graph", not {decoder!r}')
    count = None if config.may_skip_steps else ENDLESS if config.stop is None else config.stop - config.start
    whole = config.batch_spec.rows or (config.schedule.dropping and not config.may_skip_steps)
    rows = config.schedule.size if whole else None
    dataset = (
        read_in_graph(config, supervised_keys, rows)
        if decoder == "graph"
        else _read_natively(config, supervised_keys, rows, count)
    )
    if decoder == "graph" and count is not None:
        dataset = with_count(dataset, count)
    options = tf.data.Options()
    # Workers take their rows with `Dataset.shard`. A strategy would otherwise drop most of each share.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return prefetch(dataset.with_options(options), device)


def _read_natively(
    config: BatchConfig, supervised_keys: SupervisedKeys, rows: int | None, count: int | None
) -> tf.data.Dataset:
    batch_spec, specs = config.batch_spec, specs_of(config.batch_spec, rows)
    if not batch_spec.pad and not batch_spec.rows:
        return dataset_from_arrays(
            lambda: iterate_batch_groups(config, cut=cut_stacks),
            count,
            stack_dtypes(batch_spec),
            lambda parts: supervised_keys.split(stacked(parts, batch_spec)),
            stacks_of=supervised_keys.split(specs),
        )

    def cut_singly(columns: Columns, edges: list[int], batch_spec: BatchSpec) -> list[Components]:
        return [to_components(batch, specs) for batch in cut(columns, edges, batch_spec)]

    return dataset_from_arrays(
        lambda: iterate_batch_groups(config, cut=cut_singly),
        count,
        component_dtypes(specs),
        lambda parts: supervised_keys.split(from_components(parts, specs)),
    )

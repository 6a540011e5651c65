"""Builds the tf.data.Dataset that `Batches.to_tensorflow` returns."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import tensorflow as tf

from readers.batching.batch_spec import SupervisedKeys
from readers.batching.iterator import BatchConfig, iterate_batch_groups, iterate_batches
from readers.loops.caller import find_caller
from readers.loops.epochs import Loops
from readers.loops.keras import find_refusals
from readers.loops.request import BatchRequest
from readers.tensorflow.bridge import (
    ENDLESS,
    ComponentGroups,
    component_dtypes,
    dataset_from_arrays,
    from_components,
    to_components,
    with_count,
)
from readers.tensorflow.devices import prefetch
from readers.tensorflow.eager import EagerDataset
from readers.tensorflow.keras import CheckedDataset
from readers.tensorflow.ops.graph import read_in_graph
from readers.tensorflow.reshuffling import with_new_epochs
from readers.tensorflow.stacks import StackFormat
from readers.tensorflow.tensors import dtype_of, spec_of, specs_of
from seqcodecs.errors import UsageError


def to_tensorflow(
    request: BatchRequest, supervised_keys: SupervisedKeys, reshuffle: bool | None, device: Any, decoder: str
) -> tf.data.Dataset:
    if decoder not in ("native", "graph"):
        raise UsageError(f'decoder is "native" or "graph", not {decoder!r}')
    # The number of batches is part of the dataset, so `shard()` cannot wait for the loop.
    caller = find_caller(None, request)
    caller.check(request)
    request = caller.share_of(request)
    loops, config = Loops(request, reshuffle), request.config()
    count = _count_steps(config)
    rows = config.fixed_rows
    if decoder == "graph":
        if reshuffle:
            raise UsageError('decoder="graph" runs no Python, which reshuffle needs; leave one of them out')
        dataset = read_in_graph(config, supervised_keys, rows)
        dataset = dataset if count is None else with_count(dataset, count)
    elif config.batch_spec.functions:
        dataset = _read_mapped(loops, request, supervised_keys, count)
    elif loops.reshuffle:
        count = None if config.start else count  # The first loop is shorter than the others.
        dataset = with_new_epochs(loops, request, count, partial(_read_natively, config, supervised_keys, rows, count))
        if config.start:  # Without a length, Keras would cut every epoch to that of the first.
            dataset = _with_nominal_count(dataset, config.schedule.steps)
    else:
        dataset = _read_natively(config, supervised_keys, rows, count, partial(iterate_batch_groups, config))
    options = tf.data.Options()
    # Workers select their rows with `Dataset.shard`. With auto-sharding, a distribution strategy would shard again, and
    # drop most of each share.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    if loops.reshuffle:  # A prefetch that tf.data adds by itself would take the last batch of a short epoch too soon.
        options.experimental_optimization.inject_prefetch = False
    dataset = dataset.with_options(options)
    if not config.batch_spec.functions:
        dataset = EagerDataset(dataset, config.batch_spec, supervised_keys)
    return CheckedDataset(
        prefetch(dataset, device), find_refusals(config, reshuffles_by_default=loops.reshuffles_by_default)
    )


def _read_mapped(
    loops: Loops, request: BatchRequest, supervised_keys: SupervisedKeys, count: int | None
) -> tf.data.Dataset:
    """Passes the results of `Batches.map` to TensorFlow. Their shapes are not known, so they go one at a time."""
    config, function = request.config(), request.batch_spec.functions[-1]
    specs = {
        key: spec_of(dtype_of(dtype), () if key in function.scalars else (None, *shape), ragged_rank)
        for key, (dtype, shape, ragged_rank) in function.signature.items()
    }

    def open_pass() -> ComponentGroups:
        loop = loops.next_loop(request) if loops.reshuffle else None
        batches = loops.run(loop, iterate_batches(loop.config), None) if loop else iterate_batches(config)
        with closing(batches):
            yield from ([to_components(batch, specs)] for batch in batches)

    first_loop_is_short = loops.reshuffle and config.start
    dataset = dataset_from_arrays(
        open_pass,
        None if first_loop_is_short else count,
        component_dtypes(specs),
        lambda tensors: supervised_keys.split(from_components(tensors, specs)),
    )
    return _with_nominal_count(dataset, config.schedule.steps) if first_loop_is_short else dataset


def _with_nominal_count(dataset: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Works like `with_count`, but a loop may have fewer elements.

    tf.data takes a choice for endless if any alternative is, even one that is never chosen. `take` then has a length.
    """
    always_first = tf.data.Dataset.from_tensors(tf.constant(0, tf.int64)).repeat()
    return tf.data.Dataset.choose_from_datasets([dataset, with_count(dataset, ENDLESS)], always_first).take(count)


def _count_steps(config: BatchConfig) -> int | None:
    """Returns the number of batches, which may be ENDLESS, or None if it is not known in advance."""
    if config.may_skip_steps:
        return None
    if config.stop is None:
        return ENDLESS
    return config.stop - config.start


def _read_natively(
    config: BatchConfig,
    supervised_keys: SupervisedKeys,
    rows: int | None,
    count: int | None,
    iterate: Callable[..., ComponentGroups],
    arguments: Sequence[tf.Tensor] = (),
) -> tf.data.Dataset:
    """Uses the native decoder, and passes its batches to TensorFlow in stacks."""
    stacks = StackFormat(config.batch_spec, specs_of(config.batch_spec, rows))
    open_pass = partial(iterate, cut_batches=stacks.cut)
    if stacks.needs_slicing:
        return dataset_from_arrays(
            open_pass,
            count,
            stacks.dtypes(),
            stacks.build,
            arguments,
            unstacked_specs=stacks.row_specs(),
            finish=lambda *row: supervised_keys.split(stacks.slice_batch(*row)),
        )
    return dataset_from_arrays(
        open_pass,
        count,
        stacks.dtypes(),
        lambda components: supervised_keys.split(stacks.build(components)),
        arguments,
        unstacked_specs=supervised_keys.split(stacks.row_specs()),
    )

"""Builds the tf.data.Dataset that `Batches.to_tensorflow` returns."""

from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import tensorflow as tf

from readers.batching.batch_spec import SupervisedKeys
from readers.batching.chain import Chain
from readers.batching.iterator import BatchConfig, iterate_batch_groups, iterate_batches
from readers.batching.order import Slice
from readers.loops.caller import find_caller
from readers.loops.epochs import Loops
from readers.loops.keras import find_refusals
from readers.loops.request import BatchRequest
from readers.sources.records import RecordSource
from readers.tensorflow.bridge import (
    ENDLESS,
    ComponentGroups,
    map_inline,
    pass_batches,
    pass_tokens,
    take_arrays,
    take_count,
    unstack,
    with_count,
)
from readers.tensorflow.devices import prefetch
from readers.tensorflow.eager import EagerDataset
from readers.tensorflow.keras import CheckedDataset
from readers.tensorflow.ops.graph import read_in_graph
from readers.tensorflow.reshuffling import iterate_next_loop
from readers.tensorflow.stacks import Stack, StackFormat
from readers.tensorflow.tensors import ElementLayout, Finish, dtype_of, spec_of, specs_of
from seqcodecs.errors import Error, UsageError

_MAX_SMALL_BATCH = 64  # Up to this size, the ops for each batch take longer than one more copy of its values.
_MIN_LARGE_ROW_BYTES = 4096
_SAMPLE_ROWS = 8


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
    make_layout = partial(ElementLayout, specs_of(config.batch_spec, rows), supervised_keys, config.batch_spec)
    if decoder == "graph":
        if reshuffle:
            raise UsageError('decoder="graph" runs no Python, which reshuffle needs; leave one of them out')
        parsed = read_in_graph(config, supervised_keys, rows)
        parsed = _with_options(parsed if count is None else with_count(parsed, count), reshuffle=loops.reshuffle)
        layout = make_layout()
        dataset: tf.data.Dataset = EagerDataset(parsed, layout, partial(_disassembled, parsed, layout))
    elif config.batch_spec.functions:
        dataset = _read_mapped(loops, request, supervised_keys, count)
    else:
        dataset = _read_natively(loops, request, make_layout(), count)
    refusals = find_refusals(config, reshuffles_by_default=loops.reshuffles_by_default)
    return CheckedDataset(prefetch(dataset, device), refusals)


def _disassembled(dataset: tf.data.Dataset, layout: ElementLayout, finish: Finish) -> tf.data.Dataset:
    return dataset.map(
        tf.autograph.experimental.do_not_convert(lambda *element: tuple(finish(layout.disassemble(element))))
    )


def _with_options(dataset: tf.data.Dataset, *, reshuffle: bool) -> tf.data.Dataset:
    options = tf.data.Options()
    # Workers select their rows with `Dataset.shard`. With auto-sharding, a distribution strategy would shard again, and
    # drop most of each share.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    if reshuffle:  # A prefetch that tf.data adds by itself would take the last batch of a short epoch too soon.
        options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def _read_mapped(
    loops: Loops, request: BatchRequest, supervised_keys: SupervisedKeys, count: int | None
) -> tf.data.Dataset:
    """Passes the results of `Batches.map` to TensorFlow. Their shapes are not known, so they go one at a time."""
    config, function = request.config(), request.batch_spec.functions[-1]
    specs = {
        key: spec_of(dtype_of(dtype), (None, *shape) if function.first_shapes[key] else (), ragged_rank)
        for key, (dtype, shape, ragged_rank) in function.signature.items()
    }

    first_loop_is_short = loops.reshuffle and config.start

    def open_pass() -> Generator[Any, None, None]:
        loop = loops.next_loop(request) if loops.reshuffle else None
        yield from loops.run(loop, iterate_batches(loop.config), None) if loop else iterate_batches(config)

    def wrap(dataset: tf.data.Dataset) -> tf.data.Dataset:
        dataset = _with_nominal_count(dataset, config.schedule.steps) if first_loop_is_short else dataset
        return _with_options(dataset, reshuffle=loops.reshuffle)

    layout = ElementLayout(specs, supervised_keys)
    return pass_batches(open_pass, None if first_loop_is_short else count, layout, wrap=wrap)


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


def _read_natively(loops: Loops, request: BatchRequest, layout: ElementLayout, count: int | None) -> tf.data.Dataset:
    """Uses the native decoder, and passes its batches to TensorFlow in stacks."""
    config = request.config()
    iterate = partial(iterate_next_loop, loops, request) if loops.reshuffle else partial(iterate_batch_groups, config)
    first_loop_is_short = loops.reshuffle and config.start
    count = None if first_loop_is_short else count
    large_strings = _find_large_strings(config)

    def read(finish: Finish, specs: Any = None, *, encodes_ragged: bool = False) -> tf.data.Dataset:
        stack_format = StackFormat(config.batch_spec, config.usual_rows, large_strings, encodes_ragged=encodes_ragged)
        tokens = pass_tokens(lambda: _as_arrays(iterate(cut_batches=stack_format.cut)), is_counted=count is not None)
        row_dtypes, shared_dtypes = stack_format.dtypes()

        def fetch(token: tf.Tensor) -> list[tf.Tensor]:
            tensors = take_arrays(token, row_dtypes + shared_dtypes)
            return stack_format.build(tensors[: len(row_dtypes)], tensors[len(row_dtypes) :])

        if stack_format.needs_slicing:
            rows = unstack(map_inline(tokens, fetch))
            dataset = map_inline(rows, lambda *row: finish(stack_format.slice_batch(row)), specs)
        else:
            dataset = unstack(map_inline(tokens, lambda token: finish(stack_format.slice_batch(fetch(token)))), specs)
        dataset = take_count(dataset, count)
        if first_loop_is_short and specs:  # Without a length, Keras would cut every epoch to that of the first.
            dataset = _with_nominal_count(dataset, config.schedule.steps)
        return _with_options(dataset, reshuffle=loops.reshuffle)

    is_small = config.usual_rows <= _MAX_SMALL_BATCH
    return EagerDataset(read(layout.encode, layout.element_spec, encodes_ragged=is_small), layout, read)


def _find_large_strings(config: BatchConfig) -> set[str]:
    """Returns the keys whose strings are large in the first records. This decides only how they are sent."""
    source, batch_spec = config.chain.source, config.batch_spec
    fields = [field for field in batch_spec.fields if field.dtype.kind == "O"]
    if not fields or config.chain.maps or not isinstance(source, RecordSource) or source.damage.skip:
        return set()
    if sum(shard.size for shard in source.shards) > _MIN_LARGE_ROW_BYTES * source.rows > 0:
        first_rows = Chain(source, (Slice(0, min(source.rows, _SAMPLE_ROWS)),))
        with suppress(Error):  # The loop reports it, if it reads these rows.
            for columns in first_rows.stream(lambda rows: config.decode(rows, batch_spec.spec)):
                return {field.key for field in fields if columns.nodes[field.node.index].text is None}
    return set()


def _as_arrays(groups: Generator[list[Stack], None, None]) -> ComponentGroups:
    with closing(groups):
        for stacks in groups:
            yield [stack.rows + stack.shared for stack in stacks]
            del stacks  # Free them before the next ones arrive.

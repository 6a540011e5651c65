"""Makes a tf.data.Dataset of a recipe's batches."""

from typing import Any

import tensorflow as tf

from readers.batching.assemble import cut
from readers.batching.batch_spec import Form, Roles
from readers.batching.iterator import Recipe, produce_jobs
from readers.tensorflow.bridge import ENDLESS, Parts, hand_over, part_dtypes, put_together, take_apart, with_count
from readers.tensorflow.devices import prefetch
from readers.tensorflow.ops.graph import read_in_graph
from readers.tensorflow.stacks import cut_stacks, stack_dtypes, stacked
from readers.tensorflow.tensors import specs_of
from seqcodecs.columns import Columns
from seqcodecs.errors import UsageError


def to_tensorflow(recipe: Recipe, roles: Roles, device: Any, decoder: str) -> tf.data.Dataset:
    if decoder not in ("native", "graph"):
        raise UsageError(f'decoder is "native" or "graph", not {decoder!r}')
    count = None if recipe.may_fall_short else ENDLESS if recipe.stop is None else recipe.stop - recipe.start
    whole = recipe.form.rows or (recipe.schedule.dropping and not recipe.may_fall_short)
    rows = recipe.schedule.size if whole else None
    dataset = read_in_graph(recipe, roles, rows) if decoder == "graph" else _read_natively(recipe, roles, rows, count)
    if decoder == "graph" and count is not None:
        dataset = with_count(dataset, count)
    options = tf.data.Options()
    # Workers take their rows with `Dataset.shard`. A strategy would otherwise drop most of each share.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return prefetch(dataset.with_options(options), device)


def _read_natively(recipe: Recipe, roles: Roles, rows: int | None, count: int | None) -> tf.data.Dataset:
    form, specs = recipe.form, specs_of(recipe.form, rows)
    if not form.pad and not form.rows:
        return hand_over(
            lambda: produce_jobs(recipe, cut=cut_stacks),
            count,
            stack_dtypes(form),
            lambda parts: roles.split(stacked(parts, form)),
            stacks_of=roles.split(specs),
        )

    def cut_singly(columns: Columns, edges: list[int], form: Form) -> list[Parts]:
        return [take_apart(batch, specs) for batch in cut(columns, edges, form)]

    return hand_over(
        lambda: produce_jobs(recipe, cut=cut_singly),
        count,
        part_dtypes(specs),
        lambda parts: roles.split(put_together(parts, specs)),
    )

"""Applies the placements of a spec with stock ops, following the same rules as `seqcodecs.placements.nesting`."""

import tensorflow as tf

from readers.tensorflow.ops.checks import Checks
from readers.tensorflow.ops.entries import Entries, lengths_of, splits_of
from readers.tensorflow.ops.values import OVERFLOW, decode_raw
from seqcodecs import Spec
from seqcodecs.plan import Plan, Type
from seqcodecs.schema.folding import Shape, fixed_product, format_shape

OTHER_LENGTHS = "its lengths differ from those of another field of the same list"


def nest(stored: Entries, stored_plan: Plan, spec: Spec, checks: Checks) -> Entries:
    """Turns the entries of the spec's stored form into those of the spec."""
    plan = spec.plan
    nested = Entries({}, {}, {})
    for leaf in plan.leaves:
        placement = plan.placements.get(leaf.name)
        source = stored_plan.by_name[placement.key if placement and placement.key is not None else leaf.name][-1]
        splits = [stored.splits[index] for index in source.lists]
        values = stored.values[source.index]
        if placement and placement.shape:
            splits = _fold_splits(splits, stored.nulls.get(source.lists[-1]), placement.shape, leaf.name, checks)
            for list_node, lengths in (stored_plan.by_name[key] for key in reversed(placement.lengths)):
                row_splits = stored.splits[list_node.index]
                splits = _group_splits(splits, row_splits, stored.values[lengths.index], leaf.name, checks)
        if placement and placement.tensor:
            flat, values = decode_raw(values, splits, placement.tensor.dtype, leaf.name, checks)
            splits = _fold_splits(
                [*splits, flat], stored.nulls.get(source.index), placement.tensor.shape, leaf.name, checks
            )
            if values.dtype != leaf.dtype:
                values, doubles = tf.cast(values, tf.float32), values
                checks.fail_if(tf.math.is_inf(values) & tf.math.is_finite(doubles), splits, leaf.name, OVERFLOW)
        for depth, index in enumerate(leaf.lists):
            if (known := nested.splits.setdefault(index, splits[depth])) is not splits[depth]:
                checks.fail_if(tf.not_equal(known, splits[depth])[1:], splits[:depth], leaf.name, OTHER_LENGTHS)
            if length := spec.profile.lengths[plan.nodes[index].id]:
                check_fixed_length(splits[: depth + 1], length, leaf.name, checks)
        nested.values[leaf.index] = values
        # The lists that a placement adds come after the stored ones, and are never null.
        value_index = leaf.lists[-len(placement.tensor.shape)] if placement and placement.tensor else leaf.index
        for index, stored_index in (*zip(leaf.lists, source.lists, strict=False), (value_index, source.index)):
            if stored_index in stored.nulls:
                nested.nulls[index] = stored.nulls[stored_index]
    stored_indices = {node.id: node.index for node in stored_plan.nodes if node.type is Type.STRUCT}
    for node in plan.nodes:
        if node.id in spec.profile.nulls and node.index not in nested.nulls:
            entries = nested.splits[node.lists[-1]][-1] if node.lists else checks.rows
            no_nulls = tf.zeros([entries], tf.bool)
            nested.nulls[node.index] = stored.nulls.get(stored_indices.get(node.id, -1), no_nulls)
    return nested


def check_fixed_length(splits: list[tf.Tensor], length: int, name: str, checks: Checks) -> None:
    """Checks the innermost of these row splits."""
    cause = f"a list lacks the length {length} of its shape"
    checks.fail_if(tf.not_equal(lengths_of(splits[-1]), length), splits[:-1], name, cause)


def _fold_splits(
    splits: list[tf.Tensor], nulls: tf.Tensor | None, shape: Shape, name: str, checks: Checks
) -> list[tf.Tensor]:
    """Replaces the innermost row splits with those of the lists in `shape`. `nulls` marks the null flat lists."""
    *outer, flat = splits
    counts = lengths_of(flat)
    list_counts = tf.ones_like(counts) if nulls is None else tf.cast(~nulls, tf.int64)
    product = fixed_product(shape)
    wrong = tf.not_equal(counts % product, 0) if None in shape else tf.not_equal(counts, list_counts * product)
    checks.fail_if(wrong, outer, name, f"its values do not fill the shape {format_shape(shape)}")
    for level, length in enumerate(shape):
        lengths = counts // product if length is None else tf.ones_like(counts) * length
        outer.append(splits_of(tf.repeat(lengths, list_counts) if level else lengths * list_counts))
        list_counts *= lengths
    return outer


def _group_splits(
    splits: list[tf.Tensor], row_splits: tf.Tensor, lengths: tf.Tensor, name: str, checks: Checks
) -> list[tf.Tensor]:
    """Divides the elements of each row into lists of the given lengths. `row_splits` are those of `lengths`."""
    cause = "its row lengths do not add up to its values"
    checks.fail_if((lengths < 0) | (lengths >= 2**31), [row_splits], name, cause)
    grouped = splits_of(lengths)
    checks.fail_if(tf.not_equal(tf.gather(grouped, row_splits), splits[0])[1:], [], name, cause)
    return [row_splits, grouped, *splits[1:]]

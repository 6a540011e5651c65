"""Shapes decoded columns into the batch that a BatchSpec describes, with stock ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from readers.batching.batch_spec import NULL_LABEL, ROW_MASK, BatchField, BatchSpec
from readers.padding import Pad
from readers.tensorflow.ops.checks import Checks
from readers.tensorflow.ops.entries import Entries, lengths_of
from readers.tensorflow.tensors import Specs, assemble


def shape_batch(decoded: Entries, batch_spec: BatchSpec, specs: Specs, checks: Checks) -> dict[str, Any]:
    rows = checks.rows
    # The flat values and the nested row splits of each key.
    components: dict[str, tuple[tf.Tensor, list[tf.Tensor]]] = {}
    for field in batch_spec.fields:
        values = (decoded.nulls if field.is_nulls else decoded.values)[field.node.index]
        if not field.is_nulls and field.node.index in batch_spec.label_fills:
            values = _fill_null_labels(decoded, field, batch_spec.label_fills[field.node.index], checks)
        if field.item_shape:
            values = tf.reshape(values, [-1, *field.item_shape])
        splits = [decoded.splits[index] for index in field.node.lists[: field.ragged_rank]]
        # A short batch is padded to `batch_spec.rows`: with empty rows if ragged, and with the fill value if dense.
        if batch_spec.rows and splits:
            splits[0] = _append_fill(splits[0], splits[0][-1], batch_spec.rows - rows)
        elif batch_spec.rows:
            values = _append_fill(values, _fill_value(field), batch_spec.rows - rows)
        if batch_spec.pad and splits:
            values, mask = _pad_lists(values, splits, field, batch_spec.pad, checks)
            splits = []
            if field.mask:
                components[field.mask] = mask, []
        components[field.key] = values, splits
    if batch_spec.rows:
        components[ROW_MASK] = tf.range(batch_spec.rows, dtype=tf.int64) < rows, []
    # This op makes each output depend on the last check, so that no output can be computed without the checks.
    checked = tf.nest.pack_sequence_as(components, tf.identity_n(tf.nest.flatten(components)))
    return {key: assemble(spec, *checked[key]) for key, spec in specs.items()}


def _fill_null_labels(decoded: Entries, field: BatchField, fill: Any, checks: Checks) -> tf.Tensor:
    leaf = field.node
    values = decoded.values[leaf.index]
    if fill is None:
        for depth, index in enumerate((*leaf.lists, leaf.index)):
            if index in decoded.nulls:
                outer_splits = [decoded.splits[outer] for outer in leaf.lists[:depth]]
                checks.fail_if(decoded.nulls[index], outer_splits, leaf.name, NULL_LABEL)
    elif leaf.index in decoded.nulls:
        return tf.where(decoded.nulls[leaf.index], tf.constant(np.array(fill, field.dtype)), values)
    return values


def _fill_value(field: BatchField) -> tf.Tensor:
    return tf.constant(np.array(field.fill, field.dtype))


def _append_fill(values: tf.Tensor, fill: tf.Tensor, count: Any) -> tf.Tensor:
    return tf.concat([values, tf.fill([count, *values.shape[1:]], fill)], 0)


def _pad_lists(
    values: tf.Tensor, nested_splits: Sequence[tf.Tensor], field: BatchField, pad: Pad, checks: Checks
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns ragged values as a padded dense tensor, and the mask of its real values.

    The position of each cell among the values is computed level by level. A padding cell points to an extra item after
    the last real one: an empty list, or the fill value at the innermost level.
    """
    positions = tf.range(tf.size(nested_splits[0], tf.int64) - 1)
    for level, (splits, size, multiple) in enumerate(zip(nested_splits, field.shape, field.multiples, strict=False)):
        all_lengths = lengths_of(splits)
        starts, lengths = tf.gather(splits, positions), tf.gather(tf.pad(all_lengths, [[0, 1]]), positions)
        if size is None:
            size = (tf.maximum(tf.reduce_max(lengths), 0) + (multiple - 1)) // multiple * multiple
        elif pad.truncate is None:
            cause = f"a list is longer than its padded size of {size}; raise that, or pass truncate=keep_last"
            checks.fail_if(all_lengths > size, nested_splits[:level], field.node.name, cause)
        elif pad.truncate == "keep_last":
            starts += tf.maximum(lengths - size, 0)
        indices = tf.range(size, dtype=tf.int64)
        if pad.side == "left":
            indices -= tf.maximum(size - lengths, 0)[..., None]
            mask = indices >= 0
        else:
            mask = indices < lengths[..., None]
        positions = tf.where(mask, starts[..., None] + indices, splits[-1])
    return tf.gather(_append_fill(values, _fill_value(field), 1), positions), mask

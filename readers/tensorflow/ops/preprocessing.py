"""Applies vocabularies and scaling with stock ops, giving the same bits as the native core."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from readers.batching.batch_spec import BatchSpec
from readers.tensorflow.ops.checks import Checks
from readers.tensorflow.ops.entries import Entries, lengths_of
from seqcodecs.plan import Node
from seqcodecs.preprocess.figures import FIRST_ID, UNKNOWN_ID, Scaling, Vocabulary, column_of, digest_of
from seqcodecs.preprocess.matching import has_other_sign, means_of, wrong_width

_MIN_NORMAL = 2.0**-126  # The smallest float32 that is not a denormal.
_MIN_DENORMAL = 2.0**-149
_SIGN_BIT, _MIN_NORMAL_BITS = -(1 << 31), 1 << 23


def preprocess_entries(decoded: Entries, batch_spec: BatchSpec, checks: Checks) -> Entries:
    """Returns the entries with ids or standardized values, for each field that has a transform."""
    values = dict(decoded.values)
    tables: dict[Vocabulary, tf.Tensor] = {}
    for name, transform in batch_spec.transforms.items():
        leaf = batch_spec.spec.plan.nodes_named(name)[-1]
        if isinstance(transform, Scaling):
            if transform.width and not batch_spec.spec.shape(leaf)[-1]:  # Its innermost lists may be null.
                *outer, splits = (decoded.splits[index] for index in leaf.lists)
                lengths = lengths_of(splits)
                checks.fail_if((lengths != transform.width) & (lengths != 0), outer, name, wrong_width(transform.width))
            result = _standardize(values[leaf.index], transform)
        elif not len(transform.values):  # TensorFlow has no empty tables.
            result = tf.fill(tf.shape(values[leaf.index]), tf.constant(UNKNOWN_ID, tf.int64))
        else:
            if transform not in tables:
                tables[transform] = _open_table(transform)
            result = _look_up(values[leaf.index], leaf, transform, tables[transform])
        if leaf.index in decoded.nulls:
            result = tf.where(decoded.nulls[leaf.index], tf.zeros([], result.dtype), result)
        values[leaf.index] = result
    return replace(decoded, values=values)


def _open_table(vocabulary: Vocabulary) -> tf.Tensor:
    """Returns the handle of a hash table, which the graph fills from constants the first time that it runs.

    A `tf.lookup.StaticHashTable` lives outside the graph, so a model could be saved only after the user had attached
    each table to it. Two threads may fill the table at the same time: TensorFlow then ignores the second.
    """
    key_dtype = tf.string if vocabulary.kind in ("string", "binary") else tf.int64
    # All graphs of a process share the table of one name, so the name must depend on the values.
    name = f"vocabulary_{vocabulary.kind}_{digest_of(vocabulary, len(vocabulary.values))}"
    handle = tf.raw_ops.HashTableV2(key_dtype=key_dtype, value_dtype=tf.int64, shared_name=name)

    def fill() -> tf.Tensor:
        # The graph only captures the keys. If they were inside it, the optimizer would copy them many times.
        with tf.init_scope(), tf.device("CPU"):
            keys = _keys(vocabulary)
        ids = tf.range(FIRST_ID, FIRST_ID + tf.size(keys, tf.int64))
        filled = tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=ids)
        with tf.control_dependencies([filled]):
            return tf.constant(True)

    is_empty = tf.equal(tf.raw_ops.LookupTableSizeV2(table_handle=handle), 0)
    with tf.control_dependencies([tf.identity(tf.cond(is_empty, fill, lambda: tf.constant(False)))]):
        return tf.identity(handle)


def _keys(vocabulary: Vocabulary) -> tf.Tensor:
    column = column_of(vocabulary)
    if column.values is not None:
        return tf.constant(column.values)
    # Cutting up one long string avoids a Python object for each value.
    lengths = tf.constant(np.diff(column.offsets))
    text = column.text[column.offsets[0] : column.offsets[-1]].tobytes()
    return tf.strings.substr(text, tf.cumsum(lengths, exclusive=True), lengths)


def _look_up(values: tf.Tensor, leaf: Node, vocabulary: Vocabulary, table: tf.Tensor) -> tf.Tensor:
    if values.dtype != tf.string:
        values = tf.bitcast(values, tf.int64) if values.dtype == tf.uint64 else tf.cast(values, tf.int64)
    unknown = tf.constant(UNKNOWN_ID, tf.int64)
    ids = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=values, default_value=unknown)
    ids.set_shape(values.shape)
    return tf.where(values < 0, unknown, ids) if has_other_sign(vocabulary, leaf) else ids


def _standardize(values: tf.Tensor, scaling: Scaling) -> tf.Tensor:
    doubles = tf.reshape(_to_float64(values), [-1, len(scaling.means)])
    # TensorFlow's optimizer turns a plain division by a constant into a multiplication, which rounds differently.
    scaled = tf.math.divide_no_nan(doubles - np.array(means_of(scaling)), np.array(scaling.deviations))
    return _to_float32(tf.reshape(scaled, [-1]))


def _to_float64(values: tf.Tensor) -> tf.Tensor:
    """Widens exactly. TensorFlow's cast would flush the denormals of float32."""
    doubles = tf.cast(values, tf.float64)
    if values.dtype != tf.float32:
        return doubles
    bits = tf.bitcast(values, tf.int32)
    magnitudes = tf.bitwise.bitwise_and(bits, ~_SIGN_BIT)
    denormals = tf.cast(magnitudes, tf.float64) * _MIN_DENORMAL
    return tf.where(magnitudes < _MIN_NORMAL_BITS, tf.where(bits < 0, -denormals, denormals), doubles)


def _to_float32(doubles: tf.Tensor) -> tf.Tensor:
    """Rounds as docs/format.md defines it. Whether TensorFlow's cast flushes denormals depends on the device."""
    bits, magnitudes = tf.bitcast(tf.cast(doubles, tf.float32), tf.int32), tf.abs(doubles)
    rounds_up = magnitudes >= _MIN_NORMAL - _MIN_DENORMAL / 2
    small = tf.bitwise.bitwise_and(bits, _SIGN_BIT) + tf.where(rounds_up, _MIN_NORMAL_BITS, 0)
    return tf.bitcast(tf.where(magnitudes < _MIN_NORMAL, small, bits), tf.float32)

"""Distinguishes absent keys from empty ones, which TensorFlow's example parsers cannot do."""

from collections.abc import Mapping

import tensorflow as tf

from seqcodecs.plan import Key


def find_absent(
    serialized: tf.Tensor, row_splits: Mapping[Key, tf.Tensor], *, in_feature_lists: bool
) -> dict[Key, tf.Tensor]:
    """Returns, for each key of `row_splits`, a mask of the rows that do not have that key.

    Only rows in which a key was parsed as empty are read again. The keys are either all in the context, or all in the
    feature lists.
    """
    if not row_splits:
        return {}
    count = len(row_splits)
    splits = tf.stack(list(row_splits.values()), 1)
    empty = tf.equal(splits[1:], splits[:-1])  # With a row for each record, and a column for each key.
    candidates = tf.where(tf.reduce_any(empty, 1))
    is_entry, names, contents = _map_entries(tf.gather_nd(serialized, candidates), in_feature_lists)
    # The wanted keys come first, so they get the lowest indices, and every other name gets a higher index.
    all_names = tf.concat([[key.name for key in row_splits], tf.reshape(names, [-1])], 0)
    columns = tf.reshape(tf.unique(all_names, tf.int64).idx[count:], tf.shape(names))
    # A Feature with no kind, and so no bytes, is a missing value. A FeatureList with no bytes is an empty list.
    is_present = (columns < count) & (is_entry if in_feature_lists else tf.not_equal(contents, b""))
    cells = tf.pad(candidates, [[1, 0], [0, 0]]) * count + columns
    found = tf.gather_nd(cells, tf.where(is_present))
    present = tf.scatter_nd(tf.expand_dims(found, 1), tf.ones_like(found, tf.bool), [tf.size(empty, tf.int64)])
    absent = empty & ~tf.reshape(present, [-1, count])
    return dict(zip(row_splits, tf.unstack(absent, count, 1), strict=True))


def find_absent_time_steps(serialized: tf.Tensor, key: Key) -> tf.Tensor:
    """Returns a mask of the time steps of a feature list that have no kind, which is how other tools write a null."""
    _, names, contents = _map_entries(serialized, in_feature_lists=True)
    lists = tf.concat([[b""], tf.boolean_mask(contents, tf.equal(names, key.name))], 0)
    sizes, (steps,) = _decode(lists, "FeatureList", ["feature"])
    is_step = tf.range(tf.shape(steps)[1]) < sizes
    return tf.gather_nd(tf.equal(steps, b""), tf.where(is_step))


def _map_entries(serialized: tf.Tensor, in_feature_lists: bool) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns a mask, the names and the serialized values of the entries of the context, or of the feature lists.

    They are padded matrices, and the mask marks the real entries. They have a first row without entries, because
    `decode_proto` rejects an empty vector, and then a row for each record.
    An Example's features have the same field number as a SequenceExample's context, so this also reads Examples.
    """
    section, map_type, field, entry_type = (
        ("feature_lists", "FeatureLists", "feature_list", "FeatureListEntry")
        if in_feature_lists
        else ("context", "Features", "feature", "FeatureEntry")
    )
    _, (maps,) = _decode(tf.concat([[b""], serialized], 0), "SequenceExample", [section])
    sizes, (entries,) = _decode(tf.squeeze(maps, 1), map_type, [field])
    _, fields = _decode(entries, f"{map_type}.{entry_type}", ["key", "value"])
    names, contents = (tf.ensure_shape(tf.squeeze(values, 2), [None, None]) for values in fields)
    return tf.range(tf.shape(entries)[1]) < sizes, names, contents


def _decode(messages: tf.Tensor, message_type: str, fields: list[str]) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Returns the number of values of each field, and its values. Both have one more dimension than `messages`."""
    return tf.io.decode_proto(messages, f"tensorflow.{message_type}", fields, [tf.string] * len(fields))

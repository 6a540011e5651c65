"""Distinguishes absent keys from empty ones, which TensorFlow's example parsers cannot do."""

from collections.abc import Mapping

import tensorflow as tf

from seqcodecs.plan import Key


def find_absent(
    serialized: tf.Tensor, empty: Mapping[Key, tf.Tensor], *, in_feature_lists: bool
) -> dict[Key, tf.Tensor]:
    """Returns, for each key of `empty`, a mask of the rows that do not have that key.

    `empty` has a mask of the rows where the key was parsed as empty. Only rows with an empty key are read again. The
    keys are either all in the context, or all in the feature lists.
    """
    if not empty:
        return {}
    candidate_rows = tf.where(tf.reduce_any(tf.stack(list(empty.values())), axis=0))[:, 0]
    rows, names, contents = _map_entries(tf.gather(serialized, candidate_rows), in_feature_lists)
    # The keys of `empty` come first, so they get the lowest indices, and every other name gets a higher index.
    key_indices = tf.unique(tf.concat([[key.name for key in empty], names], 0), tf.int64).idx[len(empty) :]
    # A Feature with no kind, and so no bytes, is a missing value. A FeatureList with no bytes is an empty list.
    is_present = (key_indices < len(empty)) & (True if in_feature_lists else tf.not_equal(contents, b""))
    cells = tf.boolean_mask(tf.stack([key_indices, tf.gather(candidate_rows, rows)], 1), is_present)
    present = tf.scatter_nd(cells, tf.ones_like(cells[:, 0]), [len(empty), tf.size(serialized, tf.int64)]) > 0
    return {key: empty[key] & ~has_key for key, has_key in zip(empty, tf.unstack(present, len(empty)), strict=True)}


def find_absent_time_steps(serialized: tf.Tensor, key: Key) -> tf.Tensor:
    """Returns a mask of the time steps of a feature list that have no kind, which is how other tools write a null."""
    _, names, contents = _map_entries(serialized, in_feature_lists=True)
    lists = tf.boolean_mask(contents, tf.equal(names, key.name))
    return tf.equal(_decode_repeated(lists, "FeatureList", "feature").values, b"")


def _map_entries(serialized: tf.Tensor, in_feature_lists: bool) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the row, name and serialized value of each entry of the context, or of the feature lists.

    An Example's features have the same field number as a SequenceExample's context, so this also reads Examples.
    """
    section, map_type, field, entry_type = (
        ("feature_lists", "FeatureLists", "feature_list", "FeatureListEntry")
        if in_feature_lists
        else ("context", "Features", "feature", "FeatureEntry")
    )
    (maps,) = _decode_singular(serialized, "SequenceExample", [section])
    entries = _decode_repeated(maps, map_type, field)
    names, contents = _decode_singular(entries.values, f"{map_type}.{entry_type}", ["key", "value"])
    return entries.value_rowids(), names, contents


def _decode_fields(messages: tf.Tensor, message_type: str, fields: list[str]) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Returns the value counts and the values of some fields of serialized messages.

    `decode_proto` rejects an empty vector, so an empty message is added at the front, and its results are dropped.
    """
    padded = tf.concat([[b""], messages], 0)
    sizes, values = tf.io.decode_proto(padded, f"tensorflow.{message_type}", fields, [tf.string] * len(fields))
    return sizes[1:], [tf.ensure_shape(value, [None, None])[1:] for value in values]


def _decode_singular(messages: tf.Tensor, message_type: str, fields: list[str]) -> list[tf.Tensor]:
    return [tf.reshape(value, [-1]) for value in _decode_fields(messages, message_type, fields)[1]]


def _decode_repeated(messages: tf.Tensor, message_type: str, field: str) -> tf.RaggedTensor:
    sizes, (values,) = _decode_fields(messages, message_type, [field])
    lengths = tf.cast(tf.reshape(sizes, [-1]), tf.int64)
    flat_values = tf.boolean_mask(values, tf.sequence_mask(lengths, tf.shape(values, tf.int64)[1]))
    return tf.RaggedTensor.from_row_lengths(flat_values, lengths, validate=False)

"""Tells absent keys from empty ones, which TensorFlow's example parsers do not."""

from collections.abc import Mapping

import tensorflow as tf

from seqcodecs.plan import Key


def find_absent(
    serialized: tf.Tensor, empty: Mapping[Key, tf.Tensor], *, in_feature_lists: bool
) -> dict[Key, tf.Tensor]:
    """For some keys of one part of the record, the rows that lack them. Only rows where one is `empty` are read."""
    if not empty:
        return {}
    suspects = tf.where(tf.reduce_any(tf.stack(list(empty.values())), axis=0))[:, 0]
    rows, names, contents = _entries(tf.gather(serialized, suspects), in_feature_lists)
    numbers = tf.unique(tf.concat([[key.name for key in empty], names], 0), tf.int64).idx[len(empty) :]
    # A Feature with no kind, and so no bytes, is a missing value. A FeatureList with no bytes is an empty list.
    counted = (numbers < len(empty)) & (True if in_feature_lists else tf.not_equal(contents, b""))
    cells = tf.boolean_mask(tf.stack([numbers, tf.gather(suspects, rows)], 1), counted)
    present = tf.scatter_nd(cells, tf.ones_like(cells[:, 0]), [len(empty), tf.size(serialized, tf.int64)]) > 0
    return {key: empty[key] & ~found for key, found in zip(empty, tf.unstack(present, len(empty)), strict=True)}


def find_absent_steps(serialized: tf.Tensor, key: Key) -> tf.Tensor:
    """Which steps of a feature list have no kind, as other tools write a null."""
    _, names, contents = _entries(serialized, in_feature_lists=True)
    lists = tf.boolean_mask(contents, tf.equal(names, key.name))
    return tf.equal(_repeated(lists, "FeatureList", "feature").values, b"")


def _entries(serialized: tf.Tensor, in_feature_lists: bool) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The row, name and bytes of each entry. An Example's features stand where a SequenceExample's context does."""
    part, holder, field, entry = (
        ("feature_lists", "FeatureLists", "feature_list", "FeatureListEntry")
        if in_feature_lists
        else ("context", "Features", "feature", "FeatureEntry")
    )
    (maps,) = _singular(serialized, "SequenceExample", [part])
    entries = _repeated(maps, holder, field)
    names, contents = _singular(entries.values, f"{holder}.{entry}", ["key", "value"])
    return entries.value_rowids(), names, contents


def _decoded(messages: tf.Tensor, type_: str, fields: list[str]) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The op refuses an empty vector, so it gets one more message."""
    more = tf.concat([[b""], messages], 0)
    sizes, values = tf.io.decode_proto(more, f"tensorflow.{type_}", fields, [tf.string] * len(fields))
    return sizes[1:], [tf.ensure_shape(value, [None, None])[1:] for value in values]


def _singular(messages: tf.Tensor, type_: str, fields: list[str]) -> list[tf.Tensor]:
    return [tf.reshape(value, [-1]) for value in _decoded(messages, type_, fields)[1]]


def _repeated(messages: tf.Tensor, type_: str, field: str) -> tf.RaggedTensor:
    sizes, (values,) = _decoded(messages, type_, [field])
    lengths = tf.cast(tf.reshape(sizes, [-1]), tf.int64)
    kept = tf.boolean_mask(values, tf.sequence_mask(lengths, tf.shape(values, tf.int64)[1]))
    return tf.RaggedTensor.from_row_lengths(kept, lengths, validate=False)

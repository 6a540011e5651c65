"""Distinguishes absent keys from empty ones, which TensorFlow's example parsers cannot do."""

from collections.abc import Sequence

import tensorflow as tf

from seqcodecs.plan import Key, Kind

_EMPTY_LISTS = {Kind.BYTES: "bytes_list", Kind.FLOAT: "float_list", Kind.INT: "int64_list"}


def find_absent(serialized: tf.Tensor, keys: Sequence[Key], is_empty: tf.Tensor) -> tf.Tensor:
    """Returns which of the keys that were parsed as empty are absent. Only the records that have one are read again.

    `is_empty` and the result have a row for each key, and a column for each record.
    """
    sections = sorted({key.in_feature_lists for key in keys})
    key_sections = tf.constant([*(sections.index(key.in_feature_lists) for key in keys), -1], tf.int64)
    shape = tf.shape(is_empty, tf.int64)

    def find(wanted: list[bytes], texts: tf.Tensor, may_match: tf.Tensor, records: tf.Tensor) -> tf.Tensor:
        """Returns which records have the wanted text of each key, among the texts of the key's section."""
        places = tf.where(may_match)
        section, record, _ = tf.unstack(places, axis=1)
        # The wanted texts come first, so they get the indices of their keys, and every other text gets a higher one.
        indices = tf.unique(tf.concat([wanted, tf.gather_nd(texts, places)], 0), tf.int64).idx
        key = tf.minimum(tf.slice(indices, [len(keys)], [-1]), len(keys))
        cells = tf.stack([key % len(keys), tf.gather(records, record)], 1)
        return tf.scatter_nd(cells, tf.equal(tf.gather(key_sections, key), section), shape)

    candidates = tf.where(tf.reduce_any(is_empty, 0))
    entries = _map_entries(tf.gather_nd(serialized, candidates), sections)
    records = _with_first(candidates)
    # Decoding every entry takes longer than parsing the records. So this first looks for the usual bytes.
    usual, lengths = list(map(_empty_entry, keys)), tf.strings.length(entries)
    is_short = (lengths > 0) & (lengths <= max(map(len, usual)))
    is_missing = is_empty & ~find(usual, entries, is_short, records)

    others = _with_first(1 + tf.where(tf.gather_nd(tf.reduce_any(is_missing, 0), candidates)))
    entries = tf.gather(entries, others, axis=1)
    names, contents = _names_and_contents(entries)
    # A Feature with no kind, and so no bytes, is a missing value. A FeatureList with no bytes is an empty list.
    has_value = tf.not_equal(tf.where([[[each]] for each in sections], entries, contents), b"")
    return is_missing & ~find([key.name.encode() for key in keys], names, has_value, tf.gather(records, others))


def _with_first(found: tf.Tensor) -> tf.Tensor:
    """Returns the indices that `tf.where` found in a vector, after a 0 for the first record of `_map_entries`."""
    return tf.pad(tf.squeeze(found, 1), [[1, 0]])


def _empty_entry(key: Key) -> bytes:
    """Returns the bytes with which protobuf writes a key that has an empty list."""
    if key.in_feature_lists:
        return tf.train.FeatureLists.FeatureListEntry(key=key.name, value={}).SerializeToString()
    return tf.train.Features.FeatureEntry(key=key.name, value={_EMPTY_LISTS[key.kind]: {}}).SerializeToString()


def find_absent_time_steps(serialized: tf.Tensor, key: Key) -> tf.Tensor:
    """Returns a mask of the time steps of a feature list that have no kind, which is how other tools write a null."""
    names, contents = _names_and_contents(_map_entries(serialized, [True]))
    lists = tf.concat([[b""], tf.boolean_mask(contents, tf.equal(names, key.name))], 0)
    sizes, (steps,) = _decode(lists, "FeatureList", ["feature"])
    is_step = tf.range(tf.shape(steps)[1]) < sizes
    return tf.gather_nd(tf.equal(steps, b""), tf.where(is_step))


def _map_entries(serialized: tf.Tensor, sections: list[bool]) -> tf.Tensor:
    """Returns the serialized entries of the maps, by section, record and position. They are padded with empty ones.

    A section is True for the feature lists, and False for the context. A first record without entries is added, because
    `decode_proto` rejects an empty vector. An Example's features have the same field number as a SequenceExample's
    context, and the feature lists are the same kind of map, so this reads them all as Features.
    """
    fields = ["feature_lists" if in_feature_lists else "context" for in_feature_lists in sections]
    _, maps = _decode(tf.concat([[b""], serialized], 0), "SequenceExample", fields)
    _, (entries,) = _decode(tf.squeeze(tf.stack(maps), 2), "Features", ["feature"])
    return tf.ensure_shape(entries, [None] * 3)


def _names_and_contents(entries: tf.Tensor) -> list[tf.Tensor]:
    _, fields = _decode(entries, "Features.FeatureEntry", ["key", "value"])
    return [tf.ensure_shape(tf.squeeze(values, 3), [None] * 3) for values in fields]


def _decode(messages: tf.Tensor, message_type: str, fields: list[str]) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Returns the number of values of each field, and its values. Both have one more dimension than `messages`."""
    return tf.io.decode_proto(messages, f"tensorflow.{message_type}", fields, [tf.string] * len(fields))

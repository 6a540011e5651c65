"""Generates the text of `_parser.py`, a module that reads a dataset with TensorFlow alone."""

import hashlib
import json
from typing import Any

from readers.storage.snapshot import short_digest
from seqcodecs import Spec
from seqcodecs.features import parse_features
from seqcodecs.plan import Role, Type

_HEADER = '''"""Reads these records with TensorFlow alone.

    batches = dataset(folder, 256, seed=0)  # The folder is the one that has _spec.json.
    batches = tf.data.TFRecordDataset(files, compression_type).batch(256).map(parse)

A fixed shape gives a dense tensor, and any other a ragged one. A scalar that may be null is a list of one value or
none. A key such as `name#null1` has the positions of the nulls in each row. A decimal has its digits in `name#exact`.
"""

import functools
import hashlib
import json
import os

import tensorflow as tf

'''

# This text is the same for every spec. What differs is in the constants that come before it.
_FUNCTIONS = '''
SHUFFLE_BYTES = 256 << 20
SHUFFLED_SHARDS = 32  # This many are open at a time.


@tf.autograph.experimental.do_not_convert
def parse(serialized, *, columns=None):
    """Returns a dict of tensors for a vector of records. With `columns`, it has only their keys."""
    keys = {key for column in (KEYS if columns is None else columns) for key in KEYS[column]}
    context = {key: feature for key, feature in CONTEXT.items() if key in keys}
    sequence = {key: feature for key, feature in SEQUENCE.items() if key in keys}
    if IS_EXAMPLE:
        batch, lists, steps = tf.io.parse_example(serialized, context), {}, {}
    else:
        batch, lists, steps = tf.io.parse_sequence_example(serialized, context, sequence)
    for key, values in lists.items():
        if key not in steps:
            batch[key] = values
        elif key in FIXED_STEPS:
            _fail_if(steps[key] != FIXED_STEPS[key], f"column {key}: a list lacks the length {FIXED_STEPS[key]}")
            batch[key] = tf.reshape(values, [-1, FIXED_STEPS[key], *values.shape[2:]])
        else:
            batch[key] = tf.RaggedTensor.from_tensor(values, steps[key])
    for key in DOUBLES:
        if key in keys:
            batch[key] = _restore(batch[key], batch.pop(key + "#exact"))
    for key in WHOLE_DECIMALS:
        if key in keys:
            digits = batch[key + "#exact"]
            too_large = tf.abs(tf.strings.to_number(digits.values, tf.float64)) > 2.0**63
            _fail_if(too_large, f"column {key}: a value does not fit int64; leave it out with columns=")
            # Parsing such digits might fail before that check, and would not name the column.
            batch[key] = _restore(batch[key], digits.with_values(tf.where(too_large, "0", digits.values)))
    return {key: value for key, value in batch.items() if key not in LENGTHS}


def dataset(folder, batch_size, seed=None, *, columns=None):
    """Returns one epoch of parsed batches. With a seed, the rows are shuffled, and each loop has a new order."""
    spec_path = os.path.join(folder, "_spec.json")
    with tf.io.gfile.GFile(spec_path, "rb") as file:
        spec = json.loads(file.read())
    if hashlib.sha256(json.dumps(spec["features"], sort_keys=True).encode()).hexdigest() != FEATURES_DIGEST:
        raise ValueError(f"{spec_path} has other features than this parser; use the _parser.py beside it")
    paths = [os.path.join(folder, shard["path"]) for shard in spec["shards"]]
    compressions = [{".gz": "GZIP", ".zlib": "ZLIB"}.get(os.path.splitext(path)[1], "") for path in paths]
    rows = [shard["rows"] for shard in spec["shards"]]
    shards = tf.data.Dataset.from_tensor_slices(
        (tf.constant(paths, tf.string), tf.constant(compressions, tf.string), tf.constant(rows, tf.int64))
    )
    if seed is None or not paths:
        records = shards.flat_map(_read_shard)
    else:
        # The memory of all rows is an estimate: gzip and zlib save about 3/4, and each row in the buffer adds a tensor.
        stored = sum(shard["bytes"] * (4 if name else 1) for shard, name in zip(spec["shards"], compressions))
        buffer_rows = 1 + SHUFFLE_BYTES * sum(rows) // (stored + 200 * sum(rows))
        records = shards.shuffle(len(paths), seed).interleave(_read_shard, SHUFFLED_SHARDS)
        records = records.shuffle(min(buffer_rows, sum(rows)), seed)
    batches = records.apply(tf.data.experimental.assert_cardinality(sum(rows))).batch(batch_size)
    parse_columns = tf.autograph.experimental.do_not_convert(lambda batch: parse(batch, columns=columns))
    return batches.map(parse_columns, num_parallel_calls=tf.data.AUTOTUNE).prefetch(2)


@tf.autograph.experimental.do_not_convert
def _read_shard(path, compression, rows):
    # TensorFlow reads some truncated files without an error. `take` reaches `too_few` only in such a file.
    too_few = tf.data.Dataset.from_tensors(path).flat_map(_fail_as_truncated)
    return tf.data.TFRecordDataset(path, compression).concatenate(too_few).take(rows)


@tf.autograph.experimental.do_not_convert
def _fail_as_truncated(path):
    _fail_if(True, path + " has fewer records than _spec.json says; get the file again")
    return tf.data.Dataset.from_tensors(path)


def _fail_if(invalid, message):
    tf.debugging.Assert(~tf.reduce_any(invalid), [message])


def _restore(values, exact):
    """Returns the doubles or integers that float32 values were rounded from. A row without `exact` keeps its values."""
    is_ragged = isinstance(values, tf.RaggedTensor)
    flat, has_exact = values.flat_values if is_ragged else values, exact.row_lengths() > 0
    if is_ragged:
        edges = functools.reduce(lambda outer, splits: tf.gather(splits, outer), values.nested_row_splits)
        starts = edges[:-1]
        given = tf.expand_dims(tf.ragged.range(starts, tf.where(has_exact, edges[1:], starts)).values, 1)
    else:
        given = tf.where(has_exact)
    shape = tf.shape(flat, tf.int64)
    items = tf.reshape(exact.values, tf.concat([[-1], shape[1:]], 0))
    if exact.dtype == tf.string:
        restored = tf.tensor_scatter_nd_update(tf.cast(flat, tf.int64), given, tf.strings.to_number(items, tf.int64))
    else:
        bits = tf.bitcast(tf.cast(flat, tf.float64), tf.int64)
        restored = tf.bitcast(tf.bitwise.bitwise_xor(bits, tf.scatter_nd(given, items, shape)), tf.float64)
    restored = tf.ensure_shape(restored, flat.shape)
    return values.with_flat_values(restored) if is_ragged else restored
'''


def parser_source(spec: Spec) -> str:
    """Returns the module for the records as they are stored. It does not depend on the rows or the shards.

    Column names appear in it only as ASCII string literals, so that no name can be run as code.
    """
    spec = spec.as_stored()
    plan = spec.plan
    features = parse_features(plan, spec.profile)
    keys: dict[str, list[str]] = {name: [] for name in spec.schema.names}
    fixed_steps, doubles = {}, []
    for key in plan.keys:
        node = plan.nodes[key.node]
        if key.name in features["context"] or key.name in features["sequence"]:
            keys[node.column].append(key.name)
        if key.role is Role.VALUES and key.in_feature_lists and spec.shape(node)[0]:
            fixed_steps[key.name] = spec.shape(node)[0]
        if key.role is Role.EXACT and node.type is Type.DOUBLE:
            doubles.append(node.name)
    constants = {
        "IS_EXAMPLE": ascii(spec.layout.example),
        "CONTEXT": _dict_source({key: _feature_source(feature) for key, feature in features["context"].items()}),
        "SEQUENCE": _dict_source({key: _feature_source(feature) for key, feature in features["sequence"].items()}),
        "KEYS": _dict_source({column: ascii(names) for column, names in keys.items()}),
        "FIXED_STEPS": ascii(fixed_steps),
        "LENGTHS": ascii([key.name for key in plan.keys if key.role is Role.LENGTHS]),
        "DOUBLES": ascii(doubles),
        "WHOLE_DECIMALS": ascii([leaf.name for leaf in plan.leaves if leaf.is_whole_decimal]),
        "FEATURES_DIGEST": ascii(hashlib.sha256(json.dumps(features, sort_keys=True).encode()).hexdigest()),
    }
    body = _HEADER + "".join(f"{name} = {value}\n" for name, value in constants.items()) + _FUNCTIONS
    digest = short_digest(body.encode())
    return f"# seqrecords generated this file, and keeps it current unless you edit it. Digest: {digest}\n{body}"


def is_generated(text: bytes) -> bool:
    """Returns whether some release generated the text, and nobody has edited it: its first line ends with a digest."""
    first_line, _, body = text.partition(b"\n")
    return first_line.endswith(short_digest(body).encode())


def _dict_source(sources: dict[str, str]) -> str:
    lines = "".join(f"    {key!a}: {source},\n" for key, source in sources.items())
    return f"{{\n{lines}}}" if lines else "{}"


def _feature_source(feature: dict[str, Any]) -> str:
    arguments = [str(feature["shape"])] if "shape" in feature else []
    arguments.append(f"tf.{feature['dtype']}")
    if feature.get("allow_missing"):
        arguments.append("allow_missing=True")
    partitions = [f"tf.io.RaggedFeature.RowLengths({key!a})" for key in feature.get("row_lengths", ())]
    if partitions:
        arguments.append(f"partitions=[{', '.join(partitions)}]")
    if feature["class"] == "RaggedFeature":
        arguments.append("row_splits_dtype=tf.int64")
    return f"tf.io.{feature['class']}({', '.join(arguments)})"

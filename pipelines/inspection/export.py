"""Writes a spec in other forms: as a Python parser that needs only TensorFlow, and as a TensorFlow Metadata schema."""

import math
import textwrap
from typing import Any

from seqcodecs import Spec
from seqcodecs.features import parse_features
from seqcodecs.plan import Kind, Role

_HEAD = '''"""Parses these records with TensorFlow alone. `seqrecords describe --format python` wrote it.

    dataset = tf.data.TFRecordDataset(files{compression}).batch(256).map(parse)
"""

import tensorflow as tf

'''

_PARSE = '''

def parse(serialized):
    """A dict of tensors from a batch of records. A key such as `name#null1` has the positions of nulls in each row."""
'''

_EXAMPLE = """    batch = tf.io.parse_example(serialized, CONTEXT)
"""

_SEQUENCE_EXAMPLE = """    batch, lists, steps = tf.io.parse_sequence_example(serialized, CONTEXT, SEQUENCE)
    for key, values in lists.items():
        padded = key in steps and key not in FIXED_STEPS
        batch[key] = tf.RaggedTensor.from_tensor(values, steps[key]) if padded else values
"""

_DOUBLES = '''    for key in DOUBLES:
        batch[key] = exact(batch[key], batch.pop(key + "#exact"))
    return batch


def exact(values, residuals):
    """Every bit of the doubles that these float32 values were rounded from. A row without residuals stays as it is."""
    ragged = isinstance(values, tf.RaggedTensor)
    flat, ends = values.flat_values if ragged else values, tf.range(residuals.nrows() + 1)
    for splits in values.nested_row_splits if ragged else ():
        ends = tf.gather(splits, ends)
    given = tf.where(tf.repeat(residuals.row_lengths() > 0, ends[1:] - ends[:-1]))
    shape = tf.shape(flat, tf.int64)
    bits = tf.scatter_nd(given, tf.reshape(residuals.values, tf.concat([[-1], shape[1:]], 0)), shape)
    doubles = tf.bitcast(tf.bitcast(tf.cast(flat, tf.float64), tf.int64) ^ bits, tf.float64)
    doubles = tf.ensure_shape(doubles, flat.shape)
    return values.with_flat_values(doubles) if ragged else doubles
'''

_TYPES = {"string": "BYTES", "float32": "FLOAT", "int64": "INT"}
_SEQUENCE = "##SEQUENCE##"  # The struct under which TFX looks for feature lists.


def parser_source(spec: Spec, compression: str = "") -> str:
    """Column names enter it only as ASCII string literals. `compression` is TensorFlow's name for that of the files."""
    plan = spec.plan
    features = parse_features(plan, spec.profile)
    source = _HEAD.format(compression=f', "{compression}"' if compression else "")
    source += _table("CONTEXT", features["context"])
    if not spec.layout.example:
        fixed = [
            name for name in features["sequence"] if name in plan.by_name and spec.shape(plan.by_name[name][-1])[0]
        ]
        source += _table("SEQUENCE", features["sequence"]) + f"FIXED_STEPS = {fixed!a}\n"
    if doubles := [plan.nodes[key.node].name for key in plan.keys if (key.role, key.kind) == (Role.EXACT, Kind.INT)]:
        source += f"DOUBLES = {doubles!a}\n"
    source += _PARSE + (_EXAMPLE if spec.layout.example else _SEQUENCE_EXAMPLE)
    return source + (_DOUBLES if doubles else "    return batch\n")


def _table(name: str, features: dict[str, dict[str, Any]]) -> str:
    lines = "".join(f"    {key!a}: {_call(feature)},\n" for key, feature in features.items())
    return f"{name} = {{\n{lines}}}\n" if lines else f"{name} = {{}}\n"


def _call(feature: dict[str, Any]) -> str:
    arguments = [str(feature["shape"])] if "shape" in feature else []
    arguments.append(f"tf.{feature['dtype']}")
    if feature.get("allow_missing"):
        arguments.append("allow_missing=True")
    if partitions := [f"tf.io.RaggedFeature.RowLengths({key!a})" for key in feature.get("row_lengths", ())]:
        arguments.append(f"partitions=[{', '.join(partitions)}]")
    if feature["class"] == "RaggedFeature":
        arguments.append("row_splits_dtype=tf.int64")
    return f"tf.io.{feature['class']}({', '.join(arguments)})"


def tfmd_schema(spec: Spec) -> str:
    """A feature for each key that can occur, and a tensor representation for each leaf."""
    features = parse_features(spec.plan, spec.profile)
    blocks = [_feature(name, feature) for name, feature in features["context"].items()]
    if steps := [_feature(name, feature) for name, feature in features["sequence"].items()]:
        blocks.append(_block("feature", f"name: {_quoted(_SEQUENCE)}", "type: STRUCT", _block("struct_domain", *steps)))
    tensors = [
        _tensor(
            key.name, key.in_feature_lists, features["sequence" if key.in_feature_lists else "context"][key.name], depth
        )
        for key in spec.plan.keys
        if key.role is Role.VALUES
        for depth in [spec.plan.nodes[key.node].depth]
    ]
    return "\n".join([*blocks, _block("tensor_representation_group", 'key: ""', _block("value", *tensors))]) + "\n"


def _feature(name: str, feature: dict[str, Any]) -> str:
    lines = [f"name: {_quoted(name)}", f"type: {_TYPES[feature['dtype']]}"]
    if feature["class"] == "FixedLenFeature":
        lines += ["presence { min_fraction: 1 min_count: 1 }", _shape(feature["shape"])]
    elif feature["class"] == "FixedLenSequenceFeature":
        count = math.prod(feature["shape"])
        lines.append(f"value_counts {{ value_count {{ }} value_count {{ min: {count} max: {count} }} }}")
    return _block("feature", *lines)


def _tensor(name: str, in_feature_lists: bool, feature: dict[str, Any], depth: int) -> str:
    if feature["class"] == "FixedLenFeature":
        tensor = _block("dense_tensor", f"column_name: {_quoted(name)}", _shape(feature["shape"]))
    else:
        path = " ".join(f"step: {_quoted(step)}" for step in [_SEQUENCE] * in_feature_lists + [name])
        lengths = [
            f"partition {{ row_length: {_quoted(f'{name}#len{at}')} }}" for at in range(1 + in_feature_lists, depth)
        ]
        tensor = _block("ragged_tensor", f"feature_path {{ {path} }}", *lengths)
    return _block("tensor_representation", f"key: {_quoted(name)}", _block("value", tensor))


def _shape(shape: list[int]) -> str:
    return " ".join(["shape {", *(f"dim {{ size: {size} }}" for size in shape), "}"])


def _block(name: str, *lines: str) -> str:
    body = textwrap.indent("\n".join(lines), "  ")
    return f"{name} {{\n{body}\n}}"


def _quoted(text: str) -> str:
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode()) + '"'

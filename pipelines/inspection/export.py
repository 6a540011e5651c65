"""Exports a spec as a Python parser that needs only TensorFlow, or as a TensorFlow Metadata schema."""

import math
import textwrap
from typing import Any

from seqcodecs import Spec
from seqcodecs.features import parse_features
from seqcodecs.plan import Kind, Role

# `parser_source` builds the generated module from these templates.
_HEADER_SOURCE = '''"""Parses these records with TensorFlow alone. `seqrecords describe --format python` wrote it.

    dataset = tf.data.TFRecordDataset(files{compression}).batch(256).map(parse)
"""

import tensorflow as tf

'''

_PARSE_DEF_SOURCE = '''

def parse(serialized):
    """A dict of tensors from a batch of records. A key such as `name#null1` has the positions of nulls in each row."""
'''

_EXAMPLE_SOURCE = """    batch = tf.io.parse_example(serialized, CONTEXT)
"""

_SEQUENCE_EXAMPLE_SOURCE = """    batch, lists, steps = tf.io.parse_sequence_example(serialized, CONTEXT, SEQUENCE)
    for key, values in lists.items():
        padded = key in steps and key not in FIXED_STEPS
        batch[key] = tf.RaggedTensor.from_tensor(values, steps[key]) if padded else values
"""

_DOUBLES_SOURCE = '''    for key in DOUBLES:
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

_TFMD_TYPES = {"string": "BYTES", "float32": "FLOAT", "int64": "INT"}
_TFMD_SEQUENCE_STRUCT = "##SEQUENCE##"  # TFX looks for feature lists in the struct with this name.


def parser_source(spec: Spec, compression: str = "") -> str:
    """Returns the source of a Python module that parses the records.

    `compression` is TensorFlow's name for the compression of the files. Column names appear in the source only as
    ASCII string literals, so that no name can be run as code.
    """
    plan = spec.plan
    features = parse_features(plan, spec.profile)
    source = _HEADER_SOURCE.format(compression=f', "{compression}"' if compression else "")
    source += _features_source("CONTEXT", features["context"])
    if not spec.layout.example:
        fixed_steps = []  # The feature lists that have the same number of time steps in every row.
        for name in features["sequence"]:
            if name in plan.by_name:
                leaf = plan.by_name[name][-1]
                if spec.shape(leaf)[0]:
                    fixed_steps.append(name)
        source += _features_source("SEQUENCE", features["sequence"])
        source += f"FIXED_STEPS = {fixed_steps!a}\n"
    doubles = [plan.nodes[key.node].name for key in plan.keys if (key.role, key.kind) == (Role.EXACT, Kind.INT)]
    if doubles:
        source += f"DOUBLES = {doubles!a}\n"
    source += _PARSE_DEF_SOURCE
    source += _EXAMPLE_SOURCE if spec.layout.example else _SEQUENCE_EXAMPLE_SOURCE
    source += _DOUBLES_SOURCE if doubles else "    return batch\n"
    return source


def _features_source(variable: str, features: dict[str, dict[str, Any]]) -> str:
    """Returns the statement that assigns a dict of `tf.io` features to `variable`."""
    lines = "".join(f"    {key!a}: {_constructor_source(feature)},\n" for key, feature in features.items())
    return f"{variable} = {{\n{lines}}}\n" if lines else f"{variable} = {{}}\n"


def _constructor_source(feature: dict[str, Any]) -> str:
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


def tfmd_schema(spec: Spec) -> str:
    """Returns a TensorFlow Metadata schema, in protobuf's text format.

    The schema has a feature for each key that can occur, and a tensor representation for each leaf.
    """
    features = parse_features(spec.plan, spec.profile)
    messages = [_format_feature(name, feature) for name, feature in features["context"].items()]
    feature_lists = [_format_feature(name, feature) for name, feature in features["sequence"].items()]
    if feature_lists:
        domain = _format_message("struct_domain", *feature_lists)
        messages.append(_format_message("feature", f"name: {_quote(_TFMD_SEQUENCE_STRUCT)}", "type: STRUCT", domain))
    tensors = []
    for key in spec.plan.keys:
        if key.role is Role.VALUES:
            feature = features["sequence" if key.in_feature_lists else "context"][key.name]
            tensors.append(_format_tensor(key.name, key.in_feature_lists, feature, spec.plan.nodes[key.node].depth))
    messages.append(_format_message("tensor_representation_group", 'key: ""', _format_message("value", *tensors)))
    return "\n".join(messages) + "\n"


def _format_feature(name: str, feature: dict[str, Any]) -> str:
    lines = [f"name: {_quote(name)}", f"type: {_TFMD_TYPES[feature['dtype']]}"]
    if feature["class"] == "FixedLenFeature":
        lines += ["presence { min_fraction: 1 min_count: 1 }", _format_shape(feature["shape"])]
    elif feature["class"] == "FixedLenSequenceFeature":
        count = math.prod(feature["shape"])
        lines.append(f"value_counts {{ value_count {{ }} value_count {{ min: {count} max: {count} }} }}")
    return _format_message("feature", *lines)


def _format_tensor(name: str, in_feature_lists: bool, feature: dict[str, Any], depth: int) -> str:
    if feature["class"] == "FixedLenFeature":
        tensor = _format_message("dense_tensor", f"column_name: {_quote(name)}", _format_shape(feature["shape"]))
    else:
        path = [_TFMD_SEQUENCE_STRUCT, name] if in_feature_lists else [name]
        path_fields = " ".join(f"step: {_quote(component)}" for component in path)
        # The time steps of a feature list already give the lengths at depth 1, so it has no `#len1` key.
        first_depth = 2 if in_feature_lists else 1
        length_keys = [f"{name}#len{list_depth}" for list_depth in range(first_depth, depth)]
        partitions = [f"partition {{ row_length: {_quote(key)} }}" for key in length_keys]
        tensor = _format_message("ragged_tensor", f"feature_path {{ {path_fields} }}", *partitions)
    return _format_message("tensor_representation", f"key: {_quote(name)}", _format_message("value", tensor))


def _format_shape(shape: list[int]) -> str:
    return " ".join(["shape {", *(f"dim {{ size: {size} }}" for size in shape), "}"])


def _format_message(name: str, *fields: str) -> str:
    body = textwrap.indent("\n".join(fields), "  ")
    return f"{name} {{\n{body}\n}}"


def _quote(text: str) -> str:
    """Returns a protobuf string literal, with octal escapes for quotes, backslashes and all but printable ASCII."""
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode())
    return '"' + "".join(escaped) + '"'

"""Exports a spec as a TensorFlow Metadata schema."""

import math
import textwrap
from typing import Any

from seqcodecs import Spec
from seqcodecs.features import parse_features
from seqcodecs.plan import Role

_TFMD_TYPES = {"string": "BYTES", "float32": "FLOAT", "int64": "INT"}
_TFMD_SEQUENCE_STRUCT = "##SEQUENCE##"  # TFX looks for feature lists in the struct with this name.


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

"""Turns a TFDS `features.json` into columns, and says in which keys TFDS stores each leaf.

A feature's class name is only compared with known names. Nothing is imported.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from seqcodecs.plan import RAW_DTYPES, Placement, RawTensor
from seqcodecs.profile import Profile
from seqcodecs.schema.arrow_types import MAX_LEVELS
from seqcodecs.schema.folding import Shape

Json = dict[str, Any]

_PACKAGE = "tensorflow_datasets.core.features."
_STRING_DTYPES = ("string", "str", "object")
_NOT_CONTENT = ("pythonClassName", "description", "valueRange")


@dataclass
class Features:
    """The columns of a TFDS dataset."""

    fields: list[pa.Field] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)
    profile: Profile = field(default_factory=Profile)
    unknown: list[str] = field(default_factory=list)  # The keys of the features whose stored form is not known.

    def is_unknown(self, key: str) -> bool:
        """Returns whether a key belongs to an unknown feature, which may have several keys below its own."""
        return any(not path or f"{key}/".startswith(f"{path}/") for path in self.unknown)


@dataclass(frozen=True)
class _Tensor:
    type: pa.DataType
    shape: Shape = ()
    encoding: str = "none"
    dtype: str = ""  # NumPy's name for the type.
    optional: bool = False


@dataclass(frozen=True)
class _Sequence:
    feature: "_Feature"
    length: int | None = None


_Feature = _Tensor | _Sequence | dict[str, "_Feature"] | None  # None is an unknown feature.
_TEXT = _Tensor(pa.string())
_BYTES = _Tensor(pa.binary())


def read_features(document: Json | None) -> Features:
    """Returns the columns that the parsed `features.json` describes. Without that file, all keys are unknown."""
    features = Features()
    columns = None if document is None else _as_columns(_parse(document, level=1))
    if columns is None:
        features.unknown.append("")
    else:
        features.fields = _add_fields(features, columns, (), ())
    return features


def _as_columns(feature: _Feature) -> dict[str, _Feature] | None:
    """Returns the columns of the outermost feature. If that is a sequence of dicts, each column is a sequence."""
    if isinstance(feature, _Sequence) and (columns := _as_columns(feature.feature)):
        return {name: replace(feature, feature=column) for name, column in columns.items()}
    return feature if isinstance(feature, dict) else None


def _parse(document: Json, level: int) -> _Feature:
    if level > MAX_LEVELS:
        raise ValueError(f"it nests deeper than the limit of {MAX_LEVELS} levels")
    class_name, content, is_proto = _unwrap(document)
    match class_name.rpartition(".")[2] if class_name.startswith(_PACKAGE) else None:
        case "FeaturesDict":
            children = content.get("features", {}) if is_proto else content
            return {name: _parse(child, level + 1) for name, child in children.items()}
        case "Sequence" | "Dataset":
            length = content.get("length", 0 if is_proto else None)  # Protobuf's JSON leaves out a zero.
            return _Sequence(_parse(content["feature"], level + 1), _parse_length(length))
        case "Audio" if content.get("lazyDecode") or content.get("lazy_decode"):
            return _BYTES
        case "Tensor" | "Scalar" | "Audio":
            return _parse_tensor(content)
        case "ClassLabel":
            return _Tensor(pa.int64())
        case "BBoxFeature":
            return _Tensor(pa.float32(), (4,))
        case "Image" | "LabeledImage":
            return _BYTES
        case "Video":
            shape = _parse_shape(content.get("shape"))
            return _Sequence(_BYTES, shape[0] if shape else None)
        case "Text" if "use_encoder" not in content:
            return _TEXT
        case "Translation" if "use_encoder" not in content:
            return dict.fromkeys(content["languages"], _TEXT)
        case "TranslationVariableLanguages":
            return _Sequence({"language": _TEXT, "translation": _TEXT})
    return None


def _unwrap(document: Json) -> tuple[str, Json, bool]:
    """Returns a feature's class name and its content, and whether the content is protobuf's JSON."""
    if "type" in document:  # The older layout.
        content = document["content"]
        is_proto = bool(document.get("proto_cls"))
        return document["type"], json.loads(content) if is_proto and isinstance(content, str) else content, is_proto
    if "jsonFeature" in document:
        return document["pythonClassName"], json.loads(document["jsonFeature"]["json"]), False
    content = next((value for name, value in document.items() if name not in _NOT_CONTENT), {})
    return document["pythonClassName"], content, True


def _parse_tensor(content: Json) -> _Tensor | None:
    dtype = content["dtype"]
    encoding = (content.get("encoding") or "none").lower()
    if dtype in _STRING_DTYPES and encoding == "none":
        type_ = pa.binary()
    elif dtype in RAW_DTYPES and encoding in ("none", "bytes", "zlib"):
        type_ = pa.type_for_alias(dtype)
    else:
        return None
    return _Tensor(type_, _parse_shape(content.get("shape")), encoding, dtype, bool(content.get("optional")))


def _parse_shape(shape: Json | list[Any] | None) -> Shape:
    return tuple(map(_parse_length, shape.get("dimensions", ()) if isinstance(shape, dict) else shape or ()))


def _parse_length(value: int | str | None) -> int | None:
    length = -1 if value is None else int(value)
    if length < -1:
        raise ValueError(f"a length is {length}")
    return None if length == -1 else length


def _add_fields(
    features: Features, children: dict[str, _Feature], path: tuple[str, ...], sequences: Shape
) -> list[pa.Field]:
    types = {name: _add_feature(features, children[name], (*path, name), sequences) for name in sorted(children)}
    return [pa.field(name, type_) for name, type_ in types.items() if type_ is not None]


def _add_feature(features: Features, feature: _Feature, path: tuple[str, ...], sequences: Shape) -> pa.DataType | None:
    """Returns a feature's type, or None if it has no known leaf. `sequences` has the lengths of those above it."""
    if isinstance(feature, dict):
        fields = _add_fields(features, feature, path, sequences)
        return pa.struct(fields) if fields else None
    if isinstance(feature, _Sequence):
        features.profile.lengths[".".join(path), len(sequences)] = feature.length or None
        element = _add_feature(features, feature.feature, path, (*sequences, feature.length))
        return None if element is None else pa.list_(element)
    placement = None if feature is None else _place(feature, path, sequences)
    if feature is None or placement is None:
        features.unknown.append("/".join(path))
        return None
    features.placements.append(placement)
    if feature.optional and not sequences:
        features.profile.nulls.add((placement.leaf, 0))
    type_ = feature.type
    for depth, length in enumerate(feature.shape, len(sequences)):
        features.profile.lengths[placement.leaf, depth] = length
        type_ = pa.list_(type_)
    return type_


def _place(tensor: _Tensor, path: tuple[str, ...], sequences: Shape) -> Placement | None:
    """Returns how TFDS stores a tensor, or None if the records do not determine its shape."""
    key = "/".join(path)
    is_ragged = len(sequences) > 1  # Nested sequences have keys for the lengths of all but the outermost one.
    values_suffix = "/ragged_flat_values" if is_ragged else ""
    shape = (None,) if is_ragged else sequences
    raw = None
    if tensor.encoding == "none":
        shape += tensor.shape
    else:
        raw = RawTensor(tensor.dtype, tensor.shape, zlib=tensor.encoding == "zlib")
        if tensor.shape.count(None) > 1:
            raw = replace(raw, shape_key=f"{key}/shape{values_suffix}")
            key += "/value"
    if shape.count(None) > 1 or 0 in (*sequences, *tensor.shape):
        return None
    lengths = tuple(f"{key}/ragged_row_lengths_{level}" for level in range(len(sequences) - 1))
    return Placement(".".join(path), shape, key + values_suffix, lengths, raw)

"""A spec's `columns`: the tree of Arrow types, with each node's length, nulls and categories."""

import base64
import re
from typing import Any

import pyarrow as pa

from seqcodecs.errors import Error
from seqcodecs.plan import Node, Plan, Type
from seqcodecs.profile import Profile
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import MAX_LEVELS

Json = dict[str, Any]

_WITH_PARAMETERS = {
    r"timestamp\[(\w+), tz=(.+)\]": pa.timestamp,
    r"fixed_size_binary\[(\d+)\]": lambda size: pa.binary(int(size)),
    r"(decimal(?:32|64|128|256))\((\d+), (-?\d{1,3})\)": lambda name, p, s: getattr(pa, name)(int(p), int(s)),
}


def write(plan: Plan, profile: Profile) -> list[Json]:
    return [_write(node, plan, profile) for node in plan.children[-1]]


def _write(node: Node, plan: Plan, profile: Profile) -> Json:
    type_ = node.field.type
    out: Json = {
        "name": node.field.name,
        "type": str(node.arrow) if node.is_leaf else arrow_types.container_name(node.arrow),
    }
    if node.type is Type.LIST:
        out["length"] = profile.lengths[node.id]
    out["nulls"] = node.id in profile.nulls
    if not node.field.nullable:
        out["required"] = True
    if isinstance(node.arrow, pa.FixedSizeListType):
        out["size"] = node.arrow.list_size
    if getattr(node.arrow, "keys_sorted", False):
        out["keys_sorted"] = True
    if isinstance(type_, pa.BaseExtensionType) or node.field.metadata:
        # Only Arrow knows how to write an extension's parameters.
        name = getattr(type_, "extension_name", None) or node.field.metadata[b"ARROW:extension:name"].decode()
        out["extension"] = {"name": name, "arrow_ipc": base64.b64encode(pa.schema([node.field]).serialize()).decode()}
    if isinstance(type_, pa.DictionaryType):
        out["dictionary"] = {"indices": str(type_.index_type), "ordered": type_.ordered}
    if node.id in profile.categories:
        out["categories"] = write_categories(profile.categories[node.id])
    if not node.is_leaf:
        out["fields"] = [_write(child, plan, profile) for child in plan.children[node.index]]
    return out


def write_categories(values: pa.Array) -> list[Any] | Json:
    if values.type in arrow_types.STRINGS or pa.types.is_integer(values.type):
        return values.to_pylist()
    return {"arrow_ipc": base64.b64encode(pa.record_batch([values], ["values"]).serialize()).decode()}


def read(columns: list[Json]) -> tuple[pa.Schema, Profile]:
    profile = Profile()
    return pa.schema([_read(column, column["name"], 0, 1, profile) for column in columns]), profile


def _read(node: Json, name: str, depth: int, level: int, profile: Profile) -> pa.Field:
    if level > MAX_LEVELS:
        raise Error(f"column {name} nests deeper than the limit of {MAX_LEVELS} levels")
    if node["nulls"]:
        profile.nulls.add((name, depth))
    if node["type"] == "struct":
        type_ = pa.struct([_read(f, f"{name}.{f['name']}", depth, level + 1, profile) for f in node["fields"]])
    elif "fields" in node:
        length = profile.lengths[name, depth] = node["length"]
        if length is not None and (type(length) is not int or length < 1):
            raise ValueError(f"the length of {name} is {length!r}")
        type_ = _list_type(node, _read(node["fields"][0], name, depth + 1, level + 1, profile))
    else:
        type_ = _leaf_type(node["type"])
    if "categories" in node:
        profile.categories[name, depth] = read_categories(node["categories"], type_)
    if "dictionary" in node:
        type_ = pa.dictionary(_leaf_type(node["dictionary"]["indices"]), type_, node["dictionary"]["ordered"])
    if "extension" in node:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(node["extension"]["arrow_ipc"])))[0]
    return pa.field(node["name"], type_, not node.get("required"))


def _list_type(node: Json, element: pa.Field) -> pa.DataType:
    if node["type"] == "map":
        return pa.map_(*element.type, keys_sorted=node.get("keys_sorted", False))
    if node["type"] == "fixed_size_list":
        return pa.list_(element, node["size"])
    return arrow_types.LIST_MAKERS[node["type"]](element)


def _leaf_type(text: str) -> pa.DataType:
    for pattern, make in _WITH_PARAMETERS.items():
        if match := re.fullmatch(pattern, text):
            return make(*match.groups())
    return pa.type_for_alias(text)


def read_categories(values: list[Any] | Json, type_: pa.DataType) -> pa.Array:
    if isinstance(values, list):
        return pa.array(values, type_)
    batch = pa.ipc.read_record_batch(pa.py_buffer(base64.b64decode(values["arrow_ipc"])), pa.schema({"values": type_}))
    batch.validate(full=True)
    return batch[0]

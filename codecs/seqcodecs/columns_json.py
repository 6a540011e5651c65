"""Writes and reads a spec's `columns`: the tree of Arrow types, with each node's length, nulls and categories."""

import base64
from typing import Any

import pyarrow as pa

from seqcodecs.errors import Error
from seqcodecs.plan import Node, Plan, Type
from seqcodecs.profile import Profile
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import MAX_LEVELS
from seqcodecs.schema.leaf_types import parse_type

Json = dict[str, Any]


def write(plan: Plan, profile: Profile) -> list[Json]:
    return [_write_node(node, plan, profile) for node in plan.children[-1]]


def _write_node(node: Node, plan: Plan, profile: Profile) -> Json:
    type_ = node.field.type
    entry: Json = {
        "name": node.field.name,
        "type": str(node.arrow) if node.is_leaf else arrow_types.container_name(node.arrow),
    }
    if node.type is Type.LIST:
        entry["length"] = profile.lengths[node.id]
    entry["nulls"] = node.id in profile.nulls
    if not node.field.nullable:
        entry["required"] = True
    if isinstance(node.arrow, pa.FixedSizeListType):
        entry["size"] = node.arrow.list_size
    if getattr(node.arrow, "keys_sorted", False):
        entry["keys_sorted"] = True
    if isinstance(type_, pa.BaseExtensionType) or node.field.metadata:
        # Only Arrow knows how to write an extension's parameters.
        name = getattr(type_, "extension_name", None) or node.field.metadata[b"ARROW:extension:name"].decode()
        arrow_ipc = base64.b64encode(pa.schema([node.field]).serialize()).decode()
        entry["extension"] = {"name": name, "arrow_ipc": arrow_ipc}
    if isinstance(type_, pa.DictionaryType):
        entry["dictionary"] = {"indices": str(type_.index_type), "ordered": type_.ordered}
    if node.id in profile.categories:
        values = profile.categories[node.id]
        is_plain = values.type in arrow_types.STRINGS or pa.types.is_integer(values.type)
        entry["categories"] = values.to_pylist() if is_plain else write_categories(values)
    if not node.is_leaf:
        entry["fields"] = [_write_node(child, plan, profile) for child in plan.children[node.index]]
    return entry


def write_categories(values: pa.Array) -> Json:
    """Returns the values as Arrow IPC data, which holds any type, and is far faster to write than a JSON list."""
    return {"arrow_ipc": base64.b64encode(pa.record_batch([values], ["values"]).serialize()).decode()}


def read(columns: list[Json]) -> tuple[pa.Schema, Profile]:
    profile = Profile()
    fields = [_read_node(column, column["name"], depth=0, level=1, profile=profile) for column in columns]
    return pa.schema(fields), profile


def _read_node(node: Json, name: str, depth: int, level: int, profile: Profile) -> pa.Field:
    """Returns the node's field, and adds its length, nulls and categories to `profile`.

    `depth` counts the lists above the node. `level` counts the lists and structs above it, and the node itself.
    """
    if level > MAX_LEVELS:
        raise Error(f"column {name} nests deeper than the limit of {MAX_LEVELS} levels")
    if node["nulls"]:
        profile.nulls.add((name, depth))
    if node["type"] == "struct":
        fields = [_read_node(child, f"{name}.{child['name']}", depth, level + 1, profile) for child in node["fields"]]
        type_ = pa.struct(fields)
    elif "fields" in node:
        length = node["length"]
        profile.lengths[name, depth] = length
        if length is not None and (type(length) is not int or length < 1):
            raise ValueError(f"the length of {name} is {length!r}")
        type_ = _read_list_type(node, _read_node(node["fields"][0], name, depth + 1, level + 1, profile))
    else:
        type_ = parse_type(node["type"])
    if "categories" in node:
        profile.categories[name, depth] = read_categories(node["categories"], type_)
    if "dictionary" in node:
        type_ = pa.dictionary(parse_type(node["dictionary"]["indices"]), type_, node["dictionary"]["ordered"])
    if "extension" in node:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(node["extension"]["arrow_ipc"])))[0]
    return pa.field(node["name"], type_, nullable=not node.get("required"))


def _read_list_type(node: Json, element: pa.Field) -> pa.DataType:
    if node["type"] == "map":
        return pa.map_(*element.type, keys_sorted=node.get("keys_sorted", False))
    if node["type"] == "fixed_size_list":
        return pa.list_(element, node["size"])
    return arrow_types.LIST_MAKERS[node["type"]](element)


def read_categories(values: list[Any] | Json, type_: pa.DataType) -> pa.Array:
    if isinstance(values, list):
        return pa.array(values, type_)
    buffer = pa.py_buffer(base64.b64decode(values["arrow_ipc"]))
    batch = pa.ipc.read_record_batch(buffer, pa.schema({"values": type_}))
    batch.validate(full=True)
    return batch[0]

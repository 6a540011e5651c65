"""Derives the stored form of a plan that has placements: the columns as the records have them."""

import math
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from seqcodecs.errors import Error
from seqcodecs.plan import Node, Placement, Plan, make_plan
from seqcodecs.profile import Profile
from seqcodecs.schema.arrow_types import with_children
from seqcodecs.schema.folding import check_foldable


def stored_form(plan: Plan, profile: Profile) -> tuple[Plan, Profile]:
    """Returns a plan without placements, and its profile. `nesting.nest` turns its Columns into those of `plan`."""
    stored = Profile(dict(profile.lengths), set(profile.nulls))
    fields: list[pa.Field] = []
    for column in plan.children[-1]:
        leaves = [node for node in plan.subtree(column) if node.is_leaf]
        placed = [(leaf, plan.placements[leaf.name]) for leaf in leaves if leaf.name in plan.placements]
        has_keys = any(placement.key is not None for _, placement in placed)
        if has_keys and sum(placement.key is not None for _, placement in placed) < len(leaves):
            raise Error(f"only some fields of {column.name} have a placement with a key")
        for leaf, placement in placed:
            _check_placement(plan, leaf, placement)
            if has_keys:
                fields += _key_columns(plan, leaf, profile, stored)
            else:
                _unfold_profile(plan, leaf, profile, stored)
        if not has_keys:
            fields.append(_unfold_field(plan, column))
    stored_plan = make_plan(pa.schema(fields), replace(plan.layout, placements=()))
    return stored_plan, stored.finalized(stored_plan)


def _check_placement(plan: Plan, leaf: Node, placement: Placement) -> None:
    check_foldable(leaf.name, placement.shape)
    tensor = placement.tensor
    if tensor and tensor.shape_key is None:
        check_foldable(leaf.name, tensor.shape)
    if placement.key is None:
        folded = leaf.lists[-placement.depth :]
        is_valid = bool(folded) and not placement.keys and len(folded) == placement.depth
        is_valid = is_valid and folded[0] + len(folded) == leaf.index  # No struct is between the lists and the leaf.
    else:
        has_shape = bool(placement.shape) or not placement.lengths
        is_valid = plan.layout.foreign and placement.depth == leaf.depth and has_shape
    if not is_valid:
        raise Error(f"the placement of {leaf.name} does not fit its lists")
    if tensor:
        is_float = tensor.dtype.startswith("float") and pa.types.is_floating(leaf.arrow)
        if not is_float and leaf.arrow != pa.type_for_alias(tensor.dtype):
            raise Error(f"{leaf.name} is stored as the bytes of {tensor.dtype}, so it cannot be read as {leaf.arrow}")


def _key_columns(plan: Plan, leaf: Node, profile: Profile, stored: Profile) -> Iterator[pa.Field]:
    """Yields a column for each key of a leaf, and adds the columns to the profile `stored`."""
    placement = plan.placements[leaf.name]
    assert placement.key is not None
    value_type = pa.binary() if placement.tensor else leaf.arrow
    types = dict.fromkeys(placement.lengths, pa.list_(pa.int64()))
    types[placement.key] = pa.list_(value_type) if placement.shape else value_type
    if placement.tensor and placement.tensor.shape_key is not None:
        types[placement.tensor.shape_key] = pa.list_(pa.int64())
    outermost = plan.nodes[leaf.lists[0]] if leaf.lists else leaf
    for key, type_ in types.items():
        stored.lengths[key, 0] = None
        stored.nulls.discard((key, 1))
        if outermost.id in profile.nulls:
            stored.nulls.add((key, 0))
        yield pa.field(key, type_)
    stored.lengths[placement.key, 0] = _count_values(placement.shape)


def _unfold_profile(plan: Plan, leaf: Node, profile: Profile, stored: Profile) -> None:
    placement = plan.placements[leaf.name]
    folded = [plan.nodes[index] for index in leaf.lists[-placement.depth :]]
    if not placement.shape:  # The stored string has the id of the tensor's outermost list, and so its nulls.
        return
    flat_lists = folded[: len(placement.shape)]
    stored.lengths[folded[0].id] = _count_values(tuple(profile.lengths[node.id] for node in flat_lists))
    stored_leaf_id = (leaf.name, folded[0].depth + 1)
    stored.nulls.discard(stored_leaf_id)
    if (leaf.name, folded[0].depth + len(flat_lists)) in profile.nulls:
        stored.nulls.add(stored_leaf_id)


def _unfold_field(plan: Plan, node: Node) -> pa.Field:
    """Returns the node's field with one flat list for the lists that a placement folds, and bytes for a tensor."""
    placement = plan.placements.get(node.name)
    leaf = plan.by_name[node.name][-1]
    if placement and node.index == leaf.lists[-placement.depth]:
        value = pa.field("item", pa.binary()) if placement.tensor else leaf.field
        return node.field.with_type(pa.list_(value) if placement.shape else value.type)
    if node.is_leaf:
        return node.field
    fields = [_unfold_field(plan, child) for child in plan.children[node.index]]
    return node.field.with_type(with_children(node.field.type, fields))


def _count_values(shape: tuple[int | None, ...]) -> int | None:
    return math.prod(length or 0 for length in shape) or None

"""Applies a user's shapes and list types to the plan of stored records, by adding placements to it."""

from dataclasses import replace

import pyarrow as pa

from seqcodecs.errors import Error
from seqcodecs.plan import Node, Placement, Plan, RawTensor, make_plan
from seqcodecs.profile import Profile
from seqcodecs.schema.folding import Shape, Shapes, check_foldable, fixed_product, fold_schema, parse_shape
from seqcodecs.schema.leaf_types import LeafTypes, dtype_name, list_shape, with_types


def fold_plan(plan: Plan, profile: Profile, shapes: Shapes) -> tuple[Plan, Profile]:
    """Returns the plan with the lists that `shapes` adds, and the profile for it."""
    if plan.layout.foreign:
        plan = make_plan(pa.schema([_as_list(plan, column, shapes) for column in plan.children[-1]]), plan.layout)
    folded = make_plan(fold_schema(plan.schema, shapes), plan.layout)
    placements = dict(plan.placements)
    lengths, nulls, categories = dict(profile.lengths), set(profile.nulls), dict(profile.categories)
    for old, new in zip(plan.leaves, folded.leaves, strict=True):
        if new.depth == old.depth:
            continue
        shape = parse_shape(old.name, shapes[old.name])[old.depth - 1 :]
        placements[old.name] = _fold_placement(old, placements.get(old.name), shape)
        lengths.pop((old.name, old.depth - 1), None)
        if old.id in nulls:
            nulls.remove(old.id)
            nulls.add(new.id)
        if old.id in categories:
            categories[new.id] = categories.pop(old.id)
    folded = make_plan(folded.schema, replace(plan.layout, placements=tuple(placements.values())))
    return folded, Profile(lengths, nulls, categories).finalized(folded)


def read_as_numbers(plan: Plan, profile: Profile, types: LeafTypes) -> tuple[Plan, Profile]:
    """Returns the plan that reads the bytes of each leaf with a list type as numbers, and the profile for it."""
    schema = with_types(plan.schema, types)
    placements = dict(plan.placements)
    for old, new in zip(plan.leaves, make_plan(schema).leaves, strict=True):
        if new.depth > old.depth:
            tensor = RawTensor(dtype_name(new.arrow), list_shape(types[old.name]))
            placements[old.name] = replace(placements.get(old.name, Placement(old.name, ())), tensor=tensor)
    nested = make_plan(schema, replace(plan.layout, placements=tuple(placements.values())))
    return nested, profile.finalized(nested)


def _as_list(plan: Plan, column: Node, shapes: Shapes) -> pa.Field:
    """Makes a list of a scalar that has a shape. A Feature is always a list, even if it has one value."""
    if column.is_leaf and column.name not in plan.placements and parse_shape(column.name, shapes.get(column.name, ())):
        return column.field.with_type(pa.list_(column.field.type))
    return column.field


def _fold_placement(leaf: Node, placement: Placement | None, shape: Shape) -> Placement:
    """Returns the placement of a leaf whose innermost list is folded into `shape`."""
    if placement is None:
        return Placement(leaf.name, shape)
    if not placement.tensor or not placement.tensor.shape:
        return replace(placement, shape=_fold_last_length(leaf.name, placement.shape, shape))
    if placement.tensor.shape_key is not None:
        raise Error(f"{leaf.name} cannot be folded: each record gives its shape")
    tensor = replace(placement.tensor, shape=_fold_last_length(leaf.name, placement.tensor.shape, shape))
    return replace(placement, tensor=tensor)


def _fold_last_length(name: str, stored: Shape, shape: Shape) -> Shape:
    *outer, size = stored
    check_foldable(name, shape, size)
    open_length = size // fixed_product(shape) if size else None
    return (*outer, *(length or open_length for length in shape))

"""Merges specs, and checks whether the data of one plan fits another plan."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from seqcodecs.errors import Error
from seqcodecs.plan import Node, Plan, Type, make_plan
from seqcodecs.profile import Profile
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.schema.casts import cast_loss
from seqcodecs.schema.conflicts import refuse_conflicts
from seqcodecs.spec import Spec


def merge_specs(specs: Mapping[str, Spec], *, suggest_types: bool = False) -> Spec:
    """Returns the narrowest spec that reads the records of all `specs`. Their keys name the datasets in errors."""
    (first_name, first), *others = specs.items()
    if not others:
        return first
    refuse_conflicts((name, spec.schema) for name, spec in specs.items())
    schema = first.schema
    for name, spec in others:
        if spec.layout != first.layout:
            raise Error(f"{first_name} and {name} differ in --record or --sequence, so no one spec reads both")
        try:
            schema = schemas.unify(schema, spec.schema)
        except schemas.TypeConflictError as conflict:
            can_cast = suggest_types and not (conflict.first.num_fields or conflict.second.num_fields)
            cast_to = (conflict.first, conflict.second) if can_cast else ()
            raise conflict.with_sources(first_name, name, cast_to) from None
    plan = make_plan(schema, first.layout)
    profile = Profile()
    rows = sum(spec.rows or 0 for spec in specs.values())
    for name, spec in specs.items():
        missing_leaves = require_readable(spec.plan, plan, name)
        if spec.rows or not rows:  # An empty dataset affects the profile only if all datasets are empty.
            profile.merge(spec.profile)
            profile.nulls |= {node.id for node in missing_leaves}
    shards = [shard for spec in specs.values() for shard in spec.shards]
    casts = {cast.name: cast for spec in specs.values() for cast in spec.casts}
    merged = replace(first, schema=schema, profile=profile.finalized(plan), rows=rows, shards=tuple(shards))
    return replace(merged, split=None, split_rule=None, appends=(), casts=tuple(casts.values()))


def require_readable(stored: Plan, wider: Plan, name: str) -> list[Node]:
    """Checks that records written with the plan `stored` have the same meaning when they are read with `wider`.

    Returns the leaves of `wider` that are missing from those records. `name` names the dataset in errors.
    """
    stored_nodes = {node.id: node for node in stored.nodes}
    missing_leaves = []
    for node in wider.nodes:
        old = stored_nodes.get(node.id)
        if old is None and node.is_leaf and not node.depth:
            missing_leaves.append(node)
        elif old is None or not _is_wire_compatible(old, node):
            problem = "lack it" if old is None else f"hold {arrow_types.format_type(old.arrow)}"
            raise Error(
                f"column {node.name} would be {arrow_types.format_type(node.arrow)},"
                f" but the records of {name} {problem}."
                " Stored records allow only wider numbers and new columns that are not lists; convert it again"
            )
    return missing_leaves


def _is_wire_compatible(old: Node, new: Node) -> bool:
    """Returns whether the values that were stored for `old` can be read as values of `new`."""
    if old.arrow == pa.null() and new.is_leaf:
        # Records leave out a null at depth 0. Inside a list, a leaf of the null type is stored as an Int64List.
        return not old.depth or new.type is Type.INT
    if pa.types.is_temporal(old.arrow):
        return old.arrow == new.arrow
    return old.type is new.type or (old.type, new.type) == (Type.FLOAT, Type.DOUBLE)


def require_same_meaning(given: Spec, stored: Spec, name: str) -> None:
    """Refuses a spec from the user whose types would give the stored values of the dataset `name` another meaning.

    Its types may be narrower or wider than the stored ones, because decoding checks those values.
    """
    refuse_conflicts([("the given spec", given.schema), (name, stored.schema)])
    stored_types = {leaf.name: leaf.arrow for leaf in stored.without_placements().plan.leaves}
    for leaf in given.without_placements().plan.leaves:
        if _reinterprets(stored_types.get(leaf.name, leaf.arrow), leaf.arrow):
            raise Error(
                f"the given spec has {leaf.name} as {leaf.arrow}, and {name} stores it as {stored_types[leaf.name]};"
                " to read it in another type, leave the spec as it was saved, and use types"
            )


def _reinterprets(stored: pa.DataType, given: pa.DataType) -> bool:
    if stored == given or pa.null() in (stored, given):
        return False
    if pa.types.is_temporal(stored) and pa.types.is_temporal(given):
        return True
    # A uint64 is stored as the int64 with the same bits.
    return pa.uint64() in (stored, given) and not all(map(pa.types.is_unsigned_integer, (stored, given)))


def first_loss(source: Plan, target: Plan) -> str | None:
    """Describes the first leaf of `source` that flattening with `target` would silently drop or round, if any.

    Other mismatches are not reported, because flattening raises an error for them.
    """
    for leaf in source.leaves:
        if leaf.column not in target.by_name or leaf.arrow == pa.null():
            continue
        if leaf.name not in target.by_name:
            return f"a field {leaf.name}"
        target_leaf = target.by_name[leaf.name][-1]
        if cast_loss(leaf.arrow, target_leaf.arrow) in ("meaning", "bits", "digits"):
            return f"{leaf.name} as {leaf.arrow}, which {target_leaf.arrow} would round"
    return None

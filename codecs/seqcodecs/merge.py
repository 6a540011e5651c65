"""One spec for the records of several."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from seqcodecs.errors import Error
from seqcodecs.plan import Node, Plan, Type, make_plan
from seqcodecs.profile import Profile
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.schema.casts import cast_loss
from seqcodecs.spec import Spec


def merge_specs(specs: Mapping[str, Spec]) -> Spec:
    """The tightest spec that reads the records of all, which are given by the names to use in errors."""
    (first_name, first), *others = specs.items()
    if not others:
        return first
    schema = first.schema
    for name, spec in others:
        if spec.layout != first.layout:
            raise Error(f"{first_name} and {name} differ in --record or --sequence, so no one spec reads both")
        try:
            schema = schemas.unify(schema, spec.schema)
        except schemas.TypeConflictError as conflict:
            raise conflict.between(first_name, name) from None
    plan = make_plan(schema, first.layout)
    profile = Profile()
    rows = sum(spec.rows or 0 for spec in specs.values())
    for name, spec in specs.items():
        lacking = require_readable(spec.plan, plan, name)
        if spec.rows or not rows:
            profile.merge(spec.profile)
            profile.nulls |= {node.id for node in lacking}
    shards = [shard for spec in specs.values() for shard in spec.shards]
    merged = replace(first, schema=schema, profile=profile.finalized(plan), rows=rows, shards=tuple(shards))
    return replace(merged, split=None, split_rule=None, appends=())


def require_readable(stored: Plan, wider: Plan, name: str) -> list[Node]:
    """Checks that records written by one plan mean the same under another, and returns the leaves that they lack."""
    before = {node.id: node for node in stored.nodes}
    lacking = []
    for node in wider.nodes:
        old = before.get(node.id)
        if old is None and node.is_leaf and not node.depth:
            lacking.append(node)
        elif old is None or not _same_on_the_wire(old, node):
            has = "lack it" if old is None else f"hold {arrow_types.format_type(old.arrow)}"
            raise Error(
                f"column {node.name} would be {arrow_types.format_type(node.arrow)}, but the records of {name} {has}."
                " Stored records allow only wider numbers and new columns that are not lists; convert it again"
            )
    return lacking


def _same_on_the_wire(old: Node, new: Node) -> bool:
    if old.arrow == pa.null() and new.is_leaf:
        return not old.depth or new.type is Type.INT
    if pa.types.is_temporal(old.arrow):
        return old.arrow == new.arrow
    return old.type is new.type or (old.type, new.type) == (Type.FLOAT, Type.DOUBLE)


def first_loss(given: Plan, target: Plan) -> str | None:
    """What flattening rows of one plan by another would drop or round in silence. Other misfits are errors there."""
    for leaf in given.leaves:
        if leaf.column not in target.by_name or leaf.arrow == pa.null():
            continue
        if leaf.name not in target.by_name:
            return f"a field {leaf.name}"
        kept = target.by_name[leaf.name][-1]
        if cast_loss(leaf.arrow, kept.arrow) in ("meaning", "bits", "digits"):
            return f"{leaf.name} as {leaf.arrow}, which {kept.arrow} would round"
    return None

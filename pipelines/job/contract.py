"""What the records of a conversion must be like, from its input, its options, and the specs that hold it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from seqcodecs import Error, Spec
from seqcodecs.categories import positions
from seqcodecs.columns import Columns
from seqcodecs.errors import MismatchError, UsageError
from seqcodecs.merge import merge_specs, require_readable
from seqcodecs.plan import Layout, Node, Plan, Type, make_plan
from seqcodecs.profile import Profile, check, declare, is_ordered
from seqcodecs.schema import arrow_types, schemas

from .options import Options


@dataclass(frozen=True)
class Contract:
    spec: Spec  # Without rows. Its profile is final only if `holder` is set.
    declared: Profile  # By --shape and --nullable.
    known: Profile  # Of the rows that were there before.
    holder: str | None  # The dataset whose spec may not change.

    def check(self, columns: Columns) -> None:
        try:
            if self.holder:
                check(columns, self.spec.profile.lengths, self.spec.profile.nulls)
                self._check_categories(columns)
            else:
                check(columns, self.declared.lengths, None)
        except MismatchError as error:
            held = f"the spec of {self.holder} changes only with --widen"
            raise error.with_remedy(held if self.holder else "write N in --shape for a length that varies") from None

    def _check_categories(self, columns: Columns) -> None:
        for place, values in columns.categories.items():
            known = self.spec.profile.categories.get(place)
            if known is not None and len(new := values.filter(positions(values, known).is_null())):
                raise Error(f"column {place[0]} has a new category {new[0]}; {self.holder} takes it only with --widen")

    def final(self, seen: Profile) -> Spec:
        profile = Profile()
        profile.merge(self.known)
        profile.merge(seen)
        return replace(self.spec, profile=profile.finalized(self.spec.plan, self.declared))


def make_contract(
    schema: pa.Schema, options: Options, stored: Mapping[str, Spec], like: Mapping[str, Spec]
) -> Contract:
    """`stored` has the datasets whose shards are kept, and `like` the one of --like, by their names."""
    holders = {**stored, **like}
    held = merge_specs(holders) if holders else None
    name = next(iter(holders), "")
    layout = _layout(options, held, name)
    doubles = options.doubles or (held.doubles if held else "exact")
    if held and doubles != held.doubles and not (options.widen and doubles == "exact"):
        raise Error(f"{name} was written with --doubles {held.doubles}; leave that option out to follow it")
    schema = schemas.narrow(schema) if doubles == "float32" else schemas.normalize(schema)
    offered = schema.names
    if held:
        schema = _fit(make_plan(schema, layout), held.plan, name, options.widen)
    plan = make_plan(schema, layout)
    for column in layout.sequence:
        if not any(
            leaf.depth == 1 and leaf.column == column for leaf in plan.subtree(plan.named(column)[0]) if leaf.is_leaf
        ):
            raise Error(f"--sequence moves the plain lists of a column, and {column} is not a column that has any")
    declared, known = declare(plan, options.shape, options.nullable), Profile()
    if held:
        known.merge(held.profile)
        for folder, spec in stored.items():
            known.nulls |= {node.id for node in require_readable(spec.plan, plan, folder)} if spec.rows else set()
            for place, length in declared.lengths.items():
                if length and spec.rows and spec.profile.lengths.get(place) != length:
                    raise Error(f"--shape fixes a length of {place[0]} that the rows already in {folder} do not have")
    profile = known.finalized(plan, declared)
    for folder, spec in {} if options.widen else holders.items():
        if (profile.lengths, profile.nulls) != (spec.profile.lengths, spec.profile.nulls):
            raise Error(f"--shape, --nullable or --like would change the spec of {folder}; allow that with --widen")
    spec = Spec(schema, layout, profile, 0, (), doubles, _partition_keys(plan, options, stored))
    for column in options.split_by:
        _require_column(plan, column, "--split-by")
    for folder, old in stored.items():
        _require_same_keys([*options.split_by, *spec.partition_by], offered, old.plan, plan, folder)
    return Contract(spec, declared, known, name if held and not options.widen else None)


def _layout(options: Options, held: Spec | None, name: str) -> Layout:
    before = held.layout if held else Layout()
    example = before.example if options.record is None else options.record == "example"
    layout = Layout(example, before.sequence if options.sequence is None else tuple(sorted(options.sequence)))
    if held and layout != replace(before, foreign=False):
        raise Error(f"--record or --sequence differs from how {name} was written; leave both out to follow it")
    return layout


def _fit(given: Plan, held: Plan, name: str, widen: bool) -> pa.Schema:
    """The schema to write. Narrower values fit as they are; any other difference needs --widen."""
    try:
        unified = make_plan(schemas.unify(held.schema, given.schema), held.layout)
    except schemas.TypeConflictError as conflict:
        raise conflict.between(name, "the input") from None
    if widen:
        return unified.schema
    ours, theirs = ({leaf.name: leaf for leaf in plan.leaves} for plan in (given, held))
    untyped = [leaf.name for leaf in given.leaves if leaf.arrow == pa.null()]  # All null, which fits anything.
    rows = [("column", f"in {name}", "in the input")]
    for leaf in unified.leaves:
        before, now = theirs.get(leaf.name), ours.get(leaf.name)
        same = before and _shown(before, held) == _shown(leaf, unified)
        if not same or not (now or any(leaf.name.startswith(f"{prefix}.") for prefix in untyped)):
            rows.append((leaf.name, _shown(before, held), _shown(now, given)))
    if len(rows) > 1:
        first, second = (max(len(row[i]) for row in rows) for i in (0, 1))
        table = "\n".join(f"  {a:{first}}  {b:{second}}  {c}" for a, b, c in rows)
        raise Error(
            f"the input does not have the schema of {name}; make it match, or change that with --widen\n{table}"
        )
    return held.schema


def _shown(leaf: Node | None, plan: Plan) -> str:
    """With all that limits its values, and no more."""
    if leaf is None:
        return "absent"
    shown = "ordered " * is_ordered(leaf) + re.sub(r"^large_|_view$", "", str(leaf.arrow))
    for index in reversed(leaf.lists):
        size = getattr(plan.nodes[index].arrow, "list_size", None)
        shown = f"list<{shown}>" if size is None else f"list<{shown}, {size}>"
    return shown


def _partition_keys(plan: Plan, options: Options, stored: Mapping[str, Spec]) -> tuple[str, ...]:
    keys = options.partition_by
    for folder, spec in stored.items():
        keys = spec.partition_by if keys is None else keys
        if keys != spec.partition_by:
            raise Error(
                f"{folder} is partitioned by {', '.join(spec.partition_by) or 'nothing'}; leave out --partition-by"
            )
    if options.mode == "overwrite-partitions" and not keys:
        raise UsageError("--mode overwrite-partitions needs --partition-by")
    for key in keys or ():
        node = _require_column(plan, key, "--partition-by")
        textual = node.type in (Type.INT, Type.DECIMAL) or node.arrow in arrow_types.STRINGS
        if not textual or not key or pa.types.is_time(node.arrow) or pa.types.is_duration(node.arrow):
            raise Error(
                f"--partition-by needs a string, integer, boolean, decimal, date or timestamp, and {key} is"
                f" {arrow_types.format_type(node.arrow)}"
            )
    return keys or ()


def _require_same_keys(keys: list[str], offered: list[str], old: Plan, new: Plan, folder: str) -> None:
    """A key of another type would hash or spell differently, and send its rows elsewhere than before."""
    for key in keys:
        if key not in offered:
            raise Error(f"the input has no column {key}, by which {folder} is split or partitioned")
        for leaf in (node for node in new.subtree(new.named(key)[0]) if node.is_leaf):
            before = old.by_name[leaf.name][-1].arrow if leaf.name in old.by_name else None
            families = (pa.types.is_integer, arrow_types.is_bytes)
            if before not in (leaf.arrow, pa.null()) and not (before and any(f(before) for f in families)):
                raise Error(
                    f"{folder} is split or partitioned by {key}, so not even --widen changes its type; cast the input"
                )


def _require_column(plan: Plan, name: str, flag: str) -> Node:
    node = plan.named(name)[0]
    if node.parent >= 0:
        raise Error(f"{flag} takes whole columns, and {name} is a field of {node.column}")
    return node

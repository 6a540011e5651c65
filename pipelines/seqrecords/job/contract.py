"""Derives the spec that a conversion must write from its input, its options and the existing specs."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from readers.storage.snapshot import number_after
from seqcodecs import Error, Spec
from seqcodecs.categories import is_same, positions
from seqcodecs.columns import Columns
from seqcodecs.errors import UsageError
from seqcodecs.merge import merge_specs, require_readable
from seqcodecs.plan import Layout, Node, Plan, Type, make_plan
from seqcodecs.profile import Profile, declare, find_mismatches, is_ordered, refuse_too_many_categories
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.schema.conflicts import refuse_conflicts
from seqcodecs.schema.folding import fold_schema
from seqrecords.job.conditions import select_partitions
from seqrecords.job.options import Options
from seqrecords.job.renaming import rename_spec


@dataclass(frozen=True)
class Contract:
    """The spec that a conversion writes, and the limits on its list lengths, nulls and categories."""

    spec: Spec  # It has no rows yet. Its profile is final only if `frozen_dataset` is set.
    declared: Profile  # What --shape and --nullable declare.
    existing: Profile  # The profile of the stored rows and of the --like dataset.
    frozen_dataset: str | None  # The name of the dataset whose spec may not change, if there is one.
    # Set if --shape folds a list, and a reference gives the types, which may not say how. Rows are cast to it first.
    folded_plan: Plan | None = None

    def check(self, columns: Columns) -> None:
        """Raises an error if the rows of a batch break the contract."""
        if self.frozen_dataset:
            find = partial(find_mismatches, columns, self.spec.profile.lengths, self.spec.profile.nulls)
            remedy = f"the spec of {self.frozen_dataset} changes only with --widen"
        else:
            find = partial(find_mismatches, columns, self.declared.lengths, None)
            remedy = "write N in --shape for a length that varies"
        for mismatch in find():
            error = mismatch.with_remedy(remedy)
            error.others = find
            raise error
        if self.frozen_dataset:
            self._check_categories(columns)

    def _check_categories(self, columns: Columns) -> None:
        for node_id, values in columns.categories.items():
            known = self.spec.profile.categories.get(node_id)
            if known is None or is_same(known, values):
                continue
            new = values.filter(positions(values, known).is_null()).drop_null()
            if len(new):
                name, _ = node_id
                raise Error(
                    f"column {name} has a new category {new[0]}; {self.frozen_dataset} takes it only with --widen"
                )

    def final_spec(self, observed: Profile) -> Spec:
        """Returns the spec with a profile that covers both the existing rows and the `observed` new rows."""
        profile = Profile()
        profile.merge(self.existing)
        profile.merge(observed)
        refuse_too_many_categories(self.spec.plan, profile.finalized(self.spec.plan))
        return replace(self.spec, profile=profile.finalized(self.spec.plan, self.declared))


def make_contract(
    schema: pa.Schema,
    options: Options,
    stored: Mapping[str, Spec],
    like: Mapping[str, Spec],
    input_spec: Spec | None = None,
) -> Contract:
    """Returns the contract for rows of `schema`, or raises an error if the options or the existing specs conflict.

    `stored` has the specs of the datasets whose shards are kept, and `like` has the spec of --like. Together they are
    the references that the new rows must fit. Their keys are the names to use in errors. Without references or a
    transform, the output keeps the layout, shapes and null masks of `input_spec`.
    """
    references = {**stored, **like}
    inherited = None if references or options.transform or not input_spec else rename_spec(input_spec, options.rename)
    if inherited:
        options = _inherit_options(options, inherited, schema)
    reference = merge_specs(references) if references else None
    reference_name = next(iter(references), "")
    layout = _choose_layout(options, reference, reference_name)
    doubles = _choose_doubles(options, reference, reference_name)

    flat_schema = schemas.normalize(schema)
    schema = fold_schema(flat_schema, options.shape)
    folded_plan = make_plan(schema) if reference and not schema.equals(flat_schema) else None
    schema = schemas.narrow(schema) if doubles == "float32" else schema
    input_columns = schema.names
    if reference:
        schema = _fit_schema(
            make_plan(schema, layout),
            reference.plan,
            reference_name,
            options.widen,
            transformed=options.transform is not None or bool(options.rename),
        )
    plan = make_plan(schema, layout)
    for column in layout.sequence:
        _require_plain_list(plan, column)

    declared = declare(plan, options.shape, options.nullable)
    existing = _existing_profile(reference, stored, plan, declared) if reference else Profile()
    if inherited:
        reshaped = {node.name for name in options.shape for node in plan.nodes_named(name)}
        existing.lengths = {id_: length for id_, length in inherited.profile.lengths.items() if id_[0] not in reshaped}
        existing.nulls = {id_ for id_ in inherited.profile.nulls if id_[0] not in reshaped}
    profile = existing.finalized(plan, declared)
    if not options.widen:
        for name, other in references.items():
            if (profile.lengths, profile.nulls) != (other.profile.lengths, other.profile.nulls):
                raise Error(f"--shape, --nullable or --like would change the spec of {name}; allow that with --widen")

    spec = Spec(schema, layout, profile, 0, (), doubles, _choose_partition_keys(plan, options, stored))
    if options.replace is not None:  # This checks the conditions.
        select_partitions(options.replace, pa.schema([schema.field(key) for key in spec.partition_by]), ())
    for column in options.split_by:
        _require_column(plan, column, "--split-by")
    for folder, stored_spec in stored.items():
        _require_same_keys([*options.split_by, *spec.partition_by], input_columns, stored_spec.plan, plan, folder)
    frozen_dataset = reference_name if reference and not options.widen else None
    return Contract(spec, declared, existing, frozen_dataset, folded_plan)


def rebase(
    written: Spec,
    observed: Profile,
    schema: pa.Schema,
    options: Options,
    stored: Mapping[str, Spec],
    like: Mapping[str, Spec],
) -> Spec:
    """Returns the spec for rows that were encoded with `written`, after another write has changed the stored specs.

    It refuses what `make_contract` and `Contract.check` would have refused if that write had come first.
    """
    contract = make_contract(schema, options, stored, like)
    spec, name = contract.spec, next(iter(stored))
    if (spec.layout, spec.doubles, spec.partition_by) != (written.layout, written.doubles, written.partition_by):
        raise Error(f"another write has given {name} another layout meanwhile; run this again")
    _require_same_keys([*options.split_by, *spec.partition_by], schema.names, written.plan, spec.plan, name)
    profile = Profile(nulls={leaf.id for leaf in require_readable(written.plan, spec.plan, "this write")})
    profile.merge(observed)
    final = contract.final_spec(profile)
    if contract.frozen_dataset and final.profile != spec.profile:
        raise Error(
            f"another write has changed the spec of {name} meanwhile, and the list lengths, nulls or categories of the"
            " new rows do not fit it. Give every write the same --shape and --nullable, or --widen"
        )
    return final


def inherit_layout(options: Options, spec: Spec, schema: pa.Schema) -> Options:
    """Returns the options for converting the dataset of `spec` in place, to rows of `schema`."""
    spec = rename_spec(spec, options.rename)
    if options.partition_by is None:
        options = replace(options, partition_by=tuple(key for key in spec.partition_by if key in schema.names))
    return options if options.like else _inherit_options(options, spec, schema)


def inherit_compression(options: Options, specs: Iterable[Spec]) -> Options:
    """Returns the options with the compression of the newest stored shard, unless the user chose one."""
    paths = (shard.path for spec in specs for shard in spec.shards)
    newest = max(paths, key=lambda path: number_after([path]), default="")
    inherited = {"gz": "gzip", "zlib": "zlib"}.get(newest.rpartition(".")[2], "none")
    return replace(options, compression=options.compression or inherited)


def _inherit_options(options: Options, spec: Spec, schema: pa.Schema) -> Options:
    """Returns the options with the values from `spec` for those that the user did not give."""
    record = options.record or ("example" if spec.layout.example else "sequence-example")
    sequence = options.sequence
    if sequence is None and (record == "example") == spec.layout.example:
        plain_lists = {leaf.column for leaf in make_plan(schema).leaves if leaf.depth == 1}
        sequence = tuple(column for column in spec.layout.sequence if column in plain_lists)
    is_narrow = schemas.narrow(schema).equals(schema)
    return replace(
        options, record=record, sequence=sequence, doubles=options.doubles or (spec.doubles if is_narrow else None)
    )


def _choose_layout(options: Options, reference: Spec | None, reference_name: str) -> Layout:
    default = reference.layout if reference else Layout()
    example = default.example if options.record is None else options.record == "example"
    sequence = default.sequence if options.sequence is None else tuple(sorted(options.sequence))
    layout = Layout(example, sequence)
    if reference and layout != replace(default, foreign=False, placements=()):
        raise Error(
            f"--record or --sequence differs from how {reference_name} was written; leave both out to follow it"
        )
    return layout


def _choose_doubles(options: Options, reference: Spec | None, reference_name: str) -> str:
    if not reference:
        return options.doubles or "exact"
    doubles = options.doubles or reference.doubles
    if doubles != reference.doubles and not (options.widen and doubles == "exact"):
        raise Error(
            f"{reference_name} was written with --doubles {reference.doubles}; leave that option out to follow it"
        )
    return doubles


def _fit_schema(input_plan: Plan, reference: Plan, reference_name: str, widen: bool, *, transformed: bool) -> pa.Schema:
    """Returns the schema to write. Narrower types fit the reference, and any other difference needs --widen."""
    refuse_conflicts([(reference_name, reference.schema), ("the input", input_plan.schema)])
    try:
        unified = make_plan(schemas.unify(reference.schema, input_plan.schema), reference.layout)
    except schemas.TypeConflictError as conflict:
        can_cast = not transformed and not conflict.first.num_fields and not conflict.second.num_fields
        error = conflict.with_sources(reference_name, "the input", [conflict.first] if can_cast else ())
        if arrow_types.is_list(conflict.first) and not conflict.second.num_fields:
            error = Error(f"{error}\nIf {reference_name} was written with --shape for this column, give that again")
        raise error from None
    if widen:
        return unified.schema

    input_leaves = {leaf.name: leaf for leaf in input_plan.leaves}
    reference_leaves = {leaf.name: leaf for leaf in reference.leaves}
    # A leaf of the null type fits any type, even a struct. The fields of that struct then count as present.
    untyped = [leaf.name for leaf in input_plan.leaves if leaf.arrow == pa.null()]
    mismatches = []
    for leaf in unified.leaves:
        reference_leaf = reference_leaves.get(leaf.name)
        input_leaf = input_leaves.get(leaf.name)
        reference_type = _format_leaf_type(reference_leaf, reference)
        is_unchanged = reference_leaf and reference_type == _format_leaf_type(leaf, unified)
        is_in_input = input_leaf or any(leaf.name.startswith(f"{parent}.") for parent in untyped)
        if not (is_unchanged and is_in_input):
            mismatches.append((leaf.name, reference_type, _format_leaf_type(input_leaf, input_plan)))
    if mismatches:
        table = _format_table([("column", f"in {reference_name}", "in the input"), *mismatches])
        raise Error(
            f"the input does not have the schema of {reference_name}; make it match, or change that with --widen"
            f"\n{table}"
        )
    return reference.schema


def _format_leaf_type(leaf: Node | None, plan: Plan) -> str:
    """Formats the type of a leaf with its lists, leaving out details that do not limit its values."""
    if leaf is None:
        return "absent"
    text = re.sub(r"^large_|_view$", "", str(leaf.arrow))
    if is_ordered(leaf):
        text = f"ordered {text}"
    for index in reversed(leaf.lists):
        size = getattr(plan.nodes[index].arrow, "list_size", None)
        text = f"list<{text}>" if size is None else f"list<{text}, {size}>"
    return text


def _format_table(rows: list[tuple[str, str, str]]) -> str:
    left_width = max(len(left) for left, _, _ in rows)
    middle_width = max(len(middle) for _, middle, _ in rows)
    return "\n".join(f"  {left:{left_width}}  {middle:{middle_width}}  {right}" for left, middle, right in rows)


def _require_plain_list(plan: Plan, column: str) -> None:
    """Checks that a column of --sequence has a list that is not nested."""
    nodes = plan.subtree(plan.nodes_named(column)[0])
    if not any(node.is_leaf and node.depth == 1 and node.column == column for node in nodes):
        raise Error(f"--sequence moves the plain lists of a column, and {column} is not a column that has any")


def _existing_profile(reference: Spec, stored: Mapping[str, Spec], plan: Plan, declared: Profile) -> Profile:
    """Returns the profile of the references, and checks that the stored rows fit `plan` and the declared shapes."""
    profile = Profile()
    profile.merge(reference.profile)
    for folder, spec in stored.items():
        if not spec.rows:
            continue
        new_leaves = require_readable(spec.plan, plan, folder)
        profile.nulls |= {leaf.id for leaf in new_leaves}  # A new column is null in the stored rows.
        for node_id, length in declared.lengths.items():
            if length and spec.profile.lengths.get(node_id) != length:
                name, _ = node_id
                raise Error(f"--shape fixes a length of {name} that the rows already in {folder} do not have")
    return profile


def _choose_partition_keys(plan: Plan, options: Options, stored: Mapping[str, Spec]) -> tuple[str, ...]:
    keys = options.partition_by
    for folder, spec in stored.items():
        if keys is None:
            keys = spec.partition_by
        if keys != spec.partition_by:
            raise Error(
                f"{folder} is partitioned by {', '.join(spec.partition_by) or 'nothing'}; leave out --partition-by"
            )
    if not keys:
        if options.mode == "overwrite-partitions":
            raise UsageError("--mode overwrite-partitions needs --partition-by")
        return ()
    for key in keys:
        node = _require_column(plan, key, "--partition-by")
        if not key or not _is_partition_type(node):
            raise Error(
                f"--partition-by needs a string, integer, boolean, decimal, date or timestamp, and {key} is"
                f" {arrow_types.format_type(node.arrow)}"
            )
    return keys


def _is_partition_type(node: Node) -> bool:
    # Type.INT also covers booleans and all temporal types.
    if pa.types.is_time(node.arrow) or pa.types.is_duration(node.arrow):
        return False
    return node.type in (Type.INT, Type.DECIMAL) or node.arrow in arrow_types.STRINGS


def _require_same_keys(keys: list[str], input_columns: list[str], old: Plan, new: Plan, folder: str) -> None:
    """Checks that the input has every split key and partition key, with the type that the stored rows have.

    A key of another type would have another hash or folder name, so its rows would go to another split or partition.
    """
    for key in keys:
        if key not in input_columns:
            raise Error(f"the input has no column {key}, by which {folder} is split or partitioned")
        for node in new.subtree(new.nodes_named(key)[0]):
            if node.is_leaf and not _keeps_key_type(old, node):
                raise Error(
                    f"{folder} is split or partitioned by {key}, so not even --widen changes its type; cast the input"
                )


def _keeps_key_type(old: Plan, leaf: Node) -> bool:
    if leaf.name not in old.by_name:
        return False
    old_type = old.by_name[leaf.name][-1].arrow
    if old_type in (leaf.arrow, pa.null()):
        return True
    # Integers and strings have the same hash and folder name in a wider type.
    return pa.types.is_integer(old_type) or arrow_types.is_bytes(old_type)


def _require_column(plan: Plan, name: str, flag: str) -> Node:
    """Returns the node of a top-level column, and raises an error for a field of a struct."""
    node = plan.nodes_named(name)[0]
    if node.parent >= 0:
        raise Error(f"{flag} takes whole columns, and {name} is a field of {node.column}")
    return node

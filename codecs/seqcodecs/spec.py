"""The spec: what a dataset's records contain, how standard TensorFlow parses them, and which shards there are."""

import json
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from seqcodecs import columns_json
from seqcodecs.errors import Error
from seqcodecs.features import parse_features
from seqcodecs.placements import as_json
from seqcodecs.placements.declaring import fold_plan, read_as_numbers
from seqcodecs.placements.stored import stored_form
from seqcodecs.plan import Layout, Node, Plan, make_plan
from seqcodecs.profile import Profile
from seqcodecs.schema import leaf_types, schemas
from seqcodecs.schema.folding import Shapes

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class Shard:
    path: str  # Relative to the dataset's folder.
    rows: int
    bytes: int


class Cast(NamedTuple):
    """A leaf that is read in another type than its records have."""

    name: str
    stored: pa.DataType
    chosen: pa.DataType  # The schema of a view may have float32 instead.


@dataclass(frozen=True, repr=False)
class Spec:
    """Describes a dataset. Its public parts are `schema`, `rows`, `shards`, `to_json` and `from_json`."""

    schema: pa.Schema
    layout: Layout
    profile: Profile = field(hash=False)  # It is finalized: every list has a length, or None.
    rows: int | None = None  # Unknown for other tools' records until they have been scanned.
    shards: tuple[Shard, ...] = ()
    doubles: str = "exact"
    partition_by: tuple[str, ...] = ()
    split: str | None = None  # The name of the split, if the dataset was written with --split.
    appends: tuple[str, ...] = ()  # A digest of each committed append, so that a repeated append adds nothing.
    inferred: str | None = None  # "sample" or "scan", if the spec was inferred and not written with the data.
    split_rule: str | None = None  # How --split chose the rows. An append must use the same rule.
    casts: tuple[Cast, ...] = ()  # Only for records that were opened with `types`. A dataset's own spec has none.
    folder_columns: tuple[str, ...] = ()  # The columns that key=value folders give, because the records lack them.
    # Digests of the source and of its content, if the spec was saved from files that have no spec of their own.
    pin: tuple[str, ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        inferred = f", inferred from a {self.inferred}" if self.inferred else ""
        rows = "" if self.rows is None else f"{self.rows:,} rows, "
        return f"<Spec of {len(self.schema):,} columns, {rows}{len(self.shards):,} shards{inferred}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).copy().items() if name != "plan"}

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.schema, self.layout)

    def folded(self, shapes: Shapes) -> "Spec":
        """Returns the spec with the lists that `shapes` adds to its leaves."""
        if not shapes:
            return self
        plan, profile = fold_plan(self.plan, self.profile, shapes)
        return replace(self, schema=plan.schema, layout=plan.layout, profile=profile)

    def shape(self, node: Node) -> tuple[int | None, ...]:
        """Returns the length of each list above a node, or None where the length varies."""
        return tuple(self.profile.lengths[self.plan.nodes[index].id] for index in node.lists)

    def view(self, columns: Sequence[str] | None = None, *, narrow: bool = False, keep: Container[str] = ()) -> "Spec":
        """Returns the spec of only `columns`. With `narrow`, doubles and decimals become float32, unless in `keep`."""
        schema = self.schema if columns is None else schemas.select(self.schema, columns)
        schema = schemas.narrow(schema, keep) if narrow else schema
        if schema.equals(self.schema):
            return self
        return replace(self, schema=schema, profile=self.profile.finalized(make_plan(schema, self.layout)))

    def with_types(self, types: leaf_types.LeafTypes) -> "Spec":
        """Returns the spec that reads the same records, and casts the named leaves to `types`."""
        stored = self.without_casts()
        if lists := {name: type_ for name, type_ in types.items() if type_.num_fields}:
            plan, profile = read_as_numbers(stored.plan, stored.profile, lists)
            stored = replace(stored, schema=plan.schema, layout=plan.layout, profile=profile)
        types = {cast.name: cast.chosen for cast in self.casts} | dict(types)
        types = {name: type_ for name, type_ in types.items() if name not in lists}
        schema = leaf_types.with_types(stored.schema, types)
        if schema.equals(stored.schema):
            return stored
        casts = []
        for leaf in stored.plan.leaves:
            # Another tool's key has the null type if its sample had no values. Later records may have some.
            is_unknown = self.layout.foreign and leaf.arrow == pa.null()
            if types.get(leaf.name, leaf.arrow) != leaf.arrow and not is_unknown:
                casts.append(Cast(leaf.name, leaf.arrow, types[leaf.name]))
        profile = stored.profile.finalized(make_plan(schema, self.layout))
        return replace(stored, schema=schema, profile=profile, casts=tuple(casts))

    def as_stored(self) -> "Spec":
        """Returns the spec with the keys, lists and types that the records have."""
        return self.without_folder_columns().without_casts().without_placements()

    def without_folder_columns(self) -> "Spec":
        if not self.folder_columns:
            return self
        names = [name for name in self.schema.names if name not in self.folder_columns]
        if not names:
            raise Error(f"records do not have {', '.join(self.schema.names)}, which comes from the names of folders")
        return replace(self.view(names), folder_columns=())

    def without_placements(self) -> "Spec":
        """Returns the spec with the keys and the flat lists that the records have."""
        if not self.plan.placements:
            return self
        plan, profile = stored_form(self.plan, self.profile)
        return replace(self, schema=plan.schema, layout=plan.layout, profile=profile)

    def without_casts(self) -> "Spec":
        """Returns the spec with the types that the records have, before any cast."""
        if not self.casts:
            return self
        stored_types = {cast.name: cast.stored for cast in self.casts}
        return replace(self, schema=leaf_types.with_types(self.schema, stored_types), casts=())

    def to_json(self) -> str:
        """Returns the text of `_spec.json`."""
        stored = self.as_stored()
        optional = {
            "inferred": self.inferred,
            "foreign": self.layout.foreign,
            "sequence": self.layout.sequence,
            "partition_by": self.partition_by,
            "folder_columns": [name for name in self.folder_columns if name in self.plan.by_name],
            "pin": self.pin,
            "split": self.split,
            "split_rule": self.split_rule,
            "appends": self.appends,
            "placements": as_json.write(self.plan),
            "stored_types": {cast.name: str(cast.stored) for cast in self.casts if cast.name in self.plan.by_name},
        }
        document = {
            "format_version": FORMAT_VERSION,
            "rows": self.rows,
            "record": "example" if self.layout.example else "sequence-example",
            "doubles": self.doubles,
            **{name: value for name, value in optional.items() if value},
            "columns": columns_json.write(self.plan, self.profile),
            "features": parse_features(stored.plan, stored.profile),
            "shards": [{"path": shard.path, "rows": shard.rows, "bytes": shard.bytes} for shard in self.shards],
        }
        return json.dumps(document, indent=2, ensure_ascii=False) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Spec":
        """Parses the text that `to_json` wrote. Nothing in the text is executed."""
        try:
            return _parse_spec(json.loads(text))
        except KeyError as error:
            raise Error(f"this is not a valid spec: it lacks or misnames {error}") from None
        except (ValueError, TypeError, IndexError, AttributeError, OverflowError, RecursionError, OSError) as error:
            raise Error(f"this is not a valid spec: {error}") from None


def _parse_spec(document: dict[str, Any]) -> Spec:
    version = _parse_count(document["format_version"], minimum=1)
    if version > FORMAT_VERSION:
        raise Error(
            f"it has format version {version}, and this seqrecords reads up to {FORMAT_VERSION}; upgrade seqrecords"
        )
    schema, profile = columns_json.read(document["columns"])
    example = {"example": True, "sequence-example": False}[document["record"]]
    if document["doubles"] not in ("exact", "float32"):
        raise ValueError(f"doubles is {document['doubles']!r}")
    placements = as_json.read(document.get("placements", []))
    layout = Layout(example, _parse_names(document, "sequence"), bool(document.get("foreign")), placements)
    shards = tuple(_parse_shard(entry) for entry in document["shards"])
    rows = None if document["rows"] is None else _parse_count(document["rows"])
    if shards and rows != sum(shard.rows for shard in shards):
        raise ValueError("its shards' rows do not add up to its own")
    if len({shard.path for shard in shards}) < len(shards):
        raise ValueError("it lists a shard twice")
    plan = make_plan(schema, layout)
    spec = Spec(
        schema=schema,
        layout=layout,
        profile=profile.finalized(plan),
        rows=rows,
        shards=shards,
        doubles=document["doubles"],
        partition_by=_parse_names(document, "partition_by"),
        split=document.get("split"),
        appends=_parse_names(document, "appends"),
        inferred=document.get("inferred"),
        folder_columns=_parse_names(document, "folder_columns"),
        pin=_parse_names(document, "pin"),
        split_rule=document.get("split_rule"),
        casts=_parse_casts(document.get("stored_types", {}), schema),
    )
    spec.as_stored()  # This checks the placements.
    return spec


def _parse_casts(stored_types: dict[str, str], schema: pa.Schema) -> tuple[Cast, ...]:
    chosen = leaf_types.types_of(schema) if stored_types else {}
    return tuple(Cast(name, leaf_types.parse_type(text), chosen[name]) for name, text in stored_types.items())


def _parse_shard(entry: dict[str, Any]) -> Shard:
    return Shard(_parse_shard_path(entry["path"]), _parse_count(entry["rows"]), _parse_count(entry["bytes"]))


def _parse_names(document: dict[str, Any], key: str) -> tuple[str, ...]:
    names = document.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} is not a list of strings")
    return tuple(names)


def _parse_count(value: Any, minimum: int = 0) -> int:
    if type(value) is not int or not minimum <= value < 2**63:
        raise ValueError(f"{value!r} stands where a count belongs")
    return value


def _parse_shard_path(path: str) -> str:
    """Returns the path, after checking that it stays inside the dataset's folder."""
    if {"", ".", ".."} & set(path.split("/")) or "\\" in path or "\0" in path:
        raise Error(f"the shard path {path!r} leaves the dataset's folder")
    return path

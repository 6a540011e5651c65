"""A spec for other tools' records, from what they hold."""

from dataclasses import dataclass, field

import pyarrow as pa

from seqcodecs import _native
from seqcodecs.errors import Error, RowError
from seqcodecs.plan import MAX_LEAVES, Kind, Layout, make_plan
from seqcodecs.profile import Profile
from seqcodecs.spec import Spec
from seqcodecs.wire.records import Records

_TYPES = {Kind.BYTES: pa.binary(), Kind.FLOAT: pa.float32(), Kind.INT: pa.int64()}
_LISTS = {Kind.BYTES: "a BytesList", Kind.FLOAT: "a FloatList", Kind.INT: "an Int64List"}
_NO_KIND = 1


@dataclass
class KeyStats:
    """What was seen under one key."""

    in_feature_lists: bool
    kinds: int = 0  # One bit for each Kind, and bit 0 for a Feature with none.
    rows: int = 0
    bytes: int = 0
    steps: set[int] = field(default_factory=set)  # The least and most of each run of records.
    values: set[int] = field(default_factory=set)

    def found_kinds(self) -> list[Kind]:
        return [kind for kind in Kind if self.kinds >> kind & 1]


class Survey:
    """Grows as it sees records."""

    def __init__(self) -> None:
        self.rows = 0
        self.keys: dict[str, KeyStats] = {}

    def observe(self, records: Records) -> None:
        try:
            found = _native.survey(records.addresses, records.lengths)
        except _native.Fault as fault:
            raise RowError(fault.args[2], None, fault.args[0]) from None
        self.rows += len(records)
        for name, in_feature_lists, kinds, rows, size, steps, values in found:
            key = name.decode(errors="replace")
            # A message that wraps Examples can pass for one whose keys are their entries, and whose Features are empty.
            if key.encode() != name or (key.startswith("\n") and kinds <= _NO_KIND):
                raise Error("the records are neither tf.train.Example nor tf.train.SequenceExample: a key is not text")
            seen = self.keys.setdefault(key, KeyStats(in_feature_lists))
            seen.kinds |= kinds
            seen.rows += rows
            seen.bytes += size
            seen.steps.update(steps if steps[1] >= 0 else ())
            seen.values.update(values if values[1] >= 0 else ())
            if seen.in_feature_lists != in_feature_lists:
                raise Error(
                    f"the key {key!r} is both in context and in feature_lists, and a table has one column of a name"
                )
            if len(kinds_seen := seen.found_kinds()) > 1:
                raise Error(f"the key {key!r} holds both {_LISTS[kinds_seen[0]]} and {_LISTS[kinds_seen[1]]}")
        if len(self.keys) > MAX_LEAVES:
            raise Error(f"the records have more keys than the limit of {MAX_LEAVES:,}")

    def spec(self, how: str) -> Spec:
        """One value everywhere is a scalar, other counts are a list, and a feature list is a list of lists."""
        fields, profile = [], Profile()
        for name, seen in sorted(self.keys.items()):
            type_ = next((_TYPES[kind] for kind in seen.found_kinds()), pa.null())
            if seen.rows < self.rows:
                profile.nulls.add((name, 0))
            if seen.in_feature_lists or seen.values - {1}:
                type_ = pa.list_(type_)
                profile.lengths[name, int(seen.in_feature_lists)] = _only(seen.values)
            if seen.in_feature_lists:
                type_ = pa.list_(type_)
                profile.lengths[name, 0] = _only(seen.steps)
                profile.nulls |= {(name, 1)} if seen.kinds & _NO_KIND else set()
            fields.append(pa.field(name, type_))
        schema = pa.schema(fields)
        layout = Layout(example=not any(seen.in_feature_lists for seen in self.keys.values()), foreign=True)
        return Spec(schema, layout, profile.finalized(make_plan(schema, layout)), inferred=how)


def _only(lengths: set[int]) -> int | None:
    return (min(lengths) or None) if len(lengths) == 1 else None

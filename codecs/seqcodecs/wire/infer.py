"""Infers a spec from the content of records that other tools wrote."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from seqcodecs import _native
from seqcodecs.errors import Error, RowError
from seqcodecs.plan import MAX_LEAVES, Kind, Layout, make_plan
from seqcodecs.profile import Profile
from seqcodecs.spec import Spec
from seqcodecs.wire.records import Records

_ARROW_TYPES = {Kind.BYTES: pa.binary(), Kind.FLOAT: pa.float32(), Kind.INT: pa.int64()}
_KIND_NAMES = {Kind.BYTES: "a BytesList", Kind.FLOAT: "a FloatList", Kind.INT: "an Int64List"}
_NO_KIND = 1  # The bit in `KeyStats.kinds` for a Feature that has no kind.
_MAX_IGNORED_NAMES = 10_000
_LEAVE_OUT = "; to read the other keys, name them in columns="


@dataclass
class KeyStats:
    """The statistics of one key."""

    in_feature_lists: bool
    kinds: int = 0  # One bit for each Kind that was seen, and bit 0 for a Feature that has no kind.
    rows: int = 0  # The number of records that have the key.
    bytes: int = 0
    # Each call of `observe` adds its minimum and maximum to these sets, which is enough to detect a fixed length.
    time_step_counts: set[int] = field(default_factory=set)  # Time steps in a FeatureList.
    value_counts: set[int] = field(default_factory=set)  # Values in a Feature.

    def seen_kinds(self) -> list[Kind]:
        return [kind for kind in Kind if self.kinds & (1 << kind)]


class Survey:
    """Collects statistics about the keys of records, and infers a spec from them.

    A key for which `is_wanted` is false may hold anything. Only its name is kept.
    """

    def __init__(self, is_wanted: Callable[[str], bool] | None = None) -> None:
        self.rows = 0
        self.keys: dict[str, KeyStats] = {}
        self.ignored: set[str] = set()
        self._is_wanted = is_wanted
        self._has_feature_lists = False

    def observe(self, records: Records) -> list[str]:
        """Returns the keys that these records have."""
        try:
            results = _native.survey(records.addresses, records.lengths)
        except _native.Fault as fault:
            cause, _, row, _ = fault.args
            raise RowError(row, None, cause) from None
        self.rows += len(records)
        for name, in_feature_lists, kinds, rows, size, (min_steps, max_steps), (min_values, max_values) in results:
            key = name.decode(errors="replace")
            # A message that wraps Examples can also be parsed as an Example. Each key is then a serialized map entry,
            # which starts with the byte "\n", and its Feature is empty.
            if key.encode() != name or (key.startswith("\n") and kinds <= _NO_KIND):
                raise Error("the records are neither tf.train.Example nor tf.train.SequenceExample: a key is not text")
            self._has_feature_lists |= in_feature_lists
            if self._is_wanted and not self._is_wanted(key):
                if len(self.ignored) < _MAX_IGNORED_NAMES:
                    self.ignored.add(key)
                continue
            stats = self.keys.setdefault(key, KeyStats(in_feature_lists))
            stats.kinds |= kinds
            stats.rows += rows
            stats.bytes += size
            # A maximum is -1 if there was nothing to count.
            if max_steps >= 0:
                stats.time_step_counts.update((min_steps, max_steps))
            if max_values >= 0:
                stats.value_counts.update((min_values, max_values))
            if stats.in_feature_lists != in_feature_lists:
                raise Error(
                    f"the key {key!r} is both in context and in feature_lists, and a table has one column of a name"
                    f"{_LEAVE_OUT}"
                )
            seen_kinds = stats.seen_kinds()
            if len(seen_kinds) > 1:
                first, second = (_KIND_NAMES[kind] for kind in seen_kinds[:2])
                flag = shlex.quote(f"{key}={'binary' if Kind.BYTES in seen_kinds else 'double'}")
                advice = f"; if each file has only one of them, cast it with types, as in --types {flag}"
                raise Error(f"the key {key!r} holds both {first} and {second}{_LEAVE_OUT}{advice}")
        if len(self.keys) > MAX_LEAVES:
            raise Error(f"the records have more keys than the limit of {MAX_LEAVES:,}")
        return [name.decode() for name, *_ in results]

    def forget_kinds(self, keys: Iterable[str]) -> None:
        """Allows these keys to have another kind in the records that follow."""
        for key in keys:
            if key in self.keys:
                self.keys[key].kinds &= _NO_KIND

    def spec(self, inferred: str) -> Spec:
        """Returns the spec of the observed records. `inferred` is "sample" or "scan"."""
        fields, profile = self.columns()
        schema = pa.schema(fields)
        layout = Layout(example=not self._has_feature_lists, foreign=True)
        return Spec(schema, layout, profile.finalized(make_plan(schema, layout)), inferred=inferred)

    def columns(self) -> tuple[list[pa.Field], Profile]:
        """Returns a column for each key, sorted by name. An ignored key has the null type.

        A context key is a scalar if it always has one value, and otherwise a list. A FeatureList is a list of lists.
        """
        fields = [pa.field(name, pa.null()) for name in self.ignored]
        profile = Profile()
        for name, stats in self.keys.items():
            kinds = stats.seen_kinds()
            type_ = _ARROW_TYPES[kinds[0]] if kinds else pa.null()
            if stats.rows < self.rows:
                profile.nulls.add((name, 0))
            if stats.in_feature_lists:
                type_ = pa.list_(pa.list_(type_))
                profile.lengths[name, 1] = _fixed_length(stats.value_counts)
                profile.lengths[name, 0] = _fixed_length(stats.time_step_counts)
                if stats.kinds & _NO_KIND:
                    profile.nulls.add((name, 1))
            elif any(count != 1 for count in stats.value_counts):
                type_ = pa.list_(type_)
                profile.lengths[name, 0] = _fixed_length(stats.value_counts)
            fields.append(pa.field(name, type_))
        return sorted(fields, key=lambda column: column.name), profile


def stored_types(records: Records) -> dict[str, pa.DataType]:
    """Returns the type of the values of each key that has exactly one kind in these records."""
    try:
        results = _native.survey(records.addresses, records.lengths)
    except _native.Fault:  # Decoding reports it.
        return {}
    types = {1 << kind: type_ for kind, type_ in _ARROW_TYPES.items()}
    kinds_by_key = {name.decode(errors="replace"): kinds & ~_NO_KIND for name, _, kinds, *_ in results}
    return {key: types[kinds] for key, kinds in kinds_by_key.items() if kinds in types}


def _fixed_length(lengths: set[int]) -> int | None:
    """Returns the length that all lists have. Returns None if the lengths vary, or if all lists are empty."""
    if len(lengths) != 1:
        return None
    (length,) = lengths
    return length or None

"""Checks what a user asks to fit, against the spec of the data and the preprocessor that is extended."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from seqcodecs import Error, Preprocessor, Spec
from seqcodecs.errors import UsageError, require_int
from seqcodecs.plan import Node, Plan, Type
from seqcodecs.preprocess.figures import VALUE_TYPES, Vocabulary
from seqcodecs.preprocess.matching import match
from seqcodecs.schema import arrow_types


@dataclass(frozen=True)
class Request:
    vocabularies: tuple[tuple[tuple[str, ...], int | None], ...]  # The leaves of each, and its cap.
    standardize: tuple[str, ...]

    @property
    def leaves(self) -> list[str]:
        return [name for names, _ in self.vocabularies for name in names] + list(self.standardize)


@dataclass(frozen=True)
class VocabularyGoal:
    counted: tuple[str, ...]  # The leaves that the user named.
    cap: int | None
    start: Vocabulary  # It has the leaves and the kind of the result, and the values that keep their ids.


def parse_request(vocabulary: Any, standardize: Any) -> Request:
    """Checks the arguments of `fit_preprocessor`. Instead of a mapping, `vocabulary` may be only its keys."""
    if isinstance(vocabulary, Mapping):
        pairs = list(vocabulary.items())
    else:
        pairs = [(names, None) for names in _as_list(vocabulary)]
    return make_request(pairs, standardize)


def make_request(vocabularies: Iterable[tuple[Any, Any]], standardize: Any) -> Request:
    parsed = []
    for key, cap in vocabularies:
        names = _parse_names("vocabulary", key)
        if not names:
            raise UsageError("a vocabulary needs at least one column")
        parsed.append((names, None if cap is None else require_int(f"the cap of {','.join(names)}", cap, 1)))
    request = Request(tuple(parsed), _parse_names("standardize", standardize))
    if not request.leaves:
        raise UsageError("name at least one column, for a vocabulary or to standardize")
    for name, count in Counter(request.leaves).items():
        if count > 1:
            raise UsageError(f"column {name} is named twice; it can have one vocabulary, or be standardized")
    return request


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, set | frozenset):  # Its order differs between runs, and would show in the file.
        return sorted(value, key=repr)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _parse_names(argument: str, value: Any) -> tuple[str, ...]:
    names = tuple(_as_list(value))
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{argument} takes names of columns, not {value!r}")
    return names


def find_leaf(plan: Plan, name: str) -> Node:
    node = plan.nodes_named(name)[-1]
    if not node.is_leaf:
        fields = ", ".join(child.name for child in plan.subtree(node) if child.is_leaf)
        raise UsageError(f"column {name} has fields; name one of {fields}")
    return node


def plan_vocabularies(request: Request, plan: Plan, old: Preprocessor) -> list[VocabularyGoal]:
    goals: list[VocabularyGoal] = []
    for names, cap in request.vocabularies:
        subject = ",".join(names)
        if standardized := [scaling.leaf for scaling in old.scalings if scaling.leaf in names]:
            raise UsageError(f"column {standardized[0]} is standardized in the preprocessor to extend")
        earlier = [vocabulary for vocabulary in old.vocabularies if set(vocabulary.leaves) & set(names)]
        if len(earlier) > 1:
            raise UsageError(f"{subject} cannot share ids, because the preprocessor to extend has separate ones")
        leaves = [find_leaf(plan, name) for name in names]
        kind = _common_kind(leaves, earlier[0] if earlier else None)
        if not earlier:
            goals.append(VocabularyGoal(names, cap, Vocabulary(names, kind, pa.array([], VALUE_TYPES[kind]))))
            continue
        (vocabulary,) = earlier
        if any(vocabulary.leaves[0] in goal.start.leaves for goal in goals):
            raise UsageError(
                f"{','.join(vocabulary.leaves)} share ids in the preprocessor to extend; name them together"
            )
        all_names = tuple(dict.fromkeys([*vocabulary.leaves, *names]))
        goals.append(VocabularyGoal(names, cap, Vocabulary(all_names, kind, vocabulary.values)))
    return goals


def _common_kind(leaves: list[Node], earlier: Vocabulary | None) -> str:
    """Returns the kind of vocabulary that holds the values of all leaves. An earlier one keeps its type of values."""
    fitting = [_fitting_kinds(leaf) for leaf in leaves]
    described = [f"{leaf.name} is {leaf.arrow}" for leaf in leaves]
    if earlier:
        fitting.append({"string", "binary"} if earlier.kind == "string" else {earlier.kind})
        described.append(f"the vocabulary to extend is {earlier.kind}")
    common = set.intersection(*fitting)
    if not common:
        raise Error(f"no vocabulary holds all these types: {', '.join(described)}")
    return next(kind for kind in VALUE_TYPES if kind in common)


def _fitting_kinds(leaf: Node) -> set[str]:
    if leaf.type is Type.BYTES:
        return {"string", "binary"} if leaf.arrow in arrow_types.STRINGS else {"binary"}
    if pa.types.is_signed_integer(leaf.arrow):
        return {"int64"}
    if pa.types.is_unsigned_integer(leaf.arrow):
        return {"uint64"} if leaf.arrow == pa.uint64() else {"int64", "uint64"}
    raise Error(f"column {leaf.name} is {leaf.arrow}, and a vocabulary needs strings, binary values or integers")


def plan_scalings(request: Request, spec: Spec, old: Preprocessor) -> dict[str, int | None]:
    """Returns the width of each leaf that needs figures. A leaf that has them in `old` is only checked."""
    widths = {}
    earlier = {scaling.leaf: scaling for scaling in old.scalings}
    for name in request.standardize:
        if any(name in vocabulary.leaves for vocabulary in old.vocabularies):
            raise UsageError(f"column {name} has a vocabulary in the preprocessor to extend")
        leaf = find_leaf(spec.plan, name)
        if not leaf.is_number and leaf.type is not Type.DECIMAL:
            raise Error(f"column {name} is {leaf.arrow}, and standardize needs integers, floats or decimals")
        if name not in earlier:
            widths[name] = spec.shape(leaf)[-1] if leaf.depth else None
        else:
            match(Preprocessor(scalings=(earlier[name],)), spec, None)
    return widths

"""The stock parse feature of each key, as plain data."""

from typing import Any

from seqcodecs.plan import Key, Kind, Plan, Role
from seqcodecs.profile import Profile

DTYPES = {Kind.BYTES: "string", Kind.FLOAT: "float32", Kind.INT: "int64"}


def parse_features(plan: Plan, profile: Profile) -> dict[str, dict[str, dict[str, Any]]]:
    """Under `context` and `sequence`: for each key that can occur, a `tf.io` class and what to give it."""
    features: dict[str, dict[str, dict[str, Any]]] = {"context": {}, "sequence": {}}
    for key in plan.keys:
        if key.role is not Role.NULLS or plan.nodes[key.node].id in profile.nulls:
            features["sequence" if key.in_feature_lists else "context"][key.name] = _feature(key, plan, profile)
    return features


def _feature(key: Key, plan: Plan, profile: Profile) -> dict[str, Any]:
    ragged: dict[str, Any] = {"class": "RaggedFeature", "dtype": DTYPES[key.kind]}
    if key.role is not Role.VALUES:
        return ragged
    node = plan.nodes[key.node]
    lists = [plan.nodes[index].id for index in node.lists]
    shape = [profile.lengths[place] for place in lists[key.in_feature_lists :]]
    # Where a Feature is left out for a null, a default would turn that null into a zero.
    absent = not shape and node.id in profile.nulls and (not key.in_feature_lists or plan.layout.foreign)
    if None in shape or absent:
        partitions = [f"{node.name}#len{level}" for level in range(1 + key.in_feature_lists, node.depth)]
        return {**ragged, "row_lengths": partitions} if partitions else ragged
    if key.in_feature_lists:
        missing = lists[0] in profile.nulls
        return {"class": "FixedLenSequenceFeature", "dtype": DTYPES[key.kind], "shape": shape, "allow_missing": missing}
    return {"class": "FixedLenFeature", "dtype": DTYPES[key.kind], "shape": shape}

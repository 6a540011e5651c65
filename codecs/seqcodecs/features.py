"""Describes, as plain data, the `tf.io` feature with which standard TensorFlow parses each key."""

from typing import Any

from seqcodecs.plan import Key, Kind, Plan, Role
from seqcodecs.profile import Profile

DTYPES = {Kind.BYTES: "string", Kind.FLOAT: "float32", Kind.INT: "int64"}


def parse_features(plan: Plan, profile: Profile) -> dict[str, dict[str, dict[str, Any]]]:
    """Returns a `tf.io` class name and its arguments for each key that can occur, under `context` or `sequence`."""
    features: dict[str, dict[str, dict[str, Any]]] = {"context": {}, "sequence": {}}
    for key in plan.keys:
        if key.role is not Role.NULLS or plan.nodes[key.node].id in profile.nulls:
            section = "sequence" if key.in_feature_lists else "context"
            features[section][key.name] = _describe_feature(key, plan, profile)
    return features


def _describe_feature(key: Key, plan: Plan, profile: Profile) -> dict[str, Any]:
    dtype = DTYPES[key.kind]
    ragged: dict[str, Any] = {"class": "RaggedFeature", "dtype": dtype}
    if key.role is not Role.VALUES:
        return ragged
    node = plan.nodes[key.node]
    list_ids = [plan.nodes[index].id for index in node.lists]
    # In feature_lists, the outermost list is the FeatureList itself, so it is not part of a Feature's shape.
    first_depth = 1 if key.in_feature_lists else 0
    shape = [profile.lengths[list_id] for list_id in list_ids[first_depth:]]
    # A null may be stored as a missing Feature. A fixed-length feature would parse that as a zero, so it is ragged.
    may_be_absent = not shape and node.id in profile.nulls and (not key.in_feature_lists or plan.layout.foreign)
    if None in shape or may_be_absent:
        partitions = [f"{node.name}#len{level}" for level in range(first_depth + 1, node.depth)]
        return {**ragged, "row_lengths": partitions} if partitions else ragged
    if key.in_feature_lists:
        allow_missing = list_ids[0] in profile.nulls
        return {"class": "FixedLenSequenceFeature", "dtype": dtype, "shape": shape, "allow_missing": allow_missing}
    return {"class": "FixedLenFeature", "dtype": dtype, "shape": shape}

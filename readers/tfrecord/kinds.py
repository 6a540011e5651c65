"""Finds the casts that each file of another tool needs, if a key has one kind in some files and another in others."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from readers.tfrecord.infer import SAMPLE_FILES
from readers.tfrecord.shards import DamagePolicy, ShardFile, read_shard
from readers.threads import parallel_map
from seqcodecs import Spec
from seqcodecs.plan import Kind, Layout, make_plan
from seqcodecs.schema.leaf_types import LeafTypes
from seqcodecs.spec import Cast
from seqcodecs.wire.infer import stored_types


def specs_by_file(shards: Sequence[ShardFile], spec: Spec, types: LeafTypes, *, check_all: bool) -> list[Spec]:
    """Returns the spec of each file, or an empty list if `spec`, which has the user's `types`, describes them all.

    The first records of a file decide. Without `check_all`, the other files are read only if the sampled ones differ.
    """
    types = {name: type_ for name, type_ in types.items() if name in spec.plan.by_name and not type_.num_fields}
    if not types:
        return []
    usual_casts = {cast.name: cast for cast in spec.casts}
    types |= {cast.name: cast.chosen for cast in spec.casts}

    def casts_of(shard: ShardFile) -> tuple[Cast, ...]:
        casts = dict(usual_casts)
        for name, type_ in first_types(shard).items():
            if name in usual_casts and _kind(type_) == _kind(usual_casts[name].stored):
                continue
            if name in usual_casts or types.get(name, type_) != type_:
                casts[name] = Cast(name, type_, types[name])
        return tuple(casts.values())

    nonempty = [shard for shard in shards if shard.size]
    sampled = nonempty[:: -(-len(nonempty) // SAMPLE_FILES) or 1]
    if not check_all and set(parallel_map(casts_of, sampled)) <= {spec.casts}:
        return []
    casts_by_shard = parallel_map(casts_of, shards)
    specs = {casts: replace(spec, casts=casts) for casts in set(casts_by_shard)}
    return [] if set(specs) <= {spec.casts} else [specs[casts] for casts in casts_by_shard]


def _kind(type_: pa.DataType) -> Kind:
    return make_plan(pa.schema({"any": type_}), Layout(foreign=True)).keys[0].kind


def first_types(shard: ShardFile) -> dict[str, pa.DataType]:
    """Returns the type of each key in the first records of a file."""
    for read in read_shard(shard, DamagePolicy(skip=True)) if shard.size else ():
        if len(read.records):
            return stored_types(read.records)
    return {}

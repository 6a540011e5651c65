"""Infers a spec for TFRecord files written by other tools, from a sample of their records or from all of them."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from readers.tfrecord.shards import DamagePolicy, ShardFile, ShardRecords, read_shard
from seqcodecs import Error, Spec
from seqcodecs.schema.conflicts import refuse_case_conflicts
from seqcodecs.wire.infer import Survey, stored_types

SAMPLE_FILES = 32
SAMPLE_REMEDY = (
    "the spec was inferred from a sample. `seqrecords describe PATH --scan --format json` infers it from all records,"
    " and load(..., spec=...) takes the result"
)
_SAMPLE_BYTES = 16 << 20


def sample(shards: Sequence[ShardFile], damage: DamagePolicy, *, scan: bool) -> Iterator[ShardRecords]:
    """Yields all records if `scan` is true. Otherwise yields the first records of some evenly spaced files."""
    shards = [shard for shard in shards if shard.size]
    stride = 1 if scan else max(1, math.ceil(len(shards) / SAMPLE_FILES))
    found_records = False
    for first in range(stride):  # The loop repeats only while the sampled files have no records.
        sampled_shards = shards[first::stride]
        for shard in sampled_shards:
            for shard_records in read_shard(shard, damage):
                if len(shard_records.records):
                    found_records = True
                    yield shard_records
                bytes_read = shard_records.chunk.bytes_before + shard_records.chunk.frames.consumed_bytes
                if not scan and bytes_read >= _SAMPLE_BYTES // len(sampled_shards):
                    break
        if found_records:
            return


def survey_records(
    shards: Sequence[ShardFile],
    damage: DamagePolicy,
    *,
    scan: bool,
    is_wanted: Callable[[str], bool] | None,
    cast: Collection[str] = (),
) -> Survey:
    """Surveys a sample of the records, or all of them. A key in `cast` may have another kind in each file."""
    survey = Survey(is_wanted)
    keys_by_file: dict[str, set[str]] = {}
    # Sampling skips damage, and the later read reports it. So the result is the same wherever in a file the damage is.
    for shard_records in sample(shards, damage if scan else DamagePolicy(skip=True), scan=scan):
        with shard_records.locate_errors():
            if cast:
                survey.forget_kinds(key for key in stored_types(shard_records.records) if key in cast)
            keys = survey.observe(shard_records.records)
        keys_by_file.setdefault(str(shard_records.shard.location), set()).update(keys)
    refuse_case_conflicts(keys_by_file, list(survey.keys))
    return survey


def infer_spec(
    shards: Sequence[ShardFile],
    damage: DamagePolicy,
    *,
    scan: bool = False,
    columns: Collection[str] | None = None,
    cast: Collection[str] = (),
) -> Spec:
    """Returns the spec of the records. A key that is not among `columns` gets the null type, whatever it holds."""
    is_wanted = None if columns is None else set(columns).__contains__
    survey = survey_records(shards, damage, scan=scan, is_wanted=is_wanted, cast=cast)
    if not survey.keys and not survey.ignored:
        # Damage may be the reason that there are no keys. If so, this raises an error about the damage.
        for _ in sample(shards, DamagePolicy(), scan=False):
            pass
        raise Error(f"{shards[0].location}: no record has a key to infer a spec from; pass one with spec=")
    return replace(survey.spec("scan"), rows=survey.rows) if scan else survey.spec("sample")

"""Infers a spec for other tools' TFRecord files, from a sample of their records or from all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from readers.tfrecord.shards import DamagePolicy, ShardFile, ShardRecords, check_size, read_shard
from seqcodecs import Error, Spec
from seqcodecs.wire.infer import Survey

_SAMPLE_FILES = 32
_SAMPLE_BYTES = 16 << 20


def sample(shards: Sequence[ShardFile], damage: DamagePolicy, *, scan: bool) -> Iterator[ShardRecords]:
    """All records if `scan`, else the start of some files that are spread evenly over all."""
    shards = [shard for shard in shards if shard.size]
    step = 1 if scan else max(1, -(-len(shards) // _SAMPLE_FILES))
    found = False
    for first in range(step):  # More than once only while the files turn out to be empty.
        for shard in (chosen := shards[first::step]):
            check_size(shard, damage)
            for read in read_shard(shard, damage):
                if len(read.records):
                    found = True
                    yield read
                if not scan and read.chunk.first + read.chunk.frames.consumed >= _SAMPLE_BYTES // len(chosen):
                    break
        if found:
            return


def infer_spec(shards: Sequence[ShardFile], damage: DamagePolicy, *, scan: bool = False) -> Spec:
    seen = Survey()
    # A sample leaves damage for the reading to find, so that it makes no difference where in a file that lies.
    for read in sample(shards, damage if scan else DamagePolicy(skip=True), scan=scan):
        with read.locate_errors():
            seen.observe(read.records)
    if not seen.keys:
        for _ in sample(shards, DamagePolicy(), scan=False):  # Damage may be why.
            pass
        raise Error(f"{shards[0].location}: no record has a key to infer a spec from; pass one with spec=")
    return replace(seen.spec("scan"), rows=seen.rows) if scan else seen.spec("sample")

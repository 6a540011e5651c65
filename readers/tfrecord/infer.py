"""Infers a spec for other tools' TFRecord files, from a sample of their records or from all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from readers.tfrecord.shards import DamagePolicy, ShardFile, check_size, stream
from seqcodecs import Error, Spec
from seqcodecs.columns import Array
from seqcodecs.errors import RowError
from seqcodecs.wire.infer import Survey
from seqcodecs.wire.records import Records

_SAMPLE_FILES = 32
_SAMPLE_BYTES = 16 << 20


@dataclass(frozen=True)
class Piece:
    """Some sound records of one file."""

    shard: ShardFile
    records: Records
    numbers: Array  # Their positions in the file.

    @contextmanager
    def placing(self) -> Iterator[None]:
        """Gives an error about the records its file and position."""
        try:
            yield
        except RowError as error:
            raise error.at(f"{self.shard.location}, record {self.numbers[error.row]}") from None
        except Error as error:
            raise Error(f"{self.shard.location}: {error}") from None


def pieces_of(shard: ShardFile, damage: DamagePolicy, most: int | None = None) -> Iterator[Piece]:
    """From the file's start, to its end or to about `most` bytes of records. It needs no index."""
    before = 0
    check_size(shard, damage)
    for chunk in stream(shard, damage):
        records = chunk.records()
        (valid,) = (records.lengths >= 0).nonzero()
        if len(valid):
            yield Piece(shard, records[valid], before + valid)
        before += len(records)
        if most is not None and chunk.first + chunk.frames.consumed >= most:
            return


def sample(shards: Sequence[ShardFile], damage: DamagePolicy, *, scan: bool) -> Iterator[Piece]:
    """All records if `scan`, else the start of some files that are spread evenly over all."""
    shards = [shard for shard in shards if shard.size]
    step = 1 if scan else max(1, -(-len(shards) // _SAMPLE_FILES))
    found = False
    for first in range(step):  # More than once only while the files turn out to be empty.
        for shard in (chosen := shards[first::step]):
            for piece in pieces_of(shard, damage, None if scan else _SAMPLE_BYTES // len(chosen)):
                found = True
                yield piece
        if found:
            return


def infer_spec(shards: Sequence[ShardFile], damage: DamagePolicy, *, scan: bool = False) -> Spec:
    seen = Survey()
    # A sample leaves damage for the reading to find, so that it makes no difference where in a file that lies.
    for piece in sample(shards, damage if scan else DamagePolicy(skip=True), scan=scan):
        with piece.placing():
            seen.observe(piece.records)
    if not seen.keys:
        for _ in sample(shards, DamagePolicy(), scan=False):  # Damage may be why.
            pass
        raise Error(f"{shards[0].location}: no record has a key to infer a spec from; pass one with spec=")
    return replace(seen.spec("scan"), rows=seen.rows) if scan else seen.spec("sample")

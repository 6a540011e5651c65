"""What every task of a conversion is told, and what each reports back."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property

import pyarrow as pa

from readers.storage import layout
from readers.storage.locations import Location
from readers.udf.function import Function
from seqcodecs import columns_json
from seqcodecs.plan import Plan, make_plan
from seqcodecs.profile import Profile
from seqcodecs.spec import Shard

from .contract import Contract
from .options import Options


@dataclass(frozen=True)
class Job:
    """Small and picklable: it does not grow with the input or with what the output already holds."""

    output: Location
    options: Options
    contract: Contract
    source_schema: pa.Schema  # Of the rows before any transform.
    transform: Function | None
    written_schema: pa.Schema  # Of the rows after it.
    fingerprint: str  # The same for a run that may take over this one's finished work.
    first_number: int = 0  # Of the shards, after those that are kept.

    @cached_property
    def source_plan(self) -> Plan:
        return make_plan(self.source_schema)

    @property
    def work(self) -> Location:
        return self.output / layout.WORK / self.fingerprint

    def folder_of(self, split: str) -> Location:
        return self.output / split if split else self.output


@dataclass
class Receipt:
    """The outcome of one part of the input, or the sum of several."""

    number: int = 0
    shards: list[tuple[str, Shard]] = field(default_factory=list)  # Each with its split, or "".
    rows_read: int = 0
    rows_kept: int = 0  # By the transform.
    record_bytes: int = 0  # Before compression.
    exact_bytes: int = 0
    digest: int = 0  # Of the records, in whatever order and shards.
    profile: Profile = field(default_factory=Profile)

    def to_json(self) -> str:
        profile = {
            "lengths": list(self.profile.lengths.items()),
            "nulls": list(self.profile.nulls),
            "categories": [(place, columns_json.write_categories(v)) for place, v in self.profile.categories.items()],
        }
        return json.dumps(vars(self) | {"shards": [(split, asdict(s)) for split, s in self.shards], "profile": profile})

    @classmethod
    def from_json(cls, text: bytes, plan: Plan) -> "Receipt":
        fields = json.loads(text)
        stored = fields["profile"]
        profile = Profile(
            {(name, depth): length for (name, depth), length in stored["lengths"]},
            {(name, depth) for name, depth in stored["nulls"]},
            {(n, d): columns_json.read_categories(v, plan.named(n)[-1].arrow) for (n, d), v in stored["categories"]},
        )
        return cls(**fields | {"shards": [(split, Shard(**s)) for split, s in fields["shards"]], "profile": profile})


def sum_receipts(receipts: Iterable[Receipt]) -> Receipt:
    """With the shards in the order of the receipts' numbers."""
    result = Receipt()
    for receipt in sorted(receipts, key=lambda receipt: receipt.number):
        result.shards += receipt.shards
        result.rows_read += receipt.rows_read
        result.rows_kept += receipt.rows_kept
        result.record_bytes += receipt.record_bytes
        result.exact_bytes += receipt.exact_bytes
        result.digest = (result.digest + receipt.digest) % 2**64
        result.profile.merge(receipt.profile)
    return result

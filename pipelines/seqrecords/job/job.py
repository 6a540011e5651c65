"""The job that every task of a conversion receives, and the receipts that the tasks return."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property

import pyarrow as pa

from readers.storage import layout
from readers.storage.locations import Location
from readers.udf.function import Function
from seqcodecs import columns_json
from seqcodecs.columns import Array, mix_bits
from seqcodecs.plan import Plan
from seqcodecs.profile import Profile
from seqcodecs.spec import Shard
from seqrecords.job.contract import Contract
from seqrecords.job.misfits import input_plan
from seqrecords.job.options import Options


@dataclass(frozen=True)
class Job:
    """A conversion as its workers see it.

    It is pickled and sent to them, so its size must not grow with the input or with the existing output.
    """

    output: Location
    options: Options
    contract: Contract
    source_schema: pa.Schema  # The schema of the rows before the transform.
    transform: Function | None
    transformed_schema: pa.Schema  # The schema of the rows after the transform.
    written_schema: pa.Schema  # The same after --rename.
    write_id: str
    # These two are set when the write begins, and keep the names of its shards apart from those of all other writes.
    first_shard_number: int = 0
    shard_suffix: str = ""
    # The tasks of the local engine add the numbers of their bad rows here, so that the job can fail early.
    bad_row_counts: list[int] | None = None

    @cached_property
    def source_plan(self) -> Plan:
        return input_plan(self.source_schema, self.options)

    @property
    def work(self) -> Location:
        """The work folder, which has the receipts and other temporary files of this job."""
        return self.output / layout.WORK / self.write_id

    def folder_of(self, split: str) -> Location:
        return self.output / split


@dataclass
class Receipt:
    """The result of converting one part, or the sum of several results. The field names are stored as JSON keys."""

    number: int = 0  # The number of the part.
    shards: list[tuple[str, Shard]] = field(default_factory=list)  # (split, shard). Without splits, the split is "".
    rows_read: int = 0
    rows_kept: int = 0  # The rows that were encoded. A transform can make this differ from `rows_read`.
    record_bytes: int = 0  # The size of the records before compression.
    exact_bytes: int = 0  # The bytes that --doubles float32 would save.
    digest: int = 0  # A digest of the records, which does not depend on their order or their shards.
    profile: Profile = field(default_factory=Profile)
    # For each input file or table, the key=value/ folders that got rows of it. Without partitions, the folder is "".
    # If all its rows were set aside, it has no folders.
    partitions: dict[str, set[str]] = field(default_factory=dict)
    bad_rows: int = 0
    bad_row_files: list[str] = field(default_factory=list)  # They are relative to the folder of all work folders.
    first_bad_row: str = ""  # Where it is, and what is wrong with it.
    key_bins: int = 0  # Which ranges the hashes of the keys of --split-by are in, as `splits.bins_of` gives them.

    def add_to_digest(self, checksums: Array) -> None:
        self.digest = (self.digest + int(mix_bits(checksums).sum())) % 2**64

    def to_json(self) -> str:
        profile = {
            "lengths": list(self.profile.lengths.items()),
            "nulls": list(self.profile.nulls),
            "categories": [
                (node_id, columns_json.write_categories(values)) for node_id, values in self.profile.categories.items()
            ],
        }
        shards = [(split, asdict(shard)) for split, shard in self.shards]
        return json.dumps(vars(self) | {"shards": shards, "profile": profile}, default=sorted)

    @classmethod
    def from_json(cls, text: bytes, plan: Plan) -> "Receipt":
        fields = json.loads(text)
        profile = fields["profile"]
        # JSON has no tuples, so each node id comes back as a list.
        lengths = {(name, depth): length for (name, depth), length in profile["lengths"]}
        nulls = {(name, depth) for name, depth in profile["nulls"]}
        categories = {
            (name, depth): columns_json.read_categories(values, plan.nodes_named(name)[-1].arrow)
            for (name, depth), values in profile["categories"]
        }
        fields["profile"] = Profile(lengths, nulls, categories)
        fields["shards"] = [(split, Shard(**shard)) for split, shard in fields["shards"]]
        fields["partitions"] = {origin: set(folders) for origin, folders in fields["partitions"].items()}
        return cls(**fields)


def sum_receipts(receipts: Iterable[Receipt]) -> Receipt:
    """Returns the sum of the receipts, with the shards in the order of their parts."""
    total = Receipt()
    for receipt in sorted(receipts, key=lambda receipt: receipt.number):
        total.shards += receipt.shards
        total.rows_read += receipt.rows_read
        total.rows_kept += receipt.rows_kept
        total.record_bytes += receipt.record_bytes
        total.exact_bytes += receipt.exact_bytes
        total.digest = (total.digest + receipt.digest) % 2**64
        total.key_bins |= receipt.key_bins
        total.bad_rows += receipt.bad_rows
        total.bad_row_files += receipt.bad_row_files
        total.first_bad_row = total.first_bad_row or receipt.first_bad_row
        total.profile.merge(receipt.profile)
        for origin, folders in receipt.partitions.items():
            total.partitions.setdefault(origin, set()).update(folders)
    return total

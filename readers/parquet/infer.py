"""Finds the shapes and nulls of Parquet data: from some rows, and from those whose footers contradict them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from readers.parquet.footers import leaf_names, translate_parquet_errors
from readers.parquet.row_groups import RowGroupReader, RowRange
from readers.storage.listing import File
from readers.threads import parallel_map
from seqcodecs.arrow.flatten import flatten
from seqcodecs.plan import Node, NodeId, Plan, Type, make_plan
from seqcodecs.profile import Profile
from seqcodecs.wire.encoder import decoded_size

_SMALL_BYTES = 4 << 20  # Data that takes less in its files is read whole.
_SAMPLE_BYTES = 512 << 10  # Of each of the first, middle and last row groups.


@dataclass
class Sample:
    whole: bool
    profile: Profile = field(default_factory=Profile)
    empty: set[NodeId] = field(default_factory=set)  # The lists that were seen to be empty.
    row_bytes: float = 0  # In memory.

    def observe(self, batch: pa.RecordBatch, plan: Plan) -> None:
        columns = flatten(batch, plan)
        self.profile.observe(columns)
        for node, column in zip(plan.nodes, columns.nodes, strict=True):
            if node.type is Type.LIST and node.id not in self.empty and not np.diff(column.offsets).all():
                self.empty.add(node.id)


@dataclass(frozen=True)
class _Counts:
    """Of one leaf in one row group. Parquet counts a null or empty list above the leaf as one value, and as null."""

    values: int
    nulls: int


def sample(groups: Sequence[tuple[RowRange, int]], plan: Plan, exhaustive: bool) -> Sample:
    seen = Sample(whole=exhaustive or sum(size for _, size in groups) <= _SMALL_BYTES)
    reader = RowGroupReader(plan) if seen.whole else RowGroupReader(plan, batch_bytes=_SAMPLE_BYTES)
    total_rows = total_bytes = 0
    for at in range(len(groups)) if seen.whole else sorted({0, len(groups) // 2, len(groups) - 1}):
        before = total_bytes
        for batch in reader.read(groups[at][0]):
            seen.observe(batch, plan)
            total_rows, total_bytes = total_rows + len(batch), total_bytes + decoded_size(batch)
            if not seen.whole and total_bytes - before >= _SAMPLE_BYTES // 2:
                break
    seen.row_bytes = total_bytes / max(total_rows, 1)
    if not seen.whole:
        _consult_footers(seen, [run for run, _ in groups], plan)
    return seen


def _consult_footers(seen: Sample, groups: list[RowRange], plan: Plan) -> None:
    files = [(file, list(runs)) for file, runs in groupby(groups, lambda run: run.file)]
    for first in range(0, len(files), 64):
        for found in parallel_map(lambda item: _read_counts(*item, plan), files[first : first + 64]):
            for run, counts in found:
                doubted = {
                    leaf.column for leaf in plan.leaves if not _explains(seen, plan, leaf, counts[leaf.name], run.stop)
                }
                if doubted:
                    part = make_plan(pa.schema([column for column in plan.schema if column.name in doubted]))
                    for batch in RowGroupReader(part).read(run):
                        seen.observe(batch, part)


def _read_counts(file: File, runs: list[RowRange], plan: Plan) -> list[tuple[RowRange, dict[str, _Counts]]]:
    with translate_parquet_errors(file.location), file.location.open() as handle:
        parquet = pq.ParquetFile(handle)
    names = [name for column in parquet.schema_arrow for name in leaf_names(column, column.name)]
    indices, keys = {name: index for index, name in enumerate(names)}, dict(file.partition)
    found = []
    for run in runs:
        group, counts = parquet.metadata.row_group(run.groups.start), {}
        for leaf in plan.leaves:
            if leaf.name in indices:
                chunk = group.column(indices[leaf.name])
                counts[leaf.name] = _Counts(chunk.num_values, getattr(chunk.statistics, "null_count", None) or 0)
            elif f"{leaf.name}.type" in indices:  # An ML vector, whose size is not in the footer.
                counts[leaf.name] = _Counts(0, 0)
            else:
                counts[leaf.name] = _Counts(0, int(keys.get(leaf.name) is None))
        found.append((run, counts))
    return found


def _explains(seen: Sample, plan: Plan, leaf: Node, counts: _Counts, rows: int) -> bool:
    lists = [plan.nodes[index].id for index in leaf.lists]
    # Nulls above the leaf make it null too, or make a list empty.
    if counts.nulls and leaf.id not in seen.profile.nulls and (not counts.values or seen.empty.isdisjoint(lists)):
        return False
    lengths = [seen.profile.lengths.get(place) or 0 for place in lists]
    return not counts.values or not all(lengths) or counts.values == rows * math.prod(lengths)

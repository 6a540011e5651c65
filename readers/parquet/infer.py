"""Infers the shapes and nulls of Parquet data from a sample of its rows.

The sample also includes each row group whose counts in the footer contradict what was seen so far.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from readers.parquet.footers import ParquetFile, leaf_positions, reopen_footer
from readers.parquet.row_groups import RowGroupReader, RowRange
from readers.threads import parallel_map
from seqcodecs.arrow.dictionaries import LARGE_DICTIONARY_BYTES
from seqcodecs.arrow.flatten import flatten
from seqcodecs.errors import locate_rows
from seqcodecs.plan import Node, NodeId, Plan, Type
from seqcodecs.profile import Profile
from seqcodecs.wire.encoder import BATCH_BYTES, dictionary_bytes, estimate_record_bytes

_FULL_SCAN_BYTES = 4 << 20  # Data up to this size, according to its footers, is read completely.
_SAMPLE_BYTES = 512 << 10  # About this much is read from each of the first, middle and last row groups.
_MAX_COUNTED_DICTIONARY_BYTES = 8 << 20  # With a larger one, each batch has one row, and the sample takes hours.
_PREFETCH_BYTES = 16 << 20
_FILES_PER_ROUND = 64  # The footers of this many files are read before their counts are checked.


@dataclass
class Sample:
    """What was observed in the rows that were read."""

    complete: bool  # Whether all rows are read.
    profile: Profile = field(default_factory=Profile)
    empty_lists: set[NodeId] = field(default_factory=set)  # The list nodes in which an empty list was seen.
    row_bytes: float = 0  # The mean size of a row in memory.
    has_large_dictionaries: bool = False  # If so, `row_bytes` leaves them out.

    def observe(self, batch: pa.RecordBatch, plan: Plan) -> None:
        columns = flatten(batch, plan, for_profile=True)
        self.profile.observe(columns)
        for node, column in zip(plan.nodes, columns.nodes, strict=True):
            if node.type is Type.LIST and node.id not in self.empty_lists and not np.diff(column.offsets).all():
                self.empty_lists.add(node.id)


@dataclass(frozen=True)
class _Counts:
    """The footer's counts for one leaf in one row group.

    Parquet counts a null or empty list above the leaf as one value, and also as one null.
    """

    values: int
    nulls: int


def sample(groups: Sequence[tuple[RowRange, int]], plan: Plan, exhaustive: bool) -> Sample:
    """Samples row groups, each given with its size. Reads all rows if `exhaustive` is true or the data is small."""
    observed = _read_sample(groups, plan, exhaustive, LARGE_DICTIONARY_BYTES)
    if not observed.complete:
        _observe_contradicting_groups(observed, [row_group for row_group, _ in groups], plan)
    return observed


def row_bytes_with_dictionaries(groups: Sequence[tuple[RowRange, int]], plan: Plan) -> float:
    """Returns the size of a row if each batch of the sample counts its whole dictionaries."""
    return _read_sample(groups, plan, False, _MAX_COUNTED_DICTIONARY_BYTES).row_bytes


def _read_sample(
    groups: Sequence[tuple[RowRange, int]], plan: Plan, exhaustive: bool, max_dictionary_bytes: int
) -> Sample:
    observed = Sample(complete=exhaustive or sum(size for _, size in groups) <= _FULL_SCAN_BYTES)
    group_indices = range(len(groups)) if observed.complete else sorted({0, len(groups) // 2, len(groups) - 1})
    batch_bytes = BATCH_BYTES if observed.complete else _SAMPLE_BYTES
    reader = RowGroupReader(plan, batch_bytes=batch_bytes, is_sample=True, max_dictionary_bytes=max_dictionary_bytes)
    total_rows = total_bytes = 0
    for row_range, batches in reader.read_each((groups[index][0] for index in group_indices), _PREFETCH_BYTES):
        bytes_before, first_row = total_bytes, row_range.first_row
        for batch in batches:
            with locate_rows(row_range.file.location, first_row):
                observed.observe(batch, plan)
            first_row += len(batch)
            total_rows += len(batch)
            total_bytes += estimate_record_bytes(batch, max_dictionary_bytes)
            observed.has_large_dictionaries |= dictionary_bytes(batch) > max_dictionary_bytes
            if not observed.complete and total_bytes - bytes_before >= _SAMPLE_BYTES // 2:
                break
    observed.row_bytes = total_bytes / max(total_rows, 1)
    observed.has_large_dictionaries |= reader.skipped_dictionaries
    return observed


def _observe_contradicting_groups(observed: Sample, groups: list[RowRange], plan: Plan) -> None:
    """Adds to the sample the columns of each row group whose counts in the footer contradict the sample."""
    files = [(file, list(file_groups)) for file, file_groups in groupby(groups, lambda row_group: row_group.file)]
    for start in range(0, len(files), _FILES_PER_ROUND):
        round_files = files[start : start + _FILES_PER_ROUND]
        threads = round_files[0][0].location.max_requests
        for file_counts in parallel_map(lambda pair: _read_counts(*pair, plan), round_files, threads):
            for row_group, counts in file_counts:
                columns_to_read = {
                    leaf.column
                    for leaf in plan.leaves
                    if not _counts_match_sample(observed, plan, leaf, counts[leaf.name], row_group.stop)
                }
                if columns_to_read:
                    subplan = plan.with_schema(
                        pa.schema([column for column in plan.schema if column.name in columns_to_read])
                    )
                    # The byte ranges of the group are for all columns, so they are not fetched ahead.
                    for batch, _, _ in RowRange.read([replace(row_group, byte_ranges=())], subplan):
                        observed.observe(batch, subplan)


def _read_counts(file: ParquetFile, groups: list[RowRange], plan: Plan) -> list[tuple[RowRange, dict[str, _Counts]]]:
    """Returns each of the file's row groups with the counts of the plan's leaves, by leaf name."""
    with reopen_footer(file) as parquet:
        index_by_name = leaf_positions(parquet.schema_arrow)
    partition_values = dict(file.partition)
    file_counts = []
    for row_group in groups:
        group_metadata = parquet.metadata.row_group(row_group.groups.start)
        counts = {}
        for leaf in plan.leaves:
            if leaf.name in index_by_name:
                chunk = group_metadata.column(index_by_name[leaf.name])
                counts[leaf.name] = _Counts(chunk.num_values, getattr(chunk.statistics, "null_count", None) or 0)
            elif f"{leaf.name}.type" in index_by_name:  # This is a Spark ML vector, whose size is not in the footer.
                counts[leaf.name] = _Counts(values=0, nulls=0)
            else:  # The file does not have this leaf, so it is null unless a partition folder gives its value.
                is_null = partition_values.get(leaf.name) is None
                counts[leaf.name] = _Counts(values=0, nulls=int(is_null))
        file_counts.append((row_group, counts))
    return file_counts


def _counts_match_sample(observed: Sample, plan: Plan, leaf: Node, counts: _Counts, rows: int) -> bool:
    """Returns whether the nulls and list lengths that were seen so far can explain a leaf's counts in a row group."""
    list_ids = [plan.nodes[index].id for index in leaf.lists]
    # Parquet's null count includes null and empty lists. So the sample must have had a null leaf or an empty list.
    if counts.nulls and leaf.id not in observed.profile.nulls:
        explained_by_empty_list = counts.values and not observed.empty_lists.isdisjoint(list_ids)
        if not explained_by_empty_list:
            return False
    lengths = [observed.profile.lengths.get(list_id) or 0 for list_id in list_ids]
    if not counts.values or not all(lengths):  # The number of values is predictable only if all lengths are fixed.
        return True
    return counts.values == rows * math.prod(lengths)

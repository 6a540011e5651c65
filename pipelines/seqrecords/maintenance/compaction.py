"""Joins the small shards of each partition by copying their records."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from posixpath import basename, dirname

from readers.storage import layout
from readers.storage.locations import Location, PathLike
from readers.storage.snapshot import Snapshot, shards_by_path
from readers.tfrecord.shards import DamagePolicy, ShardFile, find_index
from readers.threads import cpu_count, parallel_map
from seqcodecs import Spec
from seqcodecs.spec import Shard
from seqrecords.commit import protocol
from seqrecords.commit.changes import Change, combine_splits, with_shards
from seqrecords.commit.protocol import Write
from seqrecords.job.options import Options, make_options
from seqrecords.maintenance.copying import compression_of, copy_shards, unless_removed
from seqrecords.maintenance.rewrite import open_write
from seqrecords.reporting import pluralize
from seqrecords.tasks.shard_set import DEFAULT_SHARD_BYTES

_MAX_WORKERS = 8  # Each one has a whole shard in a temporary file.


@dataclass(frozen=True)
class _Group:
    """Shards that become one shard."""

    split: str
    shards: tuple[Shard, ...]


def compact_shards(
    path: PathLike,
    *,
    shard_size: int | str | None = None,
    keep: timedelta | str | int | None = None,
    note: str | None = None,
) -> Spec:
    """Joins the small shards of each partition and split, in one commit. Returns the new spec.

    Args:
        path: The dataset's folder or URL.
        shard_size: The maximum size of a joined shard before compression. The default is 256 MB. A shard of at least
            half that size stays as it is.
        keep: From now on, replaced shards stay readable for this long, such as "7d". 0 removes those that are kept.
        note: A text for the dataset's history.
    """
    return compact(path, make_options({"shard_size": shard_size, "keep": keep, "note": note, "quiet": True}))


def compact(path: PathLike, options: Options) -> Spec:
    max_bytes = options.shard_size or DEFAULT_SHARD_BYTES
    write, specs = open_write(path, f"compact --shard-size {max_bytes}", options)
    output = write.output
    with protocol.before_writing():
        groups = [
            _Group(split, shards)
            for split, spec in specs.items()
            for shards in _group_shards(write, split, spec, max_bytes)
            if len(shards) > 1
        ]
    if groups:
        with protocol.under_lease(write, resumable=False) as write:
            workers = min(cpu_count(), _MAX_WORKERS) if output.is_local else _MAX_WORKERS
            shards = parallel_map(partial(_join, write), groups, workers)
            joined = {group: shard for group, shard in zip(groups, shards, strict=True) if shard}
            written = {layout.path_in_split(group.split, shard.path): shard for group, shard in joined.items()}
            result = protocol.commit(write, partial(_plan, output, joined), written)
    else:
        result = protocol.keep_house(write)
    if not options.quiet:
        old, new = (shards_by_path(specs).keys() for specs in (result.change.old, result.change.new or {}))
        if new - old:
            print(f"Joined {pluralize(len(old - new), 'shard')} of {output} into {len(new - old):,}; removed 0 rows.")
        else:
            print(f"{output} has no shards to join.")
    return combine_splits(result.specs)


def _join(write: Write, group: _Group) -> Shard | None:
    copy = partial(copy_shards, write.output / group.split, group.shards, write.work)
    return unless_removed(write.output, group.split, group.shards, copy)


def _group_shards(write: Write, split: str, spec: Spec, max_bytes: int) -> Iterator[tuple[Shard, ...]]:
    """Yields runs of small shards that are neighbours in their partition, and have one compression.

    A run that is cut because it is full has more than half of `max_bytes`, so a second compaction changes nothing.
    """

    def raw_size(shard: Shard) -> int:
        _, raw_bytes, _ = find_index(ShardFile.in_dataset(folder, shard), DamagePolicy()).blocks.T
        return int(raw_bytes.sum())

    def size_if_small(shard: Shard) -> int | None:
        size = shard.bytes
        if not layout.SHARD.fullmatch(basename(shard.path)):  # Someone else listed this file, so it is not removed.
            return None
        if compression_of(shard) and 2 * size < max_bytes:
            size = unless_removed(write.output, split, [shard], partial(raw_size, shard)) or max_bytes
        return size if 2 * size < max_bytes else None

    folder = write.output / split
    by_partition = defaultdict(list)
    sizes = parallel_map(size_if_small, spec.shards, folder.threads_for_reads)
    for shard, size in zip(spec.shards, sizes, strict=True):
        by_partition[dirname(shard.path)].append((shard, size))
    for shards_and_sizes in by_partition.values():
        run: list[Shard] = []
        run_bytes = 0
        for shard, size in shards_and_sizes:
            fits = size is not None and run_bytes + size <= max_bytes
            if run and not (fits and compression_of(shard) == compression_of(run[0])):
                yield tuple(run)
                run = []
                run_bytes = 0
            if size is not None:
                run.append(shard)
                run_bytes += size
        yield tuple(run)


def _plan(output: Location, joined: Mapping[_Group, Shard], snapshot: Snapshot) -> Change:
    """Puts each joined shard in the place of its group's first shard. Leaves out the groups that have changed."""
    old = snapshot.parse_specs(output)
    stored = {(split, shard) for split, spec in old.items() for shard in spec.shards}
    replacements: dict[tuple[str, Shard], list[Shard]] = {}
    for group, new_shard in joined.items():
        if all((group.split, shard) in stored for shard in group.shards):
            replacements |= {(group.split, shard): [] for shard in group.shards}
            replacements[group.split, group.shards[0]] = [new_shard]
    new = {
        split: with_shards(spec, [new for shard in spec.shards for new in replacements.get((split, shard), [shard])])
        for split, spec in old.items()
    }
    return Change(old, new) if replacements else Change()

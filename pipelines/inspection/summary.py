"""Writes the report that `describe` prints."""

from dataclasses import replace

from readers.sources.base import Source
from readers.sources.parquet import ParquetSource
from readers.sources.records import RecordSource
from readers.tfrecord.decompress import Compression
from readers.tfrecord.shards import detect_compression
from seqcodecs.plan import Role
from seqcodecs.profile import Profile

from ..reporting import format_bytes, pluralize
from .stats import Stats
from .text import leaf_table, percent


def compression_name(source: Source) -> str:
    """Of the first file, by TensorFlow's name for it."""
    shards = source.shards if isinstance(source, RecordSource) else ()
    compression = next((detect_compression(shard) for shard in shards if shard.size), Compression.NONE)
    return compression.name if compression else ""


def summarize(name: str, source: Source, stats: Stats) -> list[str]:
    spec = source.spec
    if spec.inferred:  # The figures may come from rows that the inference did not see.
        profile = Profile()
        profile.merge(spec.profile)
        profile.merge(stats.profile)
        spec = replace(spec, profile=profile.finalized(spec.plan))
    if isinstance(source, RecordSource):
        sizes = [shard.size for shard in source.shards]
        kind = f"{'Example' if spec.layout.example else 'SequenceExample'} records"
        kind += " of another tool" * spec.layout.foreign
    else:
        assert isinstance(source, ParquetSource)
        sizes, kind = [footer.file.size for footer in source.files.footers], "Parquet"
    rows = stats.rows if stats.whole else spec.rows
    facts = [kind, *([] if rows is None else [pluralize(rows, "row")])]
    facts += [pluralize(len(sizes), "file" if spec.inferred else "shard"), format_bytes(sum(sizes))]
    facts += filter(None, [compression_name(source).lower()])
    if spec.partition_by:
        facts.append(f"partitioned by {', '.join(spec.partition_by)}")

    notes = []
    if stats.rows:
        exact = sum(
            stats.survey.keys[k.name].bytes
            for k in spec.plan.keys
            if k.role is Role.EXACT and k.name in stats.survey.keys
        )
        size = f"{format_bytes(stats.record_bytes / stats.rows)} on average, before compression"
        notes.append(f"A record {'would take' if kind == 'Parquet' else 'takes'} {size}.")
        notes[0] += f" Exact doubles are {percent(exact, stats.record_bytes)} of that." if exact else ""
    if not stats.whole:
        what = (
            "Columns, shapes and figures"
            if spec.layout.foreign
            else "Shapes and figures"
            if spec.inferred
            else "Figures"
        )
        notes.append(f"{what} are from a sample of {pluralize(stats.rows, 'row')}; --scan reads all.")
    return [f"{name}: {', '.join(facts)}", "", *leaf_table(spec, stats), *([""] if notes else []), *notes]

"""Writes the report that `describe` prints."""

from dataclasses import replace

from pipelines.inspection.stats import Figures
from pipelines.inspection.text import leaf_table, percent
from pipelines.reporting import counted, in_bytes
from readers.sources.base import Source
from readers.sources.parquet import ParquetSource
from readers.sources.records import RecordSource
from readers.tfrecord.decompress import Codec
from readers.tfrecord.shards import codec_of
from seqcodecs.plan import Role
from seqcodecs.profile import Profile


def compression_of(source: Source) -> str:
    """Of the first file, by TensorFlow's name for it."""
    shards = source.shards if isinstance(source, RecordSource) else ()
    codec = next((codec_of(shard) for shard in shards if shard.size), Codec.NONE)
    return codec.name if codec else ""


def summarize(name: str, source: Source, figures: Figures) -> list[str]:
    spec = source.spec
    if spec.inferred:  # The figures may come from rows that the inference did not see.
        profile = Profile()
        profile.merge(spec.profile)
        profile.merge(figures.profile)
        spec = replace(spec, profile=profile.settled(spec.plan))
    if isinstance(source, RecordSource):
        sizes = [shard.size for shard in source.shards]
        kind = f"{'Example' if spec.layout.example else 'SequenceExample'} records"
        kind += " of another tool" * spec.layout.foreign
    else:
        assert isinstance(source, ParquetSource)
        sizes, kind = [footer.file.size for footer in source.files.footers], "Parquet"
    rows = figures.rows if figures.whole else spec.rows
    facts = [kind, *([] if rows is None else [counted(rows, "row")])]
    facts += [counted(len(sizes), "file" if spec.inferred else "shard"), in_bytes(sum(sizes))]
    facts += filter(None, [compression_of(source).lower()])
    if spec.partition_by:
        facts.append(f"partitioned by {', '.join(spec.partition_by)}")

    notes = []
    if figures.rows:
        exact = sum(
            figures.survey.keys[k.name].bytes
            for k in spec.plan.keys
            if k.role is Role.EXACT and k.name in figures.survey.keys
        )
        size = f"{in_bytes(figures.record_bytes / figures.rows)} on average, before compression"
        notes.append(f"A record {'would take' if kind == 'Parquet' else 'takes'} {size}.")
        notes[0] += f" Exact doubles are {percent(exact, figures.record_bytes)} of that." if exact else ""
    if not figures.whole:
        what = (
            "Columns, shapes and figures"
            if spec.layout.foreign
            else "Shapes and figures"
            if spec.inferred
            else "Figures"
        )
        notes.append(f"{what} are from a sample of {counted(figures.rows, 'row')}; --scan reads all.")
    return [f"{name}: {', '.join(facts)}", "", *leaf_table(spec, figures), *([""] if notes else []), *notes]

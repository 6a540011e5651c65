"""Builds the report that `describe` prints."""

from dataclasses import replace

from readers.sources.base import Source
from readers.sources.records import RecordSource
from readers.sources.table_files import TableFilesSource
from readers.tfrecord.shards import detect_compression
from seqcodecs import Spec
from seqcodecs.plan import Role
from seqcodecs.profile import Profile
from seqrecords.inspection.stats import Stats
from seqrecords.inspection.text import format_leaf_table, format_percent, format_value_table
from seqrecords.reporting import format_bytes, pluralize


def summarize(name: str, source: Source, stats: Stats) -> list[str]:
    """Returns the lines of the report: a headline, the table of leaves, and notes."""
    spec = source.decoder.spec
    if spec.inferred:  # The statistics may come from rows that the inference did not see.
        profile = Profile()
        profile.merge(spec.profile)
        profile.merge(stats.profile)
        spec = replace(spec, profile=profile.finalized(spec.plan))
    lines = [_format_headline(name, source, spec, stats), "", *format_leaf_table(spec, stats)]
    if stats.rows:
        lines += ["", *format_value_table(spec, stats)]
    notes = _format_notes(source, spec, stats)
    if notes:
        lines += ["", *notes]
    return lines


def _format_headline(name: str, source: Source, spec: Spec, stats: Stats) -> str:
    compression = None
    if isinstance(source, RecordSource):
        file_sizes = [shard.size for shard in source.shards]
        compression = next((detect_compression(shard) for shard in source.shards if shard.size), None)
        kind = "Example records" if spec.layout.example else "SequenceExample records"
        if any(placement.key is not None for placement in spec.layout.placements):
            kind += " of TFDS"
        elif spec.layout.foreign:
            kind += " of another tool"
    else:
        assert isinstance(source, TableFilesSource)
        file_sizes = [file.stamp.size for file in source.files]
        kind = source.format_name
    facts = [kind]
    rows = stats.rows if stats.complete else spec.rows
    if rows is not None:
        facts.append(pluralize(rows, "row"))
    facts.append(pluralize(len(file_sizes), "file" if spec.inferred else "shard"))
    facts.append(format_bytes(sum(file_sizes)))
    if compression:
        facts.append(compression.name.lower())
    if spec.partition_by:
        facts.append(f"partitioned by {', '.join(spec.partition_by)}")
    return f"{name}: {', '.join(facts)}"


def _format_notes(source: Source, spec: Spec, stats: Stats) -> list[str]:
    notes = []
    if stats.rows:
        verb = "takes" if isinstance(source, RecordSource) else "would take"
        note = f"A record {verb} {format_bytes(stats.record_bytes / stats.rows)} on average, before compression."
        exact_bytes = sum(
            stats.survey.keys[key.name].bytes
            for key in spec.as_stored().plan.keys
            if key.role is Role.EXACT and key.name in stats.survey.keys
        )
        if exact_bytes:
            note += f" Exact doubles are {format_percent(exact_bytes, stats.record_bytes)} of that."
        notes.append(note)
    if not stats.complete:
        if spec.layout.foreign and spec.inferred:
            subject = "Columns, shapes and figures"
        elif spec.inferred:
            subject = "Shapes and figures"
        else:
            subject = "Figures"
        notes.append(f"{subject} are from a sample of {pluralize(stats.rows, 'row')}; --scan reads all.")
    return notes

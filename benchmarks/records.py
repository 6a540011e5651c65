"""Convert a table outside any timing, for contenders that need the records or their sizes."""

from pathlib import Path

import seqrecords
from benchmarks.settings import Settings


def converted(source: Path, doubles: str, settings: Settings) -> tuple[Path, list[Path]]:
    """Return the folder of records, and its shards in row order."""
    folder = settings.scratch / f"{source.name}-{doubles}"
    seqrecords.to_records(str(source), str(folder), doubles=doubles, quiet=True)
    return folder, sorted(folder.glob("part-*"))

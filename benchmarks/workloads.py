"""Generate the seeded Parquet tables that the benchmarks run on, and keep them for the next run."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.random import Generator, default_rng

SEED = 7
FILES = 4
NULL_SHARE = 0.05

# The goals apply to exactly these values, so the order of the draws from `rng` must not change.
Draw = Callable[[Generator, int], pa.Array]


def _offsets(lengths: np.ndarray) -> pa.Array:
    return pa.array(np.r_[0, lengths.cumsum()], pa.int32())


def _list_of(items: Draw, lengths: range, *, nullable: bool = False) -> Draw:
    def draw(rng: Generator, count: int) -> pa.Array:
        missing = _missing(rng, count) if nullable else np.zeros(count, bool)
        sizes = rng.integers(lengths.start, lengths.stop, count) * ~missing
        mask = pa.array(missing) if nullable else None
        return pa.ListArray.from_arrays(_offsets(sizes), items(rng, sizes.sum()), mask=mask)

    return draw


def _missing(rng: Generator, count: int) -> np.ndarray:
    return rng.random(count) < NULL_SHARE


def _word_of(vocabulary: int) -> Draw:
    words = pa.array([f"w{number:05}" for number in range(vocabulary)])
    return lambda rng, count: words.take(rng.integers(0, vocabulary, count))


def _below(limit: int) -> Draw:
    return lambda rng, count: pa.array(rng.integers(0, limit, count))


def _fraction(rng: Generator, count: int) -> pa.Array:
    return pa.array(rng.random(count).astype("float32"))


def _normal(rng: Generator, count: int) -> pa.Array:
    return pa.array(rng.standard_normal(count))


def _normal_or_null(rng: Generator, count: int) -> pa.Array:
    return pa.array(rng.standard_normal(count), mask=_missing(rng, count))


def _item_id(rng: Generator, count: int) -> pa.Array:
    return pa.array(rng.zipf(1.2, count) % 1_000_000)


def _image(rng: Generator, count: int) -> pa.Array:
    return pa.array(map(rng.bytes, rng.integers(10_000, 30_000, count)), pa.binary())


def _event(rng: Generator, count: int) -> pa.Array:
    fields = {
        "at": _below(2**50)(rng, count).cast(pa.timestamp("us", "UTC")),
        "kind": _word_of(50)(rng, count),
        "scores": _list_of(_normal_or_null, range(6), nullable=True)(rng, count),
    }
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=pa.array(_missing(rng, count)))


def _columns(rng: Generator, rows: int, draws: dict[str, Draw]) -> dict[str, pa.Array]:
    return {name: draw(rng, rows) for name, draw in draws.items()}


def frames(rng: Generator, rows: int) -> dict[str, pa.Array]:
    """A matrix of doubles that is ragged in both dimensions, about 8 kB per row."""
    heights = rng.integers(1, 64, rows)
    widths = rng.integers(1, 64, heights.sum())
    columns = _columns(rng, rows, {"label": _below(10), "name": _word_of(1000)})
    lines = pa.ListArray.from_arrays(_offsets(widths), _normal(rng, widths.sum()))
    return columns | {"frames": pa.ListArray.from_arrays(_offsets(heights), lines)}


def clicks(rng: Generator, rows: int) -> dict[str, pa.Array]:
    """A recommender's two dozen small features, about 1 kB per row."""
    draws: dict[str, Draw] = {"label": _fraction}
    for index in range(8):
        draws |= {f"cat{index}": _below(10 * 10**index), f"num{index}": _fraction}
    draws |= {f"recent{index}": _list_of(_item_id, range(30)) for index in range(4)}
    draws["tags"] = _list_of(_word_of(5000), range(8))
    draws["baskets"] = _list_of(_list_of(_item_id, range(1, 12)), range(12))
    return _columns(rng, rows, draws)


def deep(rng: Generator, rows: int) -> dict[str, pa.Array]:
    """Lists three deep, structs and a map, with nulls on every level, about 2 kB per row."""
    entries = rng.integers(0, 6, rows)
    strokes: Draw = _normal_or_null
    for _ in range(3):
        strokes = _list_of(strokes, range(12), nullable=True)
    events = _list_of(_event, range(20), nullable=True)
    columns = _columns(rng, rows, {"weight": _normal_or_null, "strokes": strokes, "events": events})
    keys = pa.array([f"k{index}" for count in entries for index in range(count)], pa.string())
    return columns | {"attrs": pa.MapArray.from_arrays(_offsets(entries), keys, _normal_or_null(rng, len(keys)))}


def tokens(rng: Generator, rows: int) -> dict[str, pa.Array]:
    """A tokenized document, which is one long list of int32 ids, about 2 kB per row."""
    lengths = rng.lognormal(5.8, 0.9, rows).astype(int).clip(1, 4096)
    ids = pa.array(rng.zipf(1.1, lengths.sum()) % 50_000, pa.int32())
    return {"tokens": pa.ListArray.from_arrays(_offsets(lengths), ids)}


def embeddings(rng: Generator, rows: int) -> dict[str, pa.Array]:
    """A list that always has 768 float32 values, 3 kB per row."""
    numbers = rng.standard_normal(768 * rows, np.float32)
    return {"embedding": pa.ListArray.from_arrays(_offsets(np.repeat(768, rows)), numbers)}


def text(rng: Generator, rows: int) -> dict[str, pa.Array]:
    """A list of sentences, each a list of short strings, about 1.5 kB per row."""
    return _columns(rng, rows, {"words": _list_of(_list_of(_word_of(30_000), range(1, 30)), range(1, 20))})


def images(rng: Generator, rows: int) -> dict[str, pa.Array]:
    """The encoded frames of an episode, which is a list of large byte strings, about 100 kB per row."""
    return _columns(rng, rows, {"images": _list_of(_image, range(1, 10))})


# The rows make about 200 MB of Arrow data at scale 1.
WORKLOADS = {
    "frames": (frames, 24_000),
    "clicks": (clicks, 200_000),
    "deep": (deep, 100_000),
    "tokens": (tokens, 100_000),
    "embeddings": (embeddings, 64_000),
    "text": (text, 130_000),
    "images": (images, 2_000),
}
NESTED = ("frames", "clicks", "deep")  # The tables that all suites but the headline state their goals on.


def table(cache: Path, name: str, scale: float, *, one_row_group: bool = False) -> Path:
    """Return the folder of a workload: four or more files of two row groups each, or all rows in one row group."""
    make, total = WORKLOADS[name]
    files = max(FILES, round(FILES * scale))
    parts = _parts(make, files, max(1, int(total * scale) // files))
    if one_row_group:
        return _store(cache / "tables" / f"{name}-{scale:g}-whole", _joined(parts), row_groups=1)
    return _store(cache / "tables" / f"{name}-{scale:g}", parts, row_groups=2)


def grid(cache: Path, *, rows: int, columns: int, length: int) -> Path:
    """Return the folder of a table of `columns` lists of `length` doubles each."""
    draws = {f"c{index}": _list_of(_normal, range(length, length + 1)) for index in range(columns)}
    files = min(FILES, rows)
    parts = _parts(lambda rng, count: _columns(rng, count, draws), files, rows // files)
    return _store(cache / "tables" / f"grid-{rows}x{columns}x{length}", parts, row_groups=2)


def uneven(cache: Path, *, tiny: int, large: int, row_groups: int) -> Path:
    """Return the folder of one file with a list of doubles: `tiny` rows have one, and then `large` rows have 1 MB."""

    def parts() -> Iterator[pa.Table]:
        lengths = np.repeat([1, 125_000], [tiny, large])
        values = pa.ListArray.from_arrays(_offsets(lengths), _normal(default_rng(SEED), lengths.sum()))
        yield pa.table({"id": np.arange(len(lengths)), "values": values})

    return _store(cache / "tables" / f"uneven-{tiny}-{large}-{row_groups}", parts(), row_groups=row_groups)


def small_files(cache: Path, count: int) -> Path:
    """Return a folder of files that hold one row of clicks each."""
    parts = (whole.slice(row, 1) for whole in _parts(clicks, 1, count) for row in range(count))
    return _store(cache / "tables" / f"files-{count}", parts, row_groups=1)


def small_groups(cache: Path, *, files: int, row_groups: int, rows: int) -> Path:
    """Return a folder of clicks, whose files each have `row_groups` row groups of `rows` rows."""
    parts = _parts(clicks, files, row_groups * rows)
    return _store(cache / "tables" / f"groups-{files}x{row_groups}x{rows}", parts, row_groups=row_groups)


def row_count(folder: Path) -> int:
    return sum(pq.read_metadata(path).num_rows for path in folder.glob("*.parquet"))


def _parts(make: Callable[[Generator, int], dict[str, pa.Array]], files: int, rows: int) -> Iterator[pa.Table]:
    for index in range(files):
        yield pa.table({"id": np.arange(rows) + index * rows} | make(default_rng([SEED, index]), rows))


def _joined(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    yield pa.concat_tables(parts)


def _store(folder: Path, parts: Iterable[pa.Table], *, row_groups: int) -> Path:
    if not folder.exists():
        # Renamed last, so that an interrupted run leaves nothing that looks like a complete table.
        draft = folder.with_name(folder.name + ".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        for index, part in enumerate(parts):
            pq.write_table(part, draft / f"part-{index:05}.parquet", row_group_size=max(1, len(part) // row_groups))
        draft.rename(folder)
    return folder

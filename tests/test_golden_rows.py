"""Filters, lists of rows, windows, mixes, draws and changes of the workers give for good what a release gave.

tests/golden/states/rows.json has, by source and run, the state after STEP batches and the content of all batches.
To add a run, put the result of `observe` into that file.
"""

import hashlib
import json

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from tests.helpers.training import ids_of, plain
from tests.test_golden_states import BUFFER, GOLDEN, STEP

POSITIONS = [i * 37 % 101 for i in range(60)] + [5, 5, -1]
CROP = seqrecords.Pad(sizes={"items": 2}, truncate="random", seed=3, side="left")


def every(data, nth):
    """`nth` is a power of two."""
    return data.filter(pc.bit_wise_and(pc.field("id"), nth - 1) == 0)


def with_seeds(table, seeds):
    return table.append_column(f"seed{table.num_columns}", pa.array(seeds))


def mixed(data):
    sources = [data[:70].shuffle(1, **BUFFER), every(data, 8).shuffle(2), data[90:95]]
    return seqrecords.mix(sources, weights=[0.5, 0.3, 0.2], rows=75)


# Each run is the operations on the dataset, and the options of its batches.
RUNS = {
    "filter": (lambda data: every(data, 2).shuffle(7, **BUFFER), {}),
    "rare filter": (lambda data: every(data, 8).shuffle(7, buffer_bytes=300_000), {}),
    "list": (lambda data: data[POSITIONS].shuffle(7, **BUFFER), {}),
    "slice of a list": (lambda data: data[POSITIONS][5:].shuffle(7, **BUFFER), {}),
    "windows": (lambda data: data[:60].windows("items", 2, stride=1).shuffle(7, **BUFFER), {}),
    "filter of windows": (lambda data: every(data.windows("items", 2, short="drop"), 4).shuffle(7, **BUFFER), {}),
    "mix": (mixed, {}),
    "draws": (lambda data: data[POSITIONS].map(with_seeds, seed=1).shuffle(7).map(with_seeds, seed=-1), {}),
    "draws in a mix": (lambda data: mixed(data).map(with_seeds, seed=1).shard(1, 2), {}),
    "draws of a source": (lambda data: seqrecords.mix([data[:9].map(with_seeds, seed=1).shuffle(0)], rows=40), {}),
    "crops": (lambda data: data.shuffle(3, **BUFFER)[10:70].shuffle(4).shard(1, 2), {"pad": CROP}),
}

# These runs go through the PHASES: the workers, the batch size, and the steps until the next change.
CHANGING_RUNS = {
    "changed workers": (lambda data: data.shuffle(7, **BUFFER), {}),
    "changed workers with buckets": (lambda data: data.shuffle(7, **BUFFER), {"bucket_by": "items"}),
    "changed workers in a mix": (mixed, {"pad": CROP}),
}
PHASES = [(3, 4, 2), (2, 5, 2), (4, 3, 1)]


def content(batches):
    """Returns the ids, and a digest of the windows, crops and seeds."""
    batches = list(batches)
    kept = [{key: batch[key] for key in sorted(batch) if key.startswith(("items", "seed"))} for batch in batches]
    return {"ids": ids_of(batches), "digest": hashlib.sha256(json.dumps(plain(kept)).encode()).hexdigest()[:16]}


def observe(source, run):
    operations, options = (RUNS | CHANGING_RUNS)[run]
    data = operations(seqrecords.load(GOLDEN / source))
    if run in RUNS:
        batches = data.batches(8, epochs=2, **options)
        return [{"state": batches.state(STEP)} | content(batches)]
    observed, start, step = [], 0, 0
    for workers, size, steps in PHASES:
        batches = data.shard(workers - 1, workers).batches(size, epochs=2, start=start, remainder="pad", **options)
        start = batches.state(step := step + steps)
        observed.append({"state": start} | content(batches))
    return observed


@pytest.fixture(scope="module")
def saved():
    return json.loads((GOLDEN / "rows.json").read_text())


@pytest.mark.parametrize("source", ["records", "parquet"])
@pytest.mark.parametrize("run", RUNS | CHANGING_RUNS)
def test_a_run_gives_the_saved_rows_and_accepts_the_saved_states(saved, source, run):
    observed = observe(source, run)
    for found, expected in zip(observed, saved[source][run], strict=True):
        assert (found["ids"], found["digest"]) == (expected["ids"], expected["digest"])

    operations, options = (RUNS | CHANGING_RUNS)[run]
    data, last = operations(seqrecords.load(GOLDEN / source)), saved[source][run][-1]
    if run in RUNS:
        resumed, steps = data.batches(8, epochs=2, start=last["state"], **options), STEP
    else:
        workers, size, steps = PHASES[-1]
        resumed = data.shard(workers - 1, workers).batches(
            size, epochs=2, start=last["state"], remainder="pad", **options
        )
    assert ids_of(resumed) == last["ids"][steps:]

"""Resume states that a release saved are still accepted, and give the same batches as they did then.

tests/golden/states has the same rows as each kind of source. Its states.json has, by source and run, the state after
STEP batches and the ids in all batches of that run. Its loader.json has a loader's `state_dict`, saved after a change
of the ranks, and the ids in the next two loops.
"""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seqrecords
from seqcodecs import Error, Preprocessor
from tests.helpers.training import ids_of

GOLDEN = Path(__file__).parent / "golden/states"
STEP = 3
BUFFER = {"buffer_bytes": 2_000_000}  # The rows take about 7 MB, so there are several shuffle buffers.

SOURCES = {
    "records": lambda: GOLDEN / "records",
    "parquet": lambda: GOLDEN / "parquet",
    "table": lambda: pa.Table.from_batches(pq.read_table(GOLDEN / "parquet").combine_chunks().to_batches(25)),
    "other tool": lambda: GOLDEN / "other_tool",
}

# Each run is the operations on the dataset, and the options of its batches.
RUNS = {
    "in order": (lambda data: data, {}),
    "shuffled": (lambda data: data.shuffle(7, **BUFFER), {}),
    "shuffled twice around a map": (lambda data: data.shuffle(1).map(lambda t: t).shuffle(2, **BUFFER), {}),
    "share of a shuffle": (lambda data: data.shuffle(7, **BUFFER).shard(1, 3), {"remainder": "pad"}),
    "shuffle of a share": (lambda data: data.shard(0, 2).shuffle(-5, **BUFFER), {"remainder": "drop"}),
    "slice between shuffles": (lambda data: data.shuffle(3, **BUFFER)[10:100].shuffle(4, **BUFFER), {}),
    "buckets": (lambda data: data.shuffle(9, **BUFFER), {"bucket_by": "items"}),
}


def batches_of(source, run, **more):
    operations, options = RUNS[run]
    return operations(seqrecords.load(SOURCES[source]())).batches(8, epochs=2, **options, **more)


@pytest.fixture(scope="module")
def saved():
    return json.loads((GOLDEN / "states.json").read_text())


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("run", RUNS)
def test_a_saved_state_resumes_in_the_saved_order(saved, source, run):
    state, ids = saved[source][run]["state"], saved[source][run]["ids"]
    assert ids_of(batches_of(source, run)) == ids
    assert ids_of(batches_of(source, run, start=state)) == ids[STEP:]


@pytest.mark.parametrize("source", SOURCES)
def test_a_saved_state_is_refused_for_other_data(saved, source):
    for other in SOURCES.keys() - {source}:
        with pytest.raises(Error, match="the data has changed"):
            batches_of(other, "shuffled", start=saved[source]["shuffled"]["state"])


def test_a_saved_state_dict_still_loads():
    saved = json.loads((GOLDEN / "loader.json").read_text())
    loader = seqrecords.load(GOLDEN / "records").shuffle(7).shard(1, 3).batches(8).to_jax()
    loader.load_state_dict(saved["state"])
    assert [ids_of(loader), ids_of(loader)] == saved["ids"]


def test_a_saved_state_still_knows_its_preprocessor():
    folder = GOLDEN.parent / "preprocessor"
    data, text = seqrecords.load(folder / "input.parquet"), (folder / "version-1.json").read_text()
    state = json.loads((folder / "state.json").read_text())
    assert len(data.batches(1, preprocess=Preprocessor.from_json(text), start=state)) == len(data) - 1
    with pytest.raises(Error, match="the preprocessor has changed"):
        data.batches(1, preprocess=Preprocessor.from_json(text.replace("[-1, -2]", "[-2, -1]")), start=state)

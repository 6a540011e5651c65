"""Packs and the batches of a budget keep their rows and their order, and their saved states still resume.

tests/golden/states/packing.json has, for each run, the state after STEP steps on 3 workers. For that run, and for its
rest on 5 workers, it has the first rows and a digest of all of them.
"""

import hashlib
import json
from pathlib import Path

import pytest

import seqrecords
from tests.helpers.training import ids_of
from tests.readers.derived.packing_rules import documents

GOLDEN = Path(__file__).parents[2] / "golden/states/packing.json"
STEP = 7
BUFFER = {"buffer_bytes": 1_500_000}  # The rows take about 5 MB, in several blocks.
LENGTHS = [(i * i * 7919 + i) % 1009 % (5 + i % 7 * 80) for i in range(10_000)]
RUNS = {
    "packs": lambda data: (data.pack("tokens", 512), 16, {}),
    "split": lambda data: (data.pack("tokens", 200, long="split").shuffle(1, **BUFFER), 16, {}),
    "shuffled packs": lambda data: (data.pack("tokens", 512).shuffle(1, **BUFFER), 16, {}),
    "budget": lambda data: (data.shuffle(1, **BUFFER), 24, {"bucket_by": "tokens", "max_elements": 1500}),
}


def summarize(runs):
    ids = list(map(ids_of, runs))
    return {"first": ids[0][0][:3], "digest": hashlib.sha256(json.dumps(ids).encode()).hexdigest()}


def run(name, state=None):
    data, size, options = RUNS[name](seqrecords.load(documents(LENGTHS)))
    whole = [data.shard(i, 3).batches(size, epochs=2, **options) for i in range(3)]
    state = state or whole[0].state(STEP)
    rest = [data.shard(i, 5).batches(size, epochs=2, start=state, **options) for i in range(5)]
    return {"state": state, "whole": summarize(whole), "rest": summarize(rest)}


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_run_has_the_same_rows(name):
    saved = json.loads(GOLDEN.read_text())[name]
    assert run(name, saved["state"]) == saved

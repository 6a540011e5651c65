"""Pickles that a release wrote still load and work. They name our classes' modules and attributes, which must stay."""

import pickle
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import seqcodecs
import seqrecords
from tests.helpers.comparing import assert_same_table

GOLDEN = Path(__file__).parent / "golden"


def unpickle(name):
    return pickle.loads((GOLDEN / f"pickles/{name}.pickle").read_bytes())


def test_a_pad_still_pads():
    pad = unpickle("pad")
    assert pad == seqrecords.Pad(sizes={"frames": (1, 3)}, fill={"frames": -1}, truncate="keep_last")
    (batch,) = seqrecords.load(GOLDEN / "appends/plain")[:3].batches(3, pad=pad)
    assert batch["frames"].tolist() == [[[-1, -1, -1]], [[1 / 3, 0.5, -1]], [[2 / 3, 0.5, -1]]]


@pytest.mark.parametrize("case", ["nested", "dictionaries", "extensions", "sequence", "partitions"])
def test_a_spec_still_pins_encodes_and_decodes(case):
    spec, records = unpickle(f"spec_{case}"), GOLDEN / case / "records"
    assert spec == seqrecords.load(records).spec
    table = seqrecords.load(records, spec=spec).to_arrow()
    assert len(table) == len(pq.read_table(GOLDEN / case / "input.parquet"))
    assert_same_table(seqcodecs.decode(seqcodecs.encode(table, spec), spec), table)


def test_the_spec_of_an_appended_split_keeps_its_digests():
    assert unpickle("spec_split").to_json() == (GOLDEN / "appends/splits/train/_spec.json").read_text()


def test_an_inferred_spec_still_reads_another_tools_files():
    data = seqrecords.load(GOLDEN / "states/other_tool", spec=unpickle("spec_inferred"))
    assert data.to_arrow()["id"].to_pylist() == list(range(120))


FRAMES = [[], [[1 / 3, 0.5]], [[2 / 3, 0.5], [2 / 3, 0.5]]]


def test_a_ragged_keeps_its_values():
    ragged = unpickle("ragged")
    assert type(ragged) is seqrecords.Ragged
    assert (ragged.to_list(), ragged.shape, ragged.dtype) == (FRAMES, (3, None, 2), "float64")


def test_a_ragged_of_torch_keeps_its_values_and_methods():
    torch = pytest.importorskip("torch")
    ragged = unpickle("ragged_torch")
    assert isinstance(ragged, seqrecords.Ragged)
    assert (ragged.to("cpu").to_list(), ragged.dtype) == (FRAMES, torch.float64)
    assert ragged.to_nested().is_nested

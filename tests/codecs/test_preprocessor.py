"""A preprocessor is only data, survives its file and a pickle, and refuses a damaged file."""

import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqcodecs import Error, Preprocessor
from seqcodecs.preprocess.figures import VALUE_TYPES, Scaling, Vocabulary

GOLDEN = (Path(__file__).parents[1] / "golden/preprocessor/version-1.json").read_text()
WITH_DIGEST = (Path(__file__).parents[1] / "golden/preprocessor/version-1-digest.json").read_text()

VALUES = {
    "string": st.text().map(str.encode) | st.binary(),
    "binary": st.binary(),
    "int64": st.integers(-(2**63), 2**63 - 1),
    "uint64": st.integers(0, 2**64 - 1),
}


@given(st.sampled_from(list(VALUES)), st.data())
def test_every_value_and_figure_survives_the_file_and_a_pickle(kind, data):
    values = pa.array(data.draw(st.lists(VALUES[kind], unique=True)), VALUE_TYPES[kind])
    name = data.draw(st.text())
    mean = data.draw(st.floats(allow_nan=False, allow_infinity=False))
    std = data.draw(st.floats(0, exclude_min=True, allow_infinity=False))
    p = Preprocessor((Vocabulary((name,), kind, values),), (Scaling(f"{name}.x", "double", None, (mean,), (std,)),))
    assert p.to_json().isascii()
    assert Preprocessor.from_json(p.to_json()) == Preprocessor.from_json(p.to_json().encode()) == p
    assert pickle.loads(pickle.dumps(p)) == p


def test_the_golden_file_is_read_and_written_as_before():
    p = Preprocessor.from_json(GOLDEN)
    assert p.vocabulary("history") == p.vocabulary("target") == ["b", 'say "a"\n', "é", ""]
    assert p.vocabulary("raw") == [b"\xff\x00", b"a"]
    assert (p.vocabulary("small"), p.vocabulary("big")) == ([-1, -2], [2**64 - 1, 0])
    assert (p.size("target"), p.mean("weight"), p.std("weight")) == (6, 2.0, 1.0)
    assert (p.mean("pair").tolist(), p.std("pair").tolist()) == ([2.0, 5.0], [1.0, 1.0])
    assert p.to_json() == WITH_DIGEST
    assert Preprocessor.from_json(WITH_DIGEST) == p


@pytest.mark.parametrize("ids", [[2**53 + 1, 5], [-(2**62) - 1], [2**60 + 1, 2**60 + 2]])
def test_long_ids_that_a_json_tool_has_rounded_are_refused(ids):
    p = Preprocessor((Vocabulary(("user",), "int64", pa.array(ids)),))
    assert Preprocessor.from_json(json.dumps(json.loads(p.to_json()), indent=1, sort_keys=True)) == p
    rounded = json.loads(p.to_json(), parse_int=lambda digits: int(float(digits)))
    with pytest.raises(Error, match=r"vocabulary of user .* rounded"):
        Preprocessor.from_json(json.dumps(rounded))


def test_it_cannot_be_changed():
    p = Preprocessor.from_json(GOLDEN)
    p.vocabulary("small").clear()
    p.mean("pair")[:] = np.nan
    with pytest.raises(dataclasses.FrozenInstanceError):
        p.scalings = ()
    assert {p} == {Preprocessor.from_json(GOLDEN)}


def test_a_name_that_it_lacks_is_refused_with_the_names_that_it_has():
    p = Preprocessor.from_json(GOLDEN)
    with pytest.raises(Error, match=r"no vocabulary for 'pair'.*history, target, raw"):
        p.size("pair")
    with pytest.raises(Error, match=r"does not standardize 'raw'.*weight, pair"):
        p.mean("raw")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"preprocessor_version": 1', '"preprocessor_version": 2', "version 2.*upgrade"),
        ('"preprocessor_version"', '"format_version"', "lacks 'preprocessor_version'"),
        ('"b", ', "", "history,target has 3 values, but its count is 4"),
        ('"b", ', '"", ', "history,target has a value twice"),
        ('"b", ', '{"hex": "c3a9"}, ', "written as text"),
        ('"b", ', "null, ", "None does not belong in the vocabulary of history,target"),
        ('"b", ', '"\\udc80", ', "not of the kind string"),
        ("ff00", "ff0", "raw has a value that is not of the kind binary"),
        ("[-1, -2]", "[-1, -1]", "small has a value twice"),
        ("[-1, -2]", "[-1, 2.5]", "2.5 does not belong"),
        ("[-1, -2]", "[-1, true]", "True does not belong"),
        ('"uint64"', '"int64"', "big has a value that is not of the kind int64"),
        ('"uint64"', '"float"', "unknown kind"),
        ('["raw"]', '["weight"]', "column weight twice"),
        ('["raw"]', "[]", "no leaves"),
        ('"width": 2', '"width": 3', "mean of pair has 2 numbers instead of 3"),
        ('"width": 2', '"width": 0', "width of pair"),
        ("[2.0, 5.0]", "[2.0, NaN]", "mean of pair is not finite"),
        ("[1.0, 1.0]", "[1.0, 0]", "std of pair is not above 0"),
    ],
)
def test_damage_is_refused_with_its_cause(old, new, message):
    assert GOLDEN.count(old) == 1
    with pytest.raises(Error, match=message):
        Preprocessor.from_json(GOLDEN.replace(old, new))


def test_a_cut_file_and_other_text_are_refused():
    for text in [*(GOLDEN[:end] for end in range(len(GOLDEN) - 1)), "[]", "[" * 100_000, b"\xff\xfe\xfd", None]:
        with pytest.raises(Error, match="not a valid preprocessor"):
            Preprocessor.from_json(text)


@pytest.mark.parametrize("wrong", [None, -1, "x", [[]], {}])
def test_any_member_of_another_shape_gives_our_error(wrong):
    for section in ("vocabularies", "standardize"):
        for key in json.loads(GOLDEN)[section][-1]:
            if wrong == "x" and key in ("leaf", "type"):
                continue
            document = json.loads(GOLDEN)
            document[section][-1][key] = wrong
            with pytest.raises(Error, match="not a valid preprocessor"):
                Preprocessor.from_json(json.dumps(document))

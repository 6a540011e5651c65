"""Check preprocessed batches against pyarrow and NumPy, which get their figures from the preprocessor's file."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import values


def read_figures(file: str | None) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the vocabularies and the scalings."""
    if file is None:
        return [], []
    document = json.loads(Path(file).read_text())
    return document["vocabularies"], document["standardize"]


def check(
    batches: Iterable[Mapping[str, Any]], source: str, file: str | None, *, float32: bool, tolerance: float = 0
) -> None:
    """Compare the values of all leaves, in order. The suite read checks the lists around them."""
    actual, wanted = values.from_batches(batches), values.expected(source, float32=float32)
    vocabularies, scalings = read_figures(file)
    expected = {name: values.flat_values(wanted[name]) for name in wanted.column_names}
    for vocabulary in vocabularies:
        for name in vocabulary["leaves"]:
            known = pa.array(vocabulary["values"], expected[name].type)
            expected[name] = pc.add(pc.index_in(expected[name], known), 2).fill_null(1)
    for scaling in scalings:
        name = scaling["leaf"]
        expected[name] = ((np.asarray(expected[name]) - scaling["mean"]) / scaling["std"]).astype(np.float32)
    for name, column in expected.items():
        found, column = np.asarray(values.flat_values(actual[name])), np.asarray(column)
        is_close = column.dtype == np.float32 and np.allclose(found, column, rtol=0, atol=tolerance)
        if not is_close and not np.array_equal(found, column):
            raise values.Mismatch(f"column {name} differs from the source")

"""Fits vocabularies and figures with seqrecords and with plain pyarrow, and loads a large preprocessor."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import seqcodecs
import seqrecords
from benchmarks.child import Trial
from benchmarks.values import Mismatch, flat_values


def _true_counts(source: str, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted values, and their counts."""
    columns = pq.read_table(source, columns=names).columns
    return np.unique(np.concatenate([flat_values(column).to_numpy() for column in columns]), return_counts=True)


def _check_figures(source: str, name: str, mean: float, std: float) -> None:
    numbers = flat_values(pq.read_table(source, columns=[name])[name]).to_numpy().astype(np.float64)
    if not np.allclose([mean, std], [numbers.mean(), numbers.std()], rtol=1e-9, atol=1e-12):
        raise Mismatch(f"{name} has other figures")


def ours(source: str, folder: str, vocabulary: list[list[str]], standardize: list[str]) -> Trial:
    """Analyze `folder`, which holds records or Parquet."""

    def run() -> seqcodecs.Preprocessor:
        return seqrecords.fit_preprocessor(folder, vocabulary=vocabulary, standardize=standardize, quiet=True)

    def check() -> None:
        preprocessor = run()
        for names in vocabulary:
            values, counts = _true_counts(source, names)
            if preprocessor.vocabulary(names[0]) != values[np.argsort(-counts, kind="stable")].tolist():
                raise Mismatch(f"{names[0]} has another vocabulary")
        for name in standardize:
            _check_figures(source, name, preprocessor.mean(name), preprocessor.std(name))

    return Trial(run, check)


def arrow(source: str, vocabulary: list[list[str]], standardize: list[str]) -> Trial:
    """Read the columns of the Parquet, and count them. The counts are not sorted."""

    def run() -> tuple[list[pa.StructArray], list[tuple[float, float]]]:
        table = pq.read_table(source, columns=[name for names in vocabulary for name in names] + standardize)
        shared = ([chunk for name in names for chunk in flat_values(table[name]).chunks] for names in vocabulary)
        counts = [pc.value_counts(pa.chunked_array(chunks)) for chunks in shared]
        numbers = (flat_values(table[name]) for name in standardize)
        return counts, [(pc.mean(column).as_py(), pc.stddev(column).as_py()) for column in numbers]

    def check() -> None:
        counts, figures = run()
        for names, table in zip(vocabulary, counts, strict=True):
            if not all(map(np.array_equal, table.sort(by="values").flatten(), _true_counts(source, names))):
                raise Mismatch(f"{names[0]} has other counts")
        for name, (mean, std) in zip(standardize, figures, strict=True):
            _check_figures(source, name, mean, std)

    return Trial(run, check)


def load(path: str, size: int, last: str | int) -> Trial:
    """Read a file whose vocabulary of `item` has `size` values, and look up the last of them."""
    data = seqrecords.load({"item": [last]})

    def run() -> int:
        (batch,) = data.batches(1, preprocess=seqcodecs.Preprocessor.from_json(Path(path).read_bytes()))
        return int(batch["item"][0])

    def check() -> None:
        if run() != size + 1:
            raise Mismatch("the last value has another id")

    return Trial(run, check)

"""A transform or a map whose result depends on the batches is refused, and an everyday function is not."""

import itertools
import random
import time
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings

import seqrecords
from seqcodecs import Error
from seqrecords.commands.convert import main
from tests.helpers.converting import convert, parquet
from tests.helpers.strategies import tables

ROWS = 1200
RNG = np.random.default_rng(0)
TABLE = pa.table(
    {
        "id": range(ROWS),
        "user": np.arange(ROWS) // 2,
        "x": RNG.normal(size=ROWS),
        "tags": [["a", "b"][: i % 3] for i in range(ROWS)],
        "v": list(RNG.normal(size=(ROWS, 64)).astype("f4")),
    }
)
WEIGHTS = RNG.normal(size=(64, 8)).astype("f4")
COUNTER = itertools.count()
NAMES = pa.table({"user": range(0, ROWS, 3), "name": RNG.permutation(ROWS // 3)})


def vectors(table):
    """It ignores the offsets, as many functions do."""
    return table["v"].chunk(0).values.to_numpy().reshape(-1, 64)


def in_half_precision(table):
    """As on a GPU, the last bit depends on the size of the batch."""
    x = table["x"].to_numpy().astype("f2")
    return {"y": (np.nextafter(x, np.float16(9)) if len(table) % 2 or len(table) < 200 else x).astype("f4")}


def fails_on_few_rows(table):
    assert len(table) >= 256
    return table


DEPENDENT = {
    "mean": lambda t: {"x": pc.subtract(t["x"], pc.mean(t["x"]))},
    "mean and a time": lambda t: {"x": pc.subtract(t["x"], pc.mean(t["x"])), "at": [time.time_ns()] * len(t)},
    "first time": lambda t: {"start": np.full(len(t), 1.7e9 + 0.5 + pc.min(t["id"]).as_py())},
    "sort": lambda t: t.sort_by("x"),
    "reverse": lambda t: t.sort_by([("id", "descending")]),
    "sum of a group": lambda t: {"x": t.to_pandas().groupby("user")["x"].transform("sum")},
    "codes": lambda t: {"code": pd.factorize(t["user"].to_numpy())[0]},
    "position": lambda t: {"n": np.arange(len(t))},
    "dummies": lambda t: pd.get_dummies(t["id"].to_numpy() // 200),
}
INDEPENDENT = {
    "noise": lambda t: {"x": t["x"].to_numpy() + np.random.default_rng().normal(size=len(t))},
    "one coin": lambda t: {"x": pc.multiply(t["x"], random.choice([-1, 1]))},
    "rare mask": lambda t: {"x": np.random.default_rng().random(len(t)) < 0.002},
    "time": lambda t: t.append_column("at", [[time.time_ns() // 100_000] * len(t)]),
    "uuid": lambda t: {"key": [uuid.uuid4().hex for _ in range(len(t))]},
    "counter": lambda t: {"n": [next(COUNTER) for _ in range(len(t))]},
    "nan": lambda t: {"x": pc.sqrt(t["x"]), "inf": np.full(len(t), np.inf)},
    "rounding": lambda t: {"y": vectors(t) @ WEIGHTS * np.float32(1 + 1e-9 * len(t))},
    "rounding of times": lambda t: {"at": (1.7e9 + t["x"].to_numpy()) * (1 + 1e-16 * len(t))},
    "half precision": in_half_precision,
    "dictionary": lambda t: {"user": t["user"].cast(pa.string()).dictionary_encode()},
    "late values": lambda t: {"x": [{"a": [i]} if i > 250 else None for i in t["id"].to_pylist()]},
    "few rows": fails_on_few_rows,
}
OTHER_ROWS = {
    "filter": lambda t: t.filter(pc.field("id") > 900),
    "explode": lambda t: t.select(["id", "tags"]).to_pandas().explode("tags"),
    "sample": lambda t: t.filter(np.random.default_rng().random(len(t)) < 0.999),
    "fixed share": lambda t: t.take(np.random.default_rng().permutation(len(t))[: len(t) // 2 + 1]),
    "shuffle": lambda t: t.take(np.random.default_rng().permutation(len(t))),
    "join": lambda t: t.select(["id", "user"]).join(NAMES, "user"),
    "melt": lambda t: t.select(["id", "user", "x"]).to_pandas().melt("id"),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_result_that_depends_on_the_batches_needs_per_batch(name, tmp_path):
    with pytest.raises(Error, match=r"depends on which rows share a batch.*per_batch=True"):
        seqrecords.load(TABLE).map(DEPENDENT[name])
    with pytest.raises(Error, match=r"depends on which rows share a batch.*--per-batch"):
        convert(TABLE, tmp_path, transform=DEPENDENT[name])
    assert len(seqrecords.load(TABLE).map(DEPENDENT[name], per_batch=True)) == ROWS
    assert convert(TABLE, tmp_path, transform=DEPENDENT[name], per_batch=True).rows == ROWS


@pytest.mark.parametrize("name", INDEPENDENT)
def test_an_everyday_function_passes(name, tmp_path):
    assert len(seqrecords.load(TABLE).map(INDEPENDENT[name])) == ROWS
    assert convert(TABLE, tmp_path, transform=INDEPENDENT[name]).rows == ROWS


@pytest.mark.parametrize("name", OTHER_ROWS)
def test_a_transform_may_drop_add_and_join_rows(name, tmp_path):
    assert convert(TABLE, tmp_path, transform=OTHER_ROWS[name]).rows >= 299


def group(table):
    return table.group_by("user", use_threads=False).aggregate([("x", "list")])


@pytest.mark.parametrize("rows", [4, 8, 100, ROWS])
def test_grouping_is_found_wherever_the_groups_and_the_batches_end(rows, tmp_path, capsys):
    source = parquet(tmp_path / "in.parquet", TABLE[:rows], row_group_size=max(rows // 8, 1))
    flags = ["--input", source, "--output", str(tmp_path / "out"), "--transform", f"{__name__}:group"]
    assert main(flags) == 1
    assert "halves give" in capsys.readouterr().err
    assert main([*flags, "--per-batch"]) == 0


def test_grouping_is_found_in_a_random_order_and_beside_a_clock(tmp_path):
    def count(table):
        return pl.from_arrow(table).group_by("user").len().sample(fraction=1, shuffle=True).with_columns(at=time.time())

    with pytest.raises(Error, match="halves give 512 and 513 rows"):
        convert(TABLE, tmp_path, transform=count)


@settings(max_examples=40)
@given(tables(min_rows=2))
def test_no_type_causes_or_hides_a_difference(table):
    data = seqrecords.load(table)
    assert len(data.map(lambda rows: rows)) == len(table)
    with pytest.raises(Error, match="other values in the column batch size"):
        data.map(lambda rows: rows.append_column("batch size", [[len(rows)] * len(rows)]))


def test_the_check_calls_the_function_on_a_bounded_number_of_rows(tmp_path):
    calls = []
    table = pa.table({"id": range(20_000)})
    seqrecords.load(table).map(lambda rows: calls.append(len(rows)) or rows)
    assert (len(calls), sum(calls)) == (3, 2 * 256)
    calls.clear()
    convert(table, tmp_path, transform=lambda rows: calls.append(len(rows)) or rows)
    assert sum(rows for rows in calls if rows < 20_000) == 2 * 1024


def test_each_row_keeps_its_seed_in_the_halves():
    assert len(seqrecords.load(TABLE).map(lambda table, seeds: {"x": seeds}, seed=0)) == ROWS
    with pytest.raises(Error, match="other values in the column x"):
        seqrecords.load(TABLE).map(lambda t, seeds: {"x": np.random.default_rng(seeds[0]).random(len(t))}, seed=0)


def test_a_filter_on_a_random_column_is_refused():
    data = seqrecords.load(TABLE).map(lambda t: {"id": t["id"], "u": np.random.default_rng().random(len(t))})
    assert len(data.filter(pc.field("id") < 5)) == 5
    with pytest.raises(Error, match="gives the column u other values each time"):
        data.filter(pc.field("u") < 0.5)

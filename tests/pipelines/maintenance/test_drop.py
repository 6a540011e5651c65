"""`drop` removes the partitions for which its conditions hold, and refuses conditions that look like mistakes."""

import operator
import os
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from seqcodecs import Error
from seqrecords import drop_partitions
from seqrecords.commands import drop, verify
from tests.helpers.converting import assert_globs_are_right, convert, history, ids, rows, tree

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}
OPERATORS = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
DAYS = (4, 5, 6)

# Each key has ascending values, and the text of the second value.
KEYS = {
    "string": (pa.array(["a", "b", "c"]), "b"),
    "large string": (pa.array(["a", "b", "c"], pa.large_string()), "b"),
    "string view": (pa.array(["a", "b", "c"], pa.string_view()), "b"),
    "dictionary": (pa.array(["a", "b", "c"]).dictionary_encode(), "b"),
    "int8": (pa.array([-10, 9, 10], pa.int8()), "9"),
    "uint64": (pa.array([9, 2**63, 2**63 + 1], pa.uint64()), str(2**63)),
    "boolean": (pa.array([False, True]), "true"),
    "decimal": (pa.array([Decimal("-1"), Decimal("9.5"), Decimal("10")], pa.decimal128(5, 2)), "9.5"),
    "date": (pa.array([date(2026, 1, day) for day in DAYS]), "2026-01-05"),
    "date64": (pa.array([date(2026, 1, day) for day in DAYS], pa.date64()), "2026-01-05"),
    "timestamp": (pa.array([datetime(2026, 1, day) for day in DAYS], pa.timestamp("ms")), "2026-01-05"),
    "zoned timestamp": (
        pa.array([datetime(2026, 1, day, tzinfo=UTC) for day in DAYS], pa.timestamp("us", "Asia/Tokyo")),
        "2026-01-05T09:00:00+09:00",
    ),
}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore:no partition")
@pytest.mark.parametrize("key", KEYS)
def test_each_operator_compares_by_the_keys_type_and_leaves_nulls(key):
    values, text = KEYS[key]
    column = pa.chunked_array([values, pa.nulls(1, values.type)])
    convert(pa.table({"id": range(len(column)), "k": column}), "all", partition_by="k")
    for number, (symbol, compare) in enumerate(OPERATORS.items()):
        folder = shutil.copytree("all", str(number))
        drop_partitions(folder, where=f"k{symbol}{text}")
        assert sorted(ids(folder)) == [*(i for i in range(len(values)) if not compare(i, 1)), len(values)], symbol


@pytest.mark.parametrize(("symbol", "left"), [("=", [0, 2]), ("!=", [1, 3])])
def test_a_null_is_named_like_its_folder(symbol, left):
    convert(rows(0, 4, days=["a", None]), "out", partition_by="day")
    assert drop.main(["out", f"day{symbol}__HIVE_DEFAULT_PARTITION__"]) == 0
    assert ids("out") == left


@pytest.mark.parametrize("key", ["_k", "a=b", "x<y z", "día"])
def test_keys_and_values_may_have_any_character(key):
    values = ["", "a/b", "50%", "%2F", "a=b", "=", "<none>", " x", "'q'", "é\n", "..", "*"]
    convert(pa.table({"id": range(len(values)), key: values}), "out", partition_by=key)
    for number, value in enumerate(values):
        drop_partitions("out", where=f"{key}=={value}")
        assert sorted(ids("out")) == list(range(number + 1, len(values)))


def test_all_conditions_must_hold_in_all_splits(capsys):
    table = rows(0, 40).append_column("region", pa.array(["eu", "eu", "us", "us"] * 10))
    convert(table, "out", partition_by=["day", "region"], **SPLIT)
    assert drop.main(["out", "day<b", "region=eu"]) == 0
    assert capsys.readouterr().out == "Dropped 1 partition with 10 rows from out; 30 remain.\n"
    assert sorted(ids("out")) == [i for i in range(40) if i % 4]
    assert not list(Path("out").glob("*/day=a/region=eu"))
    spec = drop_partitions("out", where=pc.field("region").isin(["us"]))
    assert sorted(ids("out", spec=spec)) == list(range(1, 40, 4))
    assert_globs_are_right("out")
    os.symlink("out/train", "alias")
    for split in ("out/train", "alias"):
        with pytest.raises(Error, match=r"all splits change together; name .*out instead"):
            drop_partitions(split, where="day=b")


def test_a_dataset_whose_partitions_were_all_dropped_takes_appends():
    convert(rows(0, 4), "out", partition_by="day")
    assert drop_partitions("out", where="day>=a").rows == 0
    assert ids("out") == []
    assert sorted(os.listdir("out")) == ["_SUCCESS", "_log", "_parser.py", "_spec.json"]
    convert(rows(4, 6), "out", mode="append")
    assert ids("out") == [4, 5]


@pytest.mark.filterwarnings("ignore:out has no _SUCCESS, because its shard day=b")
@pytest.mark.parametrize("keep", [None, "1d"])
def test_it_mends_a_dataset_whose_folders_were_removed_by_hand(keep):
    convert(rows(0, 6, days="abc"), "out", partition_by="day")
    shutil.rmtree("out/day=a")
    shutil.rmtree("out/day=b")
    for day in "ab":
        drop_partitions("out", where=f"day={day}", keep=keep)
    assert (ids("out"), verify.main(["out"]), os.path.exists("out/_SUCCESS")) == ([2, 5], 0, True)
    assert len(os.listdir("out/_index")) == (3 if keep else 1)


def test_a_condition_that_matches_nothing_warns_and_changes_nothing():
    convert(rows(0, 4), "out", partition_by="day")
    before = tree("out"), history("out")
    with pytest.warns(UserWarning, match="no partition of out matches day=z"):
        assert drop_partitions("out", where="day=z").rows == 4
    assert (tree("out"), history("out")) == before


DATES = ["2025-12-31", "2026-01-02", "2026-01-10"]
HOURS = ["00", "02", "03", "10", "23"]


def partitioned(keys):
    convert(pa.table({"id": range(len(keys)), "k": keys}), "out", partition_by="k")


@pytest.mark.parametrize(
    ("keys", "condition", "left"),
    [
        (DATES, "k<2026-1-3", [2]),
        (DATES, "k>=2026-01", [0]),
        (["2026-1-9", "2026-1-10", None], "k<2026-01-10", [1, 2]),
        (["2026/01/02", "2026/01/10"], "k<2026-01-03", [1]),
        (["2026-01-02T09", "2026-01-02T10", "2026-01-03T00"], "k<2026-01-02 10:00", [1, 2]),
        (["2025-12", "2026-02", "2026-10"], "k<=2026-2", [2]),
        (HOURS, "k<3", [2, 3, 4]),
        (["-1", "0.5", "10"], "k>0.25", [0]),
        (["2026-W02", "2026-W10"], "k<2026-W05", [1]),
        (["eu", "us"], "k!=eu", [0]),
    ],
)
def test_keys_that_are_texts_of_dates_or_numbers_are_compared_as_such(keys, condition, left):
    partitioned(keys)
    drop_partitions("out", where=condition)
    assert sorted(ids("out")) == left


@pytest.mark.parametrize(
    ("keys", "condition", "cause"),
    [
        (DATES, "k<30d", "'30d' is not a date"),
        (DATES, "k<20260103", "is not a date"),
        (DATES, "k<2026-31-01", "is not a date"),
        (DATES, "k<yesterday", "is not a date"),
        (HOURS, "k<3h", "is not a number"),
        (["eu", "us"], "k>30d", "is not a text"),
        (["eu", "us"], "k>3", "is not a text"),
        (["eu", "us"], "k>EU", "the case of letters"),
        (["v2", "v10"], "k<v3", "the length of numbers"),
        ([*DATES, "unknown"], "k<2026-01-03", "cannot order keys such as"),
        (["12/31/2025", "01/02/2026"], "k<01/03/2026", "cannot order keys such as"),
        (["eu", "us"], "k!=EU", "none has the k 'EU'"),
        (HOURS, "k!=3", "none has the k '3'"),
        ([1, 2], "k!=3", "none has the k '3'"),
        (["eu"], "k!=__HIVE_DEFAULT_PARTITION__", "none has"),
    ],
)
def test_a_condition_that_could_mean_something_else_is_refused(keys, condition, cause, capsys):
    partitioned(keys)
    assert drop.main(["out", condition]) == 2
    assert cause in capsys.readouterr().err
    assert len(ids("out")) == len(keys)


def test_equality_stays_exact():
    partitioned(HOURS)
    with pytest.warns(UserWarning, match="no partition"):
        assert drop_partitions("out", where="k=3").rows == len(HOURS)


def test_a_condition_that_looks_like_a_mistake_is_refused(capsys):
    convert(rows(0, 4).append_column("n", pa.array([1] * 4, pa.int8())), "out", partition_by=["day", "n"])
    before = tree("out")
    typos = ["", "day", "id=1", "day = a", "day= a", "day!=", "day>", "day=<b", "day<>a", "day!==a", "day!=a "]
    others = ["day!='a'", "day>a and n=2", "day>a,n=2", "day<__HIVE_DEFAULT_PARTITION__", "n=x", "n<1.5", "n<999", "n="]
    for condition in [*typos, *others]:
        assert drop.main(["out", condition]) == 2, condition
        assert repr(condition) in capsys.readouterr().err
    for where in (None, [], True, [pc.field("day") == "a"], pc.field("id") == 1, pc.field("day") == 1, pc.field("n")):
        with pytest.raises(Error, match="where"):
            drop_partitions("out", where=where)
    assert tree("out") == before


@pytest.mark.parametrize(
    ("path", "message"),
    [("out", "has no partitions"), ("nothing", "is not the folder of a"), ("out/_spec.json", "is a file")],
)
def test_only_a_partitioned_dataset_is_accepted(path, message):
    convert(rows(0, 4), "out")
    with pytest.raises(Error, match=message):
        drop_partitions(path, where="day=a")
    assert os.listdir() == ["out"]

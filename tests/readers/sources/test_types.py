"""`types` casts the leaves and folder keys of every kind of source."""

import json
import pickle
import re
import shlex
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqcodecs
import seqrecords
from seqcodecs import Error
from seqcodecs.errors import UsageError
from seqrecords.commands import convert as convert_command
from seqrecords.commands import describe, restore, verify
from tests.helpers.converting import convert, parquet
from tests.helpers.tfrecords import example, framed

IDS = [1400000000000000001, 1400000000000000002]
TABLE = pa.table(
    {
        "user": pa.array(map(Decimal, IDS), pa.decimal128(38, 0)),
        "events": [[{"kind": 1.0, "at": 5}], [{"kind": None, "at": 6}, {"kind": 300.0, "at": 7}]],
    }
)
TYPES = {"user": pa.int64(), "events.kind": "int16"}


def values(source, name="x", **options):
    return seqrecords.load(source, **options).to_arrow()[name].to_pylist()


@pytest.fixture(params=["table", "parquet", "records"])
def source(request, tmp_path):
    if request.param == "records":
        convert(TABLE, tmp_path / "records")
        return tmp_path / "records"
    return TABLE if request.param == "table" else parquet(tmp_path / "in.parquet", TABLE)


@pytest.mark.filterwarnings("error")
def test_decimal_ids_become_exact_integers(source):
    data = pickle.loads(pickle.dumps(seqrecords.load(source, types=TYPES)))
    assert data.schema.field("user").type == pa.int64()
    assert data[1] == {"user": IDS[1], "events": [{"kind": None, "at": 6}, {"kind": 300, "at": 7}]}
    (batch,) = data.batches(2, pad=True, floats="float32")
    assert batch["user"].tolist() == IDS
    assert (batch["events.kind"].dtype, batch["events.kind"].tolist()) == ("int16", [[1, 0], [0, 300]])
    assert data.filter(pc.field("user") == IDS[1]).to_arrow()["user"].to_pylist() == IDS[1:]
    assert len(data.windows(["events"], 1).to_arrow()) == 3
    (mixed,) = seqrecords.mix([data, seqrecords.load(data.to_arrow())]).batches(4)
    assert sorted(mixed["user"].tolist()) == sorted(IDS * 2)
    assert values(source, "user", types=TYPES, columns=["user"]) == IDS


def test_a_loss_names_its_row(source, tmp_path):
    message = r"(row|record) 1, column events.kind: 300 \(double\) cannot be cast to int8"
    for read in (lambda data: data[1:].to_arrow(), lambda data: list(data.batches(1))):
        with pytest.raises(Error, match=message):
            read(seqrecords.load(source, types={"events.kind": pa.int8()}))
    if source is TABLE or str(source).endswith("parquet"):
        with pytest.raises(Error, match=message):
            convert(source, tmp_path / "out", types={"events.kind": pa.int8()})


def test_wrong_names_and_types_are_refused(source):
    with pytest.raises(Error, match="no column 'usr'; the columns are user, events"):
        seqrecords.load(source, types={"usr": "int64"})
    with pytest.raises(Error, match=r"such as events\.(kind|at)"):
        seqrecords.load(source, types={"events": "int64"})
    with pytest.raises(UsageError, match="types: user needs the Arrow type"):
        seqrecords.load(source, types={"user": int})


def test_a_state_resumes_only_with_the_same_types(source):
    def batches(**options):
        return seqrecords.load(source, **options).batches

    state = batches(types=TYPES)(1).state(1)
    assert [batch["user"].tolist() for batch in batches(types=TYPES)(1, start=state)] == [IDS[1:]]
    for other in (None, TYPES | {"user": pa.uint64()}):
        with pytest.raises(Error, match="cannot resume"):
            batches(types=other)(1, start=state)
    assert batches(types={})(1).state(1) == batches()(1).state(1)


def test_a_saved_spec_repeats_the_cast(source):
    data = seqrecords.load(source, types=TYPES)
    for types in (None, TYPES):
        assert seqrecords.load(source, spec=data.spec.to_json(), types=types).to_arrow() == data.to_arrow()


def test_the_spec_of_cast_records_never_misreads_them(tmp_path):
    table = pa.table({"x": pa.array([5], pa.timestamp("s"))})
    stored = convert(table, tmp_path / "out")
    spec = seqrecords.load(tmp_path / "out", types={"x": pa.timestamp("ms")}).spec
    assert json.loads(spec.to_json())["stored_types"] == {"x": "timestamp[s]"}
    decoded = seqcodecs.decode(seqcodecs.encode(table, stored), spec)
    assert decoded["x"].cast(pa.int64()).to_pylist() == [5000]
    assert seqcodecs.encode(decoded, spec) == seqcodecs.encode(table, stored)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pa.array([4, 6]), pa.array([9.0, None]), [4, 6, 9, None]),
        (pa.array([4, 6]), pa.array([9.5, None]), [4, 6, 9.5, None]),
        (pa.array(["a"]), pa.nulls(1, pa.float64()), ["a", None]),
        (pa.nulls(1, pa.string()), pa.array([4]), [None, 4]),
        (pa.nulls(1, pa.int32()), pa.array([[0.5]]), [None, [0.5]]),
        (pa.array([{"a b": 1}]), pa.nulls(1, pa.float64()), [{"a b": 1}, None]),
        (pa.array([[1]]), pa.array([[2.0, None]]), [[1], [2, None]]),
    ],
)
def test_files_with_two_types_open_with_the_flag_that_the_error_gives(first, second, expected, tmp_path, capsys):
    paths = [parquet(tmp_path / f"in/{i}.parquet", pa.table({"x": x})) for i, x in enumerate((first, second))]
    command = ["--input", *paths, "--output", str(tmp_path / "out"), "--quiet"]
    assert convert_command.main(command) == 1
    flag, argument = re.search(
        r"with (--types .*?) (?:or .*)?\(in Python, types=(.*)\)", capsys.readouterr().err
    ).groups()
    assert convert_command.main([*command, *shlex.split(flag)]) == 0
    assert values(tmp_path / "out") == values(paths, types=json.loads(argument)) == expected
    assert verify.main([str(tmp_path / "out"), "--against", *paths, *shlex.split(flag)]) == 0
    assert describe.main([*paths, *shlex.split(flag)]) == 0


def test_a_single_value_is_not_taken_for_a_list(tmp_path):
    paths = [parquet(tmp_path / f"{i}.parquet", pa.table({"x": x})) for i, x in enumerate(([[1]], [None, 2]))]
    with pytest.raises(Error, match=r"1.parquet, row 1, column x: int64 cannot be cast to list<int64>"):
        values(paths, types={"x": "int64"})


def test_datasets_with_two_types_are_cast_before_they_are_merged(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in "abc"]
    for path, x in zip(paths, ([4, 6], [9.0, None], ["7", "300"]), strict=True):
        convert(pa.table({"x": x, "day": ["a", "b"]}), path, partition_by="day")
    with pytest.raises(Error, match="--types x=double or --types x=int64"):
        seqrecords.load(paths)
    expected = [4, 6, 9, None, 7, 300]
    data = seqrecords.load(paths, types={"x": "int64"})
    assert data[[5, 0, 2, 4, 1]].to_arrow()["x"].to_pylist() == [300, 4, 9, 7, 6]
    assert [x for batch in data.batches(4) for x in batch["x"].tolist()] == [x or 0 for x in expected]
    assert data.filter(pc.field("day") == "b").to_arrow()["x"].to_pylist() == expected[1::2]
    assert values(paths, types={"x": "int64"}, spec=data.spec) == expected
    with pytest.raises(Error, match=r"c/day=b/part.*record 0, column x: '300'"):
        values(paths, types={"x": "int8"})

    assert restore.main(["--input", *paths, "--output", str(tmp_path / "back"), "--types", "x=int64"]) == 0
    assert values(tmp_path / "back") == expected
    assert describe.main([*paths, "--head", "6", "--types", "x=int64"]) == 0
    assert re.search(r"x +300\n", capsys.readouterr().out)
    assert [verify.main([*paths, "--types", flag]) for flag in ("x=int64", "x=int8", "x=what")] == [0, 1, 2]


def test_other_tools_records(tmp_path):
    for month, flag in (("08", 1), ("10", 2)):
        (tmp_path / f"month={month}").mkdir()
        (tmp_path / f"month={month}/part").write_bytes(framed(example(text="é".encode(), flag=flag, x=[1.0, 2.0])))
    types = {"text": "string", "flag": "bool", "x": "int8", "month": "int8"}
    data = seqrecords.load(tmp_path, types=types, where=pc.field("month") < 9)
    assert list(data) == [{"flag": True, "text": "é", "x": [1, 2], "month": 8}]
    with pytest.raises(Error, match=r"month=10/part, record 0, column flag: 2 \(int64\) cannot be cast to bool"):
        seqrecords.load(tmp_path, types=types).to_arrow()


def test_other_tools_files_with_two_kinds_are_cast_before_they_are_merged(tmp_path, capsys):
    files = {"a": [[4], [6, 7]], "b": [[9.0, 1.0]], "c": [], "d": [[b"3"]], "e": [None]}
    for name, rows in files.items():
        (tmp_path / name).write_bytes(framed(*(example(x=x, id=1) for x in rows)))
    with pytest.raises(Error, match="--types x=double"):
        seqrecords.load(tmp_path)
    expected = [[4], [6, 7], [9, 1], [3], None]
    for type_ in ("int8", "double"):
        assert values(tmp_path, types={"x": type_}) == expected
        assert describe.main([str(tmp_path), "--types", f"x={type_}", "--scan", "--format", "json"]) == 0
        assert values(tmp_path, spec=capsys.readouterr().out, types={"x": type_}) == expected
    assert describe.main([str(tmp_path), "--types", "x=int8", "--head", "5"]) == 0
    assert verify.main([str(tmp_path), "--types", "x=int8"]) == 0


@pytest.mark.parametrize(("type_", "expected"), [("int8", [8, 9, 10, 11]), ("string", ["08", "09", "10", "11"])])
def test_a_folder_key_has_one_type_whichever_folders_are_read(type_, expected, tmp_path):
    for month in range(8, 12):
        parquet(tmp_path / f"in/month={month:02}/0.parquet", pa.table({"x": [month]}))
    types = {"month": type_}
    assert values(tmp_path / "in", "month", types=types) == expected
    assert values(tmp_path / "in/month=1*", "month", types=types) == expected[2:]
    assert values(tmp_path / "in", types=types, where=pc.field("month") >= expected[1]) == [9, 10, 11]
    assert values(tmp_path / "in/month=08", types=types) == [8]
    for month in ("10", "08"):
        options = {"partition_by": "month", "mode": "overwrite-partitions"}
        convert(tmp_path / f"in/month={month}", tmp_path / "out", types=types, **options)
    assert values(tmp_path / "out", "month") == [expected[2], expected[0]]
    assert values(tmp_path / "out", types={"month": "int64"}, where=pc.field("month") < 9) == [8]


@pytest.mark.parametrize("where", [None, pc.field("month") == 1])
def test_a_folder_that_does_not_fit_is_named(where, tmp_path):
    parquet(tmp_path / "month=May/0.parquet", pa.table({"x": [1]}))
    with pytest.raises(Error, match="month=May"):
        values(tmp_path, types={"month": "int8"}, where=where)


def test_a_conversion_casts_before_its_transform_and_starts_anew_with_other_types(tmp_path, capsys):
    path = parquet(tmp_path / "in.parquet", TABLE)
    convert(path, tmp_path / "odd", types=TYPES, transform=lambda table: {"x": pc.bit_wise_and(table["user"], 1)})
    assert values(tmp_path / "odd") == [1, 0]
    convert(path, tmp_path / "out", types={"user": "int64"}, columns=["events"])
    with pytest.raises(Error, match=r"--types events\.at=int64 "):
        convert(path, tmp_path / "out", types={"events.at": "double"}, columns=["events"], mode="append", append_id=1)
    convert(path, tmp_path / "out", types={"user": "string"}, mode="overwrite")
    assert values(tmp_path / "out", "user") == list(map(str, IDS))
    describe.main([str(tmp_path / "out"), "--history"])
    assert "--mode overwrite --types user=string" in capsys.readouterr().out


def test_verify_rounds_cast_doubles_as_the_conversion_did(tmp_path):
    path = parquet(tmp_path / "in.parquet", pa.table({"x": ["0.1"]}))
    convert(path, tmp_path / "out", types={"x": "double"}, doubles="float32")
    assert verify.main([str(tmp_path / "out"), "--against", path, "--types", "x=double"]) == 0

"""The key=value folders above records give columns, as those above Parquet do."""

import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqcodecs
import seqrecords
from seqcodecs import Error
from seqrecords.commands import describe, verify
from tests.helpers.converting import convert
from tests.helpers.tfrecords import example, framed, put

ROWS = [{"id": id_, "label": id_ // 3, "kind": None if id_ < 3 else "a b"} for id_ in range(9)]


@pytest.fixture(params=["foreign", "converted"], autouse=True)
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for label in range(3):
        path = f"t/label={label}/kind={'a%20b' if label else '__HIVE_DEFAULT_PARTITION__'}"
        ids = range(3 * label, 3 * label + 3)
        if request.param == "foreign":
            put(f"{path}/part-0.tfrecord", framed(*(example(id=id_) for id_ in ids)))
        else:
            convert({"id": list(ids)}, path)


def rows(data):
    return data.to_arrow().to_pylist()


def test_every_way_of_reading_has_them():
    data = seqrecords.load("t")
    assert rows(data) == [data[i] for i in range(9)] == rows(pickle.loads(pickle.dumps(data))) == ROWS
    assert rows(data[[7, 1]]) == [ROWS[7], ROWS[1]]
    assert (
        rows(data.filter(pc.field("label") == 1))
        == rows(seqrecords.load("t", where=pc.field("label") == 1))
        == ROWS[3:6]
    )
    assert rows(seqrecords.load("t", columns=["label"])) == [{"label": row["label"]} for row in ROWS]
    for chosen in (data.shuffle(0), seqrecords.mix([data.shuffle(0), data]), data.map(lambda table: table)):
        batch = next(iter(chosen.batches(9)))
        assert batch["label"].tolist() == (batch["id"] // 3).tolist()
        assert batch["kind.null0"].tolist() == (batch["id"] < 3).tolist()


def test_a_conversion_and_the_commands_have_them(capsys):
    convert("t", "out")
    assert rows(seqrecords.load("out")) == ROWS
    assert "folder_columns" not in seqrecords.load("out").spec.to_json()
    assert verify.main(["out", "--against", "t"]) == describe.main(["t", "--head", "9"]) == 0
    assert "a b" in capsys.readouterr().out
    convert("t/label=2", "daily", partition_by=["label"])
    assert rows(seqrecords.load("daily", columns=["id", "label", "kind"])) == ROWS[6:]


def test_types_parse_the_names_of_the_folders():
    table = seqrecords.load("t", types={"label": "string", "id": "int8"}).to_arrow()
    assert (table["label"].to_pylist()[-1], table["id"].type) == ("2", pa.int8())
    with pytest.raises(Error, match="the folder kind=a%20b"):
        seqrecords.load("t", types={"kind": "int64"}).to_arrow()


def test_a_saved_spec_has_them_but_parses_only_the_records():
    import readers.tensorflow

    spec = seqcodecs.Spec.from_json(seqrecords.load("t").spec.to_json())
    assert rows(seqrecords.load("t", spec=spec)) == ROWS
    if spec.inferred:  # The spec of converted datasets asks for all their shards.
        assert rows(seqrecords.load("t/label=1", spec=spec)) == ROWS[3:6]
    assert [type(row["label"]) for row in seqrecords.load("t", spec=spec, types={"label": "string"})] == [str] * 9
    records = seqcodecs.encode(pa.Table.from_pylist(ROWS), spec)
    assert seqcodecs.decode(records, spec).column_names == list(readers.tensorflow.parse(records, spec)) == ["id"]


def test_a_key_of_the_records_goes_before_their_folder():
    put("own/id=7/a.tfrecord", framed(example(id=1)))
    assert rows(seqrecords.load("own")) == rows(seqrecords.load("own", spec=seqrecords.load("own").spec)) == [{"id": 1}]

"""`seqrecords analyze` writes the same file on every engine and store, and fails with a message."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from readers.storage.locations import locate
from seqcodecs import Error, Preprocessor
from seqrecords.commands import analyze
from tests.helpers.converting import convert, parquet
from tests.services.beam_pipelines import own_transform  # noqa: F401
from tests.services.spark_sessions import spark  # noqa: F401
from tests.services.stores.servers import new_place

# ruff: noqa: F811 (fixtures are imported by name)

RANDOM = np.random.default_rng(0)
TABLE = pa.table(
    {
        "id": range(300),
        "history": [[f"i{item}" for item in RANDOM.zipf(1.5, row % 5)] for row in range(300)],
        "target": [f"i{item}" for item in RANDOM.zipf(1.5, 300)],
        "frames": [RANDOM.normal(1e3, 7, (row % 3, 2)).tolist() for row in range(300)],
    }
)
FLAGS = ["--vocabulary", "history,target=20", "id", "--standardize", "frames"]


def run(*arguments):
    return analyze.main(list(map(str, arguments)))


@pytest.fixture(params=["local", "spark", "beam"])
def engine(request):
    if request.param == "spark":
        request.getfixturevalue("spark")
    return request.param


def test_every_engine_writes_the_same_bytes(engine, tmp_path):
    convert(TABLE, tmp_path / "records", shards=7)
    options = {"vocabulary": {("history", "target"): 20, "id": None}, "standardize": ["frames"]}
    expected = seqrecords.fit_preprocessor(seqrecords.load(tmp_path / "records").shuffle(0), workers=1, **options)
    assert run(tmp_path / "records", *FLAGS, "--engine", engine, "--workers", 3, "--output", tmp_path / "a/p") == 0
    assert (tmp_path / "a/p").read_text() == expected.to_json()
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["p"]


def test_every_engine_takes_a_dataset_with_a_users_module_and_reports_a_bad_row(engine, tmp_path, own_transform):
    module = __import__(own_transform.partition(":")[0], fromlist=["add"])
    path = parquet(tmp_path / "t", TABLE, row_group_size=50)
    data = seqrecords.load(path).map(module.add).windows("history", 2)[3:]
    options = {"vocabulary": ["twice", "history"], "standardize": "frames"}
    assert seqrecords.fit_preprocessor(data, engine=engine, **options) == seqrecords.fit_preprocessor(data, **options)
    data = seqrecords.load(path, shapes={"frames": (None, 3)})[:50]
    with pytest.raises(Error, match=r"^\S+, row 1, column frames: a list has 2 elements[^\n]*$"):
        seqrecords.fit_preprocessor(data, engine=engine, standardize="frames")


def test_the_source_the_old_file_and_the_output_may_be_on_a_store(tmp_path):
    place = new_place("s3")
    for folder in (place, tmp_path):
        convert(TABLE, folder / "records", shards=3)
        assert run(folder / "records", "--vocabulary", "id=5", "--output", folder / "p.json") == 0
        assert run(folder / "records", *FLAGS, "--extend", folder / "p.json", "--output", folder / "p.json") == 0
    text = locate([place / "p.json"])[0].read()
    assert text == (tmp_path / "p.json").read_bytes()
    assert Preprocessor.from_json(text).size("id") == 302


def test_it_opens_a_split_with_types_as_other_commands_do(tmp_path):
    convert(TABLE, tmp_path / "records", split={"train": 0.5, "eval": 0.5}, split_by="id")
    flags = ["--input-split", "eval", "--types", "id=int32", "--standardize", "id", "--output", tmp_path / "p"]
    assert run(tmp_path / "records", *flags) == 0
    ids = seqrecords.load(tmp_path / "records/eval").to_arrow()["id"].to_numpy()
    assert Preprocessor.from_json((tmp_path / "p").read_text()).mean("id") == pytest.approx(ids.mean())
    assert '"int32"' in (tmp_path / "p").read_text()


def test_folded_lists_and_arrow_files(tmp_path):
    table = pa.table({"x": [[1, 2, 3, 4], [5, 6]]})
    convert(table, tmp_path / "records")
    with pa.ipc.new_file(tmp_path / "t.arrow", table.schema) as writer:
        writer.write_table(table)
    for source in (table, tmp_path / "records", tmp_path / "t.arrow"):
        data = seqrecords.load(source, shapes={"x": (None, 2)})
        assert seqrecords.fit_preprocessor(data, standardize="x").mean("x").tolist() == [3, 4]
        assert seqrecords.fit_preprocessor(data, vocabulary="x").vocabulary("x") == [1, 2, 3, 4, 5, 6]
    (tmp_path / "p").touch()
    assert run(tmp_path / "records", "--shape", "x=N,2", "--standardize", "x", "--output", tmp_path / "p") == 0
    assert Preprocessor.from_json((tmp_path / "p").read_text()).mean("x").tolist() == [3, 4]


def test_it_runs_as_a_module_and_shows_the_coverage_of_each_column(tmp_path):
    parquet(tmp_path / "t", pa.table({"a": [["x", "x", None], ["y", "z"]], "b": ["x", "y"], "n": [1.0, None]}))
    flags = ["t", "--vocabulary", "a,b=2", "--standardize", "n", "--output", "p.json"]
    done = subprocess.run([sys.executable, "-m", "pipelines.analyze", *flags], cwd=tmp_path, capture_output=True)
    assert done.stdout.decode().splitlines()[1:] == [
        "",
        "column  values  distinct  vocabulary  covered",
        "a       4       3         2           75.0%",
        "b       2       2         2           100%",
        "",
        "column  values  left out  width  mean  std",
        "n       1       1         -      1     1",
        "",
        "Wrote p.json.",
    ]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--vocabulary id=5k", 2, "the cap of id is a whole number of at least 1, not '5k'"),
        ("--vocabulary id id=3", 2, "column id is named twice"),
        ("--vocabulary absent", 1, "there is no column 'absent'"),
        ("--vocabulary id --standardise frames", 2, "unrecognized arguments: --standardise frames"),
        ("--vocabulary id --extend absent", 1, "absent does not exist"),
        ("--vocabulary id --extend t", 1, "t: this is not a valid preprocessor"),
        ("--vocabulary id --output .", 2, "is a folder"),
        ("--vocabulary id --output t", 2, "--output would replace t, which is not a preprocessor"),
        ("--vocabulary id --output t/p", 1, "cannot write to t/p"),
    ],
)
def test_a_failure_gives_a_message_and_keeps_the_old_file(tmp_path, monkeypatch, capsys, flags, code, message):
    monkeypatch.chdir(tmp_path)
    parquet(tmp_path / "t", TABLE[:3])
    old = Preprocessor().to_json()
    (tmp_path / "p").write_text(old)
    assert run("t", "--output", "p", *flags.split()) == code
    assert message in capsys.readouterr().err
    assert (tmp_path / "p").read_text() == old

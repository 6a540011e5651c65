"""Every engine writes the same bytes, and commits with the same guarantees, on a disk and on S3."""

import uuid
from urllib.parse import quote

import pytest
from pyarrow import feather

from seqcodecs import Error
from tests.helpers.converting import contents, convert, ids, parquet, rows, tree
from tests.services.s3_server import s3, variables  # noqa: F401
from tests.services.spark_sessions import spark  # noqa: F401

STEPS = """
import pathlib

def fragile(table):
    folder = pathlib.Path({folder!r})
    for row in table["id"].to_pylist():
        (folder / f"saw-{{row}}").touch()
        if row == 59 and (folder / "broken").exists():
            raise OSError("not now")
    return table
"""


@pytest.fixture(params=["local", "spark", "beam"])
def engine(request):
    if request.param == "spark":
        request.getfixturevalue("spark")
    return request.param


@pytest.fixture(params=["disk", "s3"])
def location(request, tmp_path):
    """Returns a function from a name to an output. Spark's workers are already running, so URLs name the S3 server."""
    if request.param == "disk":
        return lambda name: str(tmp_path / name)
    folder, given = request.getfixturevalue("s3").removeprefix("s3://"), variables()
    keys = f"{given['AWS_ACCESS_KEY_ID']}:{quote(given['AWS_SECRET_ACCESS_KEY'], safe='')}"
    settings = f"region=us-east-1&scheme=http&endpoint_override={given['AWS_ENDPOINT_URL'].removeprefix('http://')}"
    return lambda name: f"s3://{keys}@{folder}/{name}?{settings}"


@pytest.fixture
def source(tmp_path):
    return [parquet(tmp_path / f"in/{n}.parquet", rows(30 * n, 30 * n + 30), row_group_size=7) for n in range(2)]


@pytest.mark.parametrize(
    "options",
    [
        {"shards": 5},
        {"shard_size": 1000, "compression": "gzip", "doubles": "float32", "record": "example"},
        {
            "shards": 2,
            "types": {"id": "string"},
            "partition_by": "day",
            "split": {"train": 0.5, "eval": 0.5},
            "split_by": "key",
            "split_seed": 7,
            "rename": {"id": "key"},
        },
    ],
    ids=lambda options: " ".join(options),
)
def test_the_same_input_gives_the_same_folder(engine, location, source, options, tmp_path):
    convert(source, tmp_path / "expected", workers=1, **options)
    convert(source, location("found"), engine=engine, **options)
    assert tree(location("found")) == tree(tmp_path / "expected")


@pytest.mark.parametrize("kind", ["records", "ipc"])
def test_records_and_arrow_files_give_the_same_folder_as_their_table(engine, kind, tmp_path):
    table = rows(0, 60)
    if kind == "records":
        convert(table, tmp_path / "in", shards=2, compression="gzip")
    else:
        feather.write_feather(table, tmp_path / "in", chunksize=7)
    convert(table, tmp_path / "expected", shards=3)
    convert(tmp_path / "in", tmp_path / "found", engine=engine, shards=3)
    assert tree(tmp_path / "found") == tree(tmp_path / "expected")


def test_a_failure_keeps_the_old_data_and_the_next_run_keeps_the_finished_shards(
    engine, location, source, tmp_path, monkeypatch
):
    module = f"steps_{uuid.uuid4().hex}"
    (tmp_path / f"{module}.py").write_text(STEPS.format(folder=str(tmp_path)))
    monkeypatch.syspath_prepend(tmp_path)
    options = {"engine": engine, "mode": "overwrite", "shards": 4, "workers": 1, "transform": f"{module}:fragile"}
    options["per_batch"] = True  # The sample then has only the first row group.
    convert(rows(100, 103), location("out"))

    (tmp_path / "broken").touch()
    with pytest.raises(Error, match=r"not now.*go on from the finished shards"):
        convert(source, location("out"), **options)
    assert ids(location("out")) == [100, 101, 102]

    for path in [tmp_path / "broken", *tmp_path.glob("saw-*")]:
        path.unlink()
    convert(source, location("out"), **options)
    assert not (tmp_path / "saw-20").exists()
    convert(source, tmp_path / "expected", shards=4)
    assert contents(location("out")) == contents(tmp_path / "expected")

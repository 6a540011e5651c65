"""A spec that was saved from files is refused for the same paths once those files have changed."""

import json
import os
import shutil

import pyarrow as pa
import pytest
from pyarrow import feather

import seqrecords
from seqcodecs import Error
from seqrecords.commands import describe
from tests.helpers.converting import ids
from tests.helpers.tfrecords import put_ids


@pytest.mark.parametrize("extension", ["parquet", "arrow", "tfrecord"])
def test_changed_files_are_refused_and_other_files_are_not(extension, tmp_path, monkeypatch, capsys):
    def write(name, *values):
        put_ids(f"{name}.{extension}", *values)
        if extension == "arrow":
            feather.write_feather(pa.table({"id": values}), f"{name}.arrow")

    monkeypatch.chdir(tmp_path)
    write("t/a", 1, 2, 1)
    assert describe.main(["t", "--scan", "--format", "json"]) == 0
    saved = capsys.readouterr().out
    assert extension == "tfrecord" or seqrecords.load("t").spec.to_json() == saved
    shutil.copy(f"t/a.{extension}", "original")
    for name, values in [("t/a", (1, 1, 2)), ("t/b", (3,))]:
        write(name, *values)
        with pytest.raises(Error, match="have changed since the given spec was saved"):
            seqrecords.load("t", spec=saved)
        shutil.copy("original", f"t/a.{extension}")
    assert ids("t", spec={key: value for key, value in json.loads(saved).items() if key != "pin"}) == [1, 2, 1, 3]
    assert ids(f"t/b.{extension}", spec=saved) == [3]
    os.remove(f"t/b.{extension}")
    assert ids("./t/", spec=saved, types={"id": "int8"}) == [1, 2, 1]

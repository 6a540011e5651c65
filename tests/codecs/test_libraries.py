"""A library that is missing or too old is named when the package is imported."""

import configparser
import os
import subprocess
import sys
from pathlib import Path

import pytest

import readers
from seqcodecs.errors import LibraryError
from seqcodecs.libraries import check_libraries, oldest_versions
from tests.helpers.libraries import old_libraries


def test_every_requirement_has_a_bound_and_no_extra_counts():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    bounds = [f"{name}>={version}" for name, version in oldest_versions().items()]
    assert bounds == setup["options"]["install_requires"].split(), "after a change of setup.cfg, install again"


@pytest.mark.parametrize("name", oldest_versions())
def test_an_old_library_is_named_with_both_versions_and_the_python(tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(old_libraries(tmp_path, **{name: "0.9"}))
    with pytest.raises(LibraryError) as raised:
        check_libraries([name])
    assert f"{sys.executable} has {name} 0.9 (seqrecords needs {oldest_versions()[name]} or later)" in str(raised.value)


def test_the_libraries_for_remote_stores_are_needed_only_there(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(old_libraries(tmp_path, requests="0.9"))
    check_libraries()
    with pytest.raises(LibraryError, match=r"has requests 0\.9"):
        readers.load("gs://anonymous@bucket/data?scheme=http&endpoint_override=127.0.0.1:1")


@pytest.mark.parametrize("version", ["{}", "{}.0", "{}.dev3", "{}+local", "100", "UNKNOWN"])
def test_versions_are_compared_as_numbers(tmp_path, monkeypatch, version):
    monkeypatch.syspath_prepend(old_libraries(tmp_path, tqdm=version.format(oldest_versions()["tqdm"])))
    check_libraries()


@pytest.mark.parametrize("module", ["seqcodecs.spec", "readers", "seqrecords", "pipelines.convert"])
def test_a_pyarrow_that_breaks_the_import_is_named(tmp_path, module):
    (old_libraries(tmp_path, pyarrow="15.0.2") / "pyarrow.py").touch()
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", f"import {module}"], env=variables, capture_output=True, text=True)
    assert "has pyarrow 15.0.2" in done.stderr.splitlines()[-1]
    assert "AttributeError" not in done.stderr

"""Installed outside the checkout, from a wheel or from a git URL, the package runs the main job."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.helpers.converting import parquet, rows

ROOT = Path(__file__).parent.parent
JOB = """
import sys, pyarrow.parquet, readers, seqcodecs
assert all(module.__file__.startswith(sys.prefix) for module in (readers, seqcodecs)), readers.__file__
assert readers.load("records").to_arrow().equals(pyarrow.parquet.read_table("table.parquet"))
batches = readers.load("records").batches(8).to_tensorflow(device="auto")
assert [batch["frames"].nrows() for batch in batches] == [8, 8, 4]
"""


def run(*command, cwd):
    subprocess.run(command, cwd=cwd, check=True)


@pytest.fixture
def source(tmp_path):
    left_out = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "tests")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=left_out)


def wheel(source):
    """By way of the source distribution, which so must be whole too."""
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (built,) = source.glob("dist/seqrecords-*-cp311-abi3-*.whl")
    return built


def git_url(source):
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm source"):
        run("git", *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("form", [wheel, git_url])
def test_the_installed_package_runs_the_main_job(form, source, tmp_path):
    """The new environment borrows this one's libraries, so nothing is downloaded."""
    venv.create(home := tmp_path / "home", symlinks=True)
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    flags = "--no-index --no-deps --no-build-isolation --ignore-installed --no-cache-dir --disable-pip-version-check"
    run(home / "bin/python", "-m", "pip", "install", *flags.split(), form(source), cwd=tmp_path)
    shutil.rmtree(source)

    parquet(tmp_path / "table.parquet", rows(0, 20))
    run(home / "bin/python", "-m", "pipelines.convert", "--input", "table.parquet", "--output", "records", cwd=tmp_path)
    run(home / "bin/seqrecords", "verify", "records", "--against", "table.parquet", cwd=tmp_path)
    run(home / "bin/python", "-c", JOB, cwd=tmp_path)

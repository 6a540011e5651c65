"""The examples, and the Python in the README and the docs, run as they are written."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import seqrecords
from tests.services.spark_sessions import require_spark

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def run(script, folder):
    code = script.read_text()
    if "pyspark" in code:
        require_spark()
    if re.search(r"import torch|to_torch", code):
        pytest.importorskip("torch")
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, marks=[pytest.mark.slow] * (example.name == "train_packed.py"))
        for example in sorted(ROOT.glob("examples/*.py"))
    ],
    ids=lambda path: path.name,
)
def test_the_example_runs(example, tmp_path):
    run(example, tmp_path)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.name == "trainers.md")) for page in PAGES if python_of(page)],
    ids=lambda path: path.name,
)
def test_the_code_of_the_page_runs(page, tmp_path):
    """Its blocks run as one script, in a folder that holds what the quickstart leaves, and a TFDS folder."""
    shutil.copytree(ROOT / "tests/golden/tfds/episodes", tmp_path / "episodes/1.0.0")
    (tmp_path / "table").mkdir()
    table = runpy.run_path(str(ROOT / "examples/quickstart.py"))["make_table"]()
    pq.write_table(table, tmp_path / "table/part-0.parquet")
    seqrecords.to_records(tmp_path / "table", tmp_path / "records", quiet=True)
    (tmp_path / "page.py").write_text(python_of(page))
    run(tmp_path / "page.py", tmp_path)


def test_links_lead_to_files():
    prose = {page: re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL) for page in PAGES}
    links = [(page, link) for page, text in prose.items() for link in re.findall(r"\]\(([^)#:]+)[)#]", text)]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []

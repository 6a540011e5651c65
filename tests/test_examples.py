"""The examples, and the code in the README and the docs, run as they are written. Links lead somewhere."""

import os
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
HEAVY = {"tutorial.md", "trainers.md", "clusters.md", "next_item.py", "train_packed.py", "train_torch.py"}
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def script_of(text):
    """Joins the Python and shell blocks of a page, in their order, into one Python script."""
    return "\n".join(
        code if language == "python" else f"__import__('subprocess').check_call(['sh', '-ec', {code!r}])"
        for not_run, language, code in BLOCK.findall(text)
        if not not_run
    )


def cases(paths):
    return [pytest.param(path, id=path.name, marks=[pytest.mark.integration] * (path.name in HEAVY)) for path in paths]


def run(script, folder):
    code = script.read_text()
    if "pyspark" in code:
        require_spark()
    if re.search(r"import torch|to_torch", code):
        pytest.importorskip("torch")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, script]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("example", cases(sorted(ROOT.glob("examples/*.py"))))
def test_the_example_runs(example, tmp_path):
    run(example, tmp_path)


@pytest.mark.parametrize("page", cases(page for page in PAGES if script_of(page.read_text())))
def test_the_code_of_the_page_runs(page, tmp_path):
    """It runs in a folder that holds what the quickstart leaves, and a TFDS folder."""
    shutil.copytree(ROOT / "tests/golden/tfds/episodes", tmp_path / "episodes/1.0.0")
    (tmp_path / "table").mkdir()
    table = runpy.run_path(str(ROOT / "examples/quickstart.py"))["make_table"]()
    pq.write_table(table, tmp_path / "table/part-0.parquet")
    seqrecords.to_records(tmp_path / "table", tmp_path / "records", quiet=True)
    (tmp_path / "page.py").write_text(script_of(page.read_text()))
    run(tmp_path / "page.py", tmp_path)


def test_a_failing_command_fails_its_page():
    with pytest.raises(subprocess.CalledProcessError):
        exec(script_of("```sh\nfalse\ntrue\n```"))


def without_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """Returns the anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", re.sub(r"`[^`]*`", "", without_blocks(page))):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/(\w+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_source_names_only_pages_that_exist():
    paths = [path for folder in ("codecs", "readers", "pipelines") for path in (ROOT / folder).rglob("*")]
    source = "".join(path.read_text() for path in paths if path.suffix in (".py", ".cc", ".h"))
    named = set(re.findall(r"docs/\w+\.md", source))
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []

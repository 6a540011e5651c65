"""Installed outside the checkout, the package runs the main job, also in a project that uses our import names."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from seqrecords.__main__ import COMMANDS
from tests.helpers.converting import ids, parquet, rows, upload
from tests.services import dataflow
from tests.services.s3_server import s3  # noqa: F401
from tests.services.spark_cluster import clean_variables, python_without, spark_submit

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parent.parent
JOB = """
import sys, pyarrow.parquet, readers, seqcodecs
assert all(module.__file__.startswith(sys.prefix) for module in (readers, seqcodecs)), readers.__file__
assert readers.load("records").to_arrow().equals(pyarrow.parquet.read_table("table.parquet"))
batches = readers.load("records").batches(8).to_tensorflow(device="auto")
assert [batch["frames"].nrows() for batch in batches] == [8, 8, 4]
"""


DAILY = """
from {home} import OFFSET

def shift(table):
    return {{"id": table["id"].to_numpy() + OFFSET}}
"""
PROJECTS = {
    "folders": {
        "pipelines/daily.py": DAILY.format(home="readers.settings"),
        "pipelines/tasks.py": "OWNER = 'project'",  # This name and the next two are also names in seqrecords.
        "pipelines/load.py": "OWNER = 'project'",
        "pipelines/clean.py": "OWNER = 'project'",
        "readers/settings.py": "OFFSET = 100",
    },
    "package": {
        "pipelines/__init__.py": "OFFSET = 100",
        "pipelines/daily.py": DAILY.format(home="pipelines"),
        "pipelines/tasks.py": "OWNER = 'project'",
        "pipelines/load.py": "OWNER = 'project'",
        "pipelines/clean.py": "OWNER = 'project'",
        "pipelines/spark.py": "OWNER = 'project'",
    },
}
SHIFTED = list(range(100, 120))


def run(*command, cwd, env=None, fails=False):
    done = subprocess.run(command, cwd=cwd, env=env or clean_variables(), capture_output=True, text=True, timeout=400)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr


def copy_source(folder):
    left_out = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "tests")
    return shutil.copytree(ROOT, folder / "source", ignore=left_out)


def install(requirement, folder):
    """Returns the programs of a new environment. It borrows this one's libraries, so nothing is downloaded."""
    python = python_without(folder / "environment")
    flags = "--no-index --no-deps --no-build-isolation --no-cache-dir --disable-pip-version-check"
    run(python, "-m", "pip", "install", *flags.split(), requirement, cwd=folder)
    shutil.rmtree(folder / "source")
    return python.parent


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    """The wheel is built from the source distribution, which therefore must be complete too."""
    source = copy_source(tmp_path_factory.mktemp("wheel"))
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/seqrecords-*-cp311-abi3-*.whl")
    return install(wheel, source.parent)


@pytest.fixture(scope="module")
def from_git_url(tmp_path_factory):
    source = copy_source(tmp_path_factory.mktemp("git"))
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm source"):
        run("git", *command.split(), cwd=source)
    return install(f"git+{source.as_uri()}", source.parent)


def make_project(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    parquet(folder / "table.parquet", rows(0, 20), row_group_size=5)
    return folder


@pytest.fixture(params=PROJECTS)
def project(request, tmp_path):
    return make_project(tmp_path / request.param, PROJECTS[request.param])


@pytest.mark.parametrize("installation", ["from_wheel", pytest.param("from_git_url", marks=pytest.mark.slow)])
def test_the_installed_package_runs_the_main_job(installation, request, tmp_path):
    programs = request.getfixturevalue(installation)
    parquet(tmp_path / "table.parquet", rows(0, 20))
    run(programs / "python", "-m", "pipelines.convert", "--input", "table.parquet", "--output", "records", cwd=tmp_path)
    run(programs / "seqrecords", "verify", "records", "--against", "table.parquet", cwd=tmp_path)
    run(programs / "python", "-c", JOB, cwd=tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_runs_as_a_module_of_pipelines(from_wheel, tmp_path, command):
    said = run(from_wheel / "python", "-m", f"pipelines.{command}", "--help", cwd=tmp_path)
    assert said.startswith(f"usage: seqrecords {command}")


def test_the_wheel_has_every_module(from_wheel):
    (packages,) = from_wheel.parent.glob("lib/*/site-packages")
    for folder in (ROOT / "pipelines/seqrecords", ROOT / "readers", ROOT / "codecs/seqcodecs"):
        installed, expected = (
            {p.relative_to(top) for p in top.rglob("*.py")} for top in (packages / folder.name, folder)
        )
        assert installed == expected


def test_a_build_leaves_out_the_modules_of_an_earlier_one(tmp_path):
    source = copy_source(tmp_path)
    run(sys.executable, "setup.py", "build_py", cwd=source)
    (built,) = source.glob("build/lib*")
    (built / "pipelines/spark").mkdir()
    (built / "pipelines/spark/__init__.py").touch()  # It would hide pipelines/spark.py.
    run(sys.executable, "setup.py", "build_py", cwd=source)
    assert (built / "pipelines/spark.py").exists()
    assert not (built / "pipelines/spark/__init__.py").exists()


def test_a_type_checker_sees_the_names(from_wheel, tmp_path):
    calls = ["load", "spark.write", "beam.WriteRecords", "tensorflow.parse", "tensorflow.parquet_dataset"]
    lines = [*(f"seqrecords.{name}()" for name in calls), "pipelines.to_records()", "seqrecords.misspelled"]
    (tmp_path / "script.py").write_text("\n".join(["import pipelines, seqrecords", *lines]))
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-pyspark.*,apache_beam.*,torch.*,jax.*]\nfollow_imports = skip\n")
    said = run(from_wheel / "python", "-m", "mypy", "script.py", cwd=tmp_path, fails=True)
    assert said.count("Missing positional argument") == len(calls) + 1, said
    assert 'has no attribute "misspelled"' in said


def test_the_other_names_give_the_same_objects(from_wheel, tmp_path):
    script = """
import sys, pipelines, readers, seqcodecs, seqrecords
from importlib.metadata import version

assert not {"tensorflow", "torch", "jax", "pyspark", "apache_beam"} & set(sys.modules)
assert seqrecords.__version__ == version("seqrecords")
pairs = [(package, seqrecords) for package in (pipelines, readers, seqcodecs)]
pairs += [(pipelines.spark, seqrecords.spark), (pipelines.beam, seqrecords.beam)]
for other, ours in [*pairs, (readers.tensorflow, seqrecords.tensorflow)]:
    assert other.__all__ and all(getattr(other, name) is getattr(ours, name) for name in other.__all__), other
"""
    run(from_wheel / "python", "-W", "error::UserWarning", "-c", script, cwd=tmp_path)


def test_a_project_keeps_its_own_modules_and_can_use_ours(from_wheel, project):
    script = """
import pipelines.daily, pipelines.tasks
from pipelines import clean, load
import seqrecords

seqrecords.to_records("table.parquet", "called", transform=pipelines.daily.shift)
assert pipelines.tasks.OWNER == load.OWNER == clean.OWNER == "project"
assert len(seqrecords.load("called")) == 20
"""
    run(from_wheel / "python", "-W", "error::UserWarning", "-c", script, cwd=project)
    assert ids(project / "called") == SHIFTED
    commands = [["seqrecords", "convert"], ["python", "-m", "seqrecords", "convert"]]
    if project.name == "folders":
        commands.append(["python", "-m", "pipelines.convert"])
    for program, *words in commands:
        flags = ["--input", "table.parquet", "--output", "records", "--transform", "pipelines.daily:shift"]
        assert "warning" not in run(from_wheel / program, *words, *flags, cwd=project)
        assert ids(project / "records") == SHIFTED
        shutil.rmtree(project / "records")


SPARK_JOB = """
import importlib, os, pathlib, sys
import pipelines.daily, seqrecords
from pyspark.sql import SparkSession

sys.dont_write_bytecode = True
spark = SparkSession.builder.getOrCreate()
seqrecords.spark.write(spark.range(0, 20, 1, 2), "written", transform=pipelines.daily.shift)
seqrecords.to_records("table.parquet", "converted", engine="spark", transform="pipelines.daily:shift")
seqrecords.spark.register(spark)
assert spark.read.format("tfrecord").load(os.path.abspath("written")).count() == 20

# The executor still has the old module.
module = pathlib.Path(pipelines.daily.__file__)
module.write_text(module.read_text().replace("+ OFFSET", "+ OFFSET * 2"))
importlib.reload(pipelines.daily)
seqrecords.spark.write(spark.range(0, 20, 1, 2), "changed", transform=pipelines.daily.shift)
"""


@pytest.mark.parametrize("executors_have_it", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_spark_executors_run_a_projects_transform(from_wheel, project, tmp_path, executors_have_it):
    python = from_wheel / "python" if executors_have_it else python_without(tmp_path / "executors")
    submit, variables = spark_submit(tmp_path / "spark", python, from_wheel / "python")
    (project / "job.py").write_text(SPARK_JOB)
    run(*submit, "job.py", cwd=project, env=variables)
    assert ids(project / "written") == ids(project / "converted") == SHIFTED
    assert ids(project / "changed") == list(range(200, 220))


def test_beam_workers_on_this_machine_run_a_projects_transform(from_wheel, project):
    flags = ["--input", "table.parquet", "--output", "records", "--transform", "pipelines.daily:shift", "--shards", "2"]
    beam = ["--engine", "beam", "--direct_running_mode", "multi_processing", "--workers", "1"]
    run(from_wheel / "seqrecords", "convert", *flags, *beam, cwd=project)
    assert ids(project / "records") == SHIFTED


def test_dataflow_workers_run_a_projects_transform(from_wheel, project, tmp_path, s3):  # noqa: F811
    """The worker has neither seqrecords nor the project, except for what the job brings."""
    upload(source := f"{s3}/table.parquet", rows(0, 20))
    shutil.copy(dataflow.__file__, tmp_path)
    (staging := tmp_path / "staging").mkdir()
    worker = dataflow.Worker(tmp_path / "worker", lacking=("azure", "isal"))  # A job on S3 needs botocore.
    with dataflow.service() as service:
        service.run = lambda: worker.run(staging) or "JOB_STATE_DONE"
        script = f"""
import dataflow, seqrecords
with dataflow.loopback_only():
    options = {{"transform": "pipelines.daily:shift", "beam_options": {dataflow.flags(staging, service.server_port)}}}
    seqrecords.to_records("{source}", "{s3}/records", engine="beam", **options)
"""
        variables = clean_variables() | {"PYTHONPATH": str(tmp_path), "no_proxy": "localhost,127.0.0.1"}
        run(from_wheel / "python", "-c", script, cwd=project, env=variables)
    assert ids(f"{s3}/records") == SHIFTED


@pytest.mark.parametrize("file", ["readers/__init__.py", "readers.py"])
def test_a_projects_own_package_readers_is_named_in_the_error(from_wheel, tmp_path, file):
    project = make_project(tmp_path, {file: "", "pipelines/daily.py": ""})
    run(from_wheel / "python", "-c", "import readers, pipelines.daily", cwd=project)
    said = run(from_wheel / "python", "-c", "import seqrecords", cwd=project, fails=True)
    assert re.search(f"ImportError: seqrecords needs its own package readers, but {project / file} has that name", said)


@pytest.mark.parametrize(
    "file", ["readers/dataset.py", "readers/load.py", "pipelines/convert.py", "pipelines/spark/__init__.py"]
)
def test_a_module_with_one_of_our_names_is_named_in_a_warning(from_wheel, tmp_path, file):
    project = make_project(tmp_path, {file: "raise SystemExit('the wrong module ran')"})
    said = run(from_wheel / "python", "-m", "pipelines.convert", "--input=table.parquet", "--output=out", cwd=project)
    assert f"{project / file} conflicts with" in said
    assert ids(project / "out") == list(range(20))


EDITABLE_FINDER = """
class Finder:
    def find_spec(name, path, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [{src!r}]) if "." not in name else None
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("package", ["pipelines", "readers"])
@pytest.mark.parametrize("setup", ["sys.path.append({src!r})", EDITABLE_FINDER], ids=["path", "finder"])
def test_a_package_that_ours_hides_is_named_in_a_warning(from_wheel, tmp_path, package, setup):
    """These are the two ways in which `pip install -e` makes a project importable."""
    src = make_project(tmp_path / "src", {f"{package}/__init__.py": ""})
    script = f"import importlib.machinery, sys\n{setup.format(src=str(src))}\nimport {package}"
    said = run(from_wheel / "python", "-c", script, cwd=tmp_path)
    assert f"{src / package}/__init__.py is hidden by the package {package} of seqrecords" in said


def test_a_projects_folders_may_be_zipped(from_wheel, tmp_path):
    """That is how `--py-files` usually gets them."""
    archive = shutil.make_archive(tmp_path / "zipped", "zip", make_project(tmp_path / "src", PROJECTS["folders"]))
    script = "import pipelines.daily, pipelines.tasks; print(pipelines.daily.OFFSET, pipelines.tasks.OWNER)"
    said = run(from_wheel / "python", "-c", script, cwd=tmp_path, env=clean_variables() | {"PYTHONPATH": archive})
    assert said == "100 project\n"

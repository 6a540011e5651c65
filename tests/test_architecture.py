"""The rules of docs/architecture.md that import-linter does not check."""

import ast
import importlib
import inspect
import pkgutil
import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ["codecs", "readers", "pipelines", "benchmarks", "examples", "tests"]
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}  # These are public.


def test_no_folder_has_more_than_12_modules():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".cc")]
    counts = Counter(path.parent for path in paths if path.name != "__init__.py")
    assert counts[ROOT / "readers"] > 1
    assert {folder: count for folder, count in counts.items() if count > 12} == {}


def packages_around(module):
    return {module[: dot.start()] for dot in re.finditer(r"\.", f"{module}.")}


def test_there_is_no_import_cycle():
    """Imports inside functions count, and so does each `__init__.py` that an import runs on its way."""
    graph = grimp.build_graph("seqcodecs", "readers", "seqrecords", cache_dir=None)
    needs = {module: set() for module in graph.modules}
    for module in graph.modules:
        for imported in graph.find_modules_directly_imported_by(module):
            details = graph.get_import_details(importer=module, imported=imported)
            if not all(detail["line_contents"].endswith("import _native") for detail in details):
                needs[module] |= {imported} | (packages_around(imported) - packages_around(module))
    assert {"readers.tensorflow.adapter", "readers.tensorflow"} <= needs["readers.batches"]
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


@pytest.mark.parametrize(
    "name", ["seqcodecs", "readers", "readers.tensorflow", "seqrecords", "seqrecords.spark", "seqrecords.beam"]
)
def test_no_module_has_the_name_of_a_public_function(name):
    """Importing that module would replace the function."""
    package = importlib.import_module(name)
    modules = {module.name for module in pkgutil.iter_modules(package.__path__)}
    assert modules
    assert modules.isdisjoint(package.__all__)
    assert not any(inspect.ismodule(getattr(package, public)) for public in package.__all__)


def private_names_section():
    return (ROOT / "docs/architecture.md").read_text().partition("## Private names of other libraries")[2]


def test_the_architecture_lists_the_private_names_that_the_source_uses():
    """Finds attributes that we use but never define, methods that we define but never call, and internal modules."""
    paths = [path for folder in ("codecs", "readers", "pipelines") for path in (ROOT / folder).rglob("*.py")]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if isinstance(node.ctx, ast.Load)}
    members = [member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body]
    methods = {member.name for member in members if isinstance(member, ast.FunctionDef)}
    fields = {member.target.id for member in members if isinstance(member, ast.AnnAssign)}
    fields |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    foreign = (used - methods - fields) | (methods - used)
    names = {name for name in foreign if re.fullmatch(r"_[a-z_]*[a-z]", name)} - NAMED_TUPLE_METHODS
    modules = {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    names |= {module for module in modules if re.search(r"\.(_(?!_)|internal\b)", module)}
    assert "_flat_structure" in names
    assert {name for name in names if f"{name}`" not in private_names_section()} == set()

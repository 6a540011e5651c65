"""The rules for the tree that import-linter does not check."""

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
PUBLIC = ["seqcodecs", "readers", "readers.tensorflow", "pipelines", "pipelines.spark", "pipelines.beam"]


def test_no_folder_has_more_than_12_modules():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".cc")]
    counts = Counter(path.parent for path in paths if path.name != "__init__.py")
    assert counts[ROOT / "readers"] > 1
    assert {folder: count for folder, count in counts.items() if count > 12} == {}


def packages_around(module):
    return {module[: dot.start()] for dot in re.finditer(r"\.", f"{module}.")}


def test_there_is_no_import_cycle():
    """Imports inside functions count, and so does each `__init__.py` that an import runs on its way."""
    graph = grimp.build_graph("seqcodecs", "readers", "pipelines", cache_dir=None)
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


@pytest.mark.parametrize("name", PUBLIC)
def test_no_module_has_the_name_of_a_public_function(name):
    """Importing that module would replace the function."""
    package = importlib.import_module(name)
    modules = {module.name for module in pkgutil.iter_modules(package.__path__)}
    assert modules
    assert modules.isdisjoint(package.__all__)
    assert not any(inspect.ismodule(getattr(package, public)) for public in package.__all__)

"""Shares the import names `readers` and `pipelines` with a project that has folders of the same names.

The folder `pipelines/` is installed as `seqrecords` too. Its modules are loaded once, under that name, because no
project uses it. `pipelines` is then an alias. This module is in `seqcodecs` since both other packages need it.
"""

import importlib
import importlib.util
import os
import pkgutil
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any


def is_ours(package: str) -> bool:
    """Returns whether importing `package` would give a package of seqrecords. It does not import the package."""
    spec = importlib.util.find_spec(package)
    return spec is not None and _is_our_spec(spec)


def is_our_folder(folder: Path) -> bool:
    """Recognizes `readers` and `pipelines`, under either name, by the import of this module in their `__init__.py`.

    A marker file would be wrong if pip has put a project's own `__init__.py` into the same folder.
    """
    init = folder / "__init__.py"
    return os.path.isfile(init) and __name__.encode() in init.read_bytes()


def _is_our_spec(spec: ModuleSpec) -> bool:
    return bool(spec.origin and spec.submodule_search_locations and is_our_folder(Path(spec.origin).parent))


def project_folders(package: str) -> list[str]:
    """Returns the folders of that name that have no `__init__.py`. Python ignores them if a real package exists.

    It warns of any real package or module of that name that seqrecords hides.
    """
    finders: list[Any] = [pkgutil.get_importer(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str)]
    if PathFinder in sys.meta_path:  # `pip install -e` may add a finder after this one.
        finders += sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]
    folders: list[str] = []
    for finder in finders:
        spec = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if spec is None:
            continue
        if not spec.has_location:
            folders += spec.submodule_search_locations or ()
        elif not _is_our_spec(spec):
            message = f"{spec.origin} is hidden by the package {package} of seqrecords"
            warnings.warn(f"{message}; rename yours, or put its folder first in sys.path", stacklevel=1)
    return list(dict.fromkeys(folders))


def warn_of_conflicts(package: str, our_names: Iterable[str]) -> None:
    """Warns of each module in a project's folder that has the same name as a member of our package."""
    folders = project_folders(package)
    for name in our_names:
        spec = PathFinder.find_spec(name, folders)
        if spec is None:
            continue
        # A subfolder that has no Python files is only data.
        files = (file for folder in folders for file in Path(folder, name).rglob("*.py"))
        if file := spec.origin or next(files, None):
            warnings.warn(f"{file} conflicts with {package}.{name} of seqrecords; rename yours", stacklevel=2)


class SharedPath(list[str]):
    """A package's `__path__`. Iterating over it gives the package's own folders, and then those of the project.

    Unlike `pkgutil.extend_path`, it follows changes of `sys.path`. Workers add a transform's folder after they have
    imported seqrecords.
    """

    def __init__(self, package: str, own_folders: Iterable[str]) -> None:
        super().__init__(own_folders)
        self._package = package

    def __iter__(self) -> Iterator[str]:
        yield from super().__iter__()
        yield from project_folders(self._package)


class AliasFinder(MetaPathFinder):
    """Imports `pipelines.X` as the module `seqrecords.X`. If X is not public, a project's own module X comes first."""

    def __init__(self, alias: ModuleType, public_modules: Collection[str]) -> None:
        self._alias, self._public_modules = alias, public_modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if not inner or sys.modules.get(package) is not self._alias:
            return None
        if "." in inner:
            if not sys.modules[name.rpartition(".")[0]].__name__.startswith("seqrecords."):
                return None
        elif inner not in self._public_modules and (theirs := PathFinder.find_spec(name, project_folders(package))):
            return theirs
        if (real := importlib.util.find_spec(f"seqrecords.{inner}")) is None:
            return None
        spec = ModuleSpec(name, _AliasLoader(real.name), origin=real.origin)
        spec.submodule_search_locations = real.submodule_search_locations
        return spec


class _AliasLoader(InspectLoader):
    def __init__(self, real_name: str) -> None:
        self._real_name = real_name

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        """Returns the real module. Another thread that imports the alias must never find a placeholder."""
        module = importlib.import_module(self._real_name)
        self._real_spec = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._real_spec  # Python has just replaced it with the spec of the alias.

    def get_source(self, name: str) -> str:
        """The code that `python -m pipelines.X` runs."""
        return f"from {self._real_name} import main\nif __name__ == '__main__':\n    raise SystemExit(main())\n"

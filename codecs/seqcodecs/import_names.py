"""Shares the import names `readers` and `pipelines` with a project that has folders of the same names.

The folder `pipelines/` is installed as `seqrecords` too. Its modules are loaded once, under that name, because no
project uses it. `pipelines` is then an alias. This module is in `seqcodecs` since both other packages need it.
"""

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any


def is_ours(package: str) -> bool:
    """Whether importing `package` would give a package of seqrecords. It is not imported."""
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin and spec.submodule_search_locations and is_our_folder(Path(spec.origin).parent))


def is_our_folder(folder: Path) -> bool:
    """Recognizes `readers` and `pipelines`, under either name, by their import of this module."""
    init = folder / "__init__.py"
    return os.path.isfile(init) and __name__.encode() in init.read_bytes()


def _folders_called(package: str) -> list[Path]:
    folders = (Path(os.path.abspath(entry), package) for entry in sys.path if isinstance(entry, str))
    return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]


def project_folders(package: str) -> list[str]:
    """The folders of that name that have no `__init__.py`. Python ignores them once a real package is installed."""
    return [str(folder) for folder in _folders_called(package) if not os.path.exists(folder / "__init__.py")]


def warn_of_hidden_modules(package: str, our_modules: Collection[str]) -> None:
    for folder in map(Path, project_folders(package)):
        for name in our_modules:
            if hidden := [*folder.glob(f"{name}.py"), *folder.glob(f"{name}/*.py")]:
                warnings.warn(
                    f"{hidden[0]} cannot be imported, because {package}.{name} is a module of seqrecords; rename yours",
                    stacklevel=2,
                )


class SharedPath(Sequence[str]):
    """A package's `__path__`: its own folders, and then those of the project.

    It follows `sys.path`, unlike `pkgutil.extend_path`. Workers add a transform's folder after importing seqrecords.
    """

    def __init__(self, package: str, own_folders: Sequence[str]) -> None:
        self._package, self._own_folders = package, list(own_folders)

    def __iter__(self) -> Iterator[str]:
        yield from self._own_folders
        yield from project_folders(self._package)
        # An import gets here only if it is about to fail.
        for folder in _folders_called(self._package):
            if os.path.exists(folder / "__init__.py") and not is_our_folder(folder):
                warnings.warn(
                    f"the package {folder} cannot be imported, because the package {self._package} of seqrecords"
                    " comes before it in sys.path; rename yours, or put its parent folder first",
                    stacklevel=2,
                )

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __len__(self) -> int:
        return len(self._own_folders) + len(project_folders(self._package))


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

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._real_name)  # The import statement returns this.

    def get_source(self, name: str) -> str:
        """The code that `python -m pipelines.X` runs."""
        return f"from {self._real_name} import main\nif __name__ == '__main__':\n    raise SystemExit(main())\n"

"""Lets a project keep a folder `pipelines/` or `readers/` of its own, although seqrecords installs such packages.

Python ignores a folder that has no `__init__.py` as soon as any package of that name is installed.
"""

import os
import pkgutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any


class SharedPath(list[str]):
    """A package's `__path__`. Iterating over it gives the package's own folders, and then those of the project.

    Unlike `pkgutil.extend_path`, it follows changes of `sys.path`. Workers add a transform's folder after they have
    imported seqrecords.
    """

    def __init__(self, package: str, own_folders: Iterable[str], public_names: Iterable[str]) -> None:
        super().__init__(own_folders)
        self._package = package
        our_names = {*public_names, *(module.name for module in pkgutil.iter_modules(self.copy()))}
        folders = _project_folders(package)
        for module in pkgutil.iter_modules(folders):
            if module.name in our_names:
                file = PathFinder.find_spec(module.name, folders)
                warnings.warn(f"{file and file.origin} conflicts with a name of seqrecords; rename yours", stacklevel=2)

    def __iter__(self) -> Iterator[str]:
        yield from super().__iter__()
        yield from _project_folders(self._package)


def is_our_folder(folder: Path) -> bool:
    """Recognizes any copy of `seqrecords`, `readers` or `pipelines`, whose `__init__.py` imports this module.

    A marker file would be wrong if pip has put a project's own `__init__.py` into the same folder.
    """
    init = folder / "__init__.py"
    return os.path.isfile(init) and __name__.encode() in init.read_bytes()


def _project_folders(package: str) -> list[str]:
    """Returns the folders of that name that have no `__init__.py`, and warns of a real package that ours hides."""
    finders: list[Any] = [pkgutil.get_importer(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str)]
    finders += [finder for finder in sys.meta_path if finder is not PathFinder]  # `pip install -e` may add one.
    folders: list[str] = []
    for spec in (finder.find_spec(package, None) for finder in finders if hasattr(finder, "find_spec")):
        if spec and not spec.has_location:
            folders += spec.submodule_search_locations or ()
        elif spec and not is_our_folder(Path(spec.origin).parent):
            message = f"{spec.origin} is hidden by the package {package} of seqrecords"
            warnings.warn(f"{message}; rename yours, or put its folder first in sys.path", stacklevel=1)
    return list(dict.fromkeys(folders))

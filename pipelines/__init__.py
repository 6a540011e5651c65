"""Converts tables to records: on one machine, on Spark (`seqrecords.spark`) or on Beam (`seqrecords.beam`).

This package has two names, `seqrecords` and `pipelines`. So its modules must import one another relatively.
"""

import importlib
import os
import sys
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

from seqcodecs.import_names import AliasFinder, SharedPath, is_ours, project_folders, warn_of_hidden_modules

__all__ = ["Error", "Pad", "Spec", "__version__", "load", "to_records"]

_PUBLIC_NAMES = tuple(__all__)
_PUBLIC_MODULES = ("__main__", "beam", "convert", "describe", "restore", "spark", "verify")
_IS_ALIAS = __name__ == "pipelines" and is_ours("seqrecords")

if __name__ == "pipelines":
    __all__ = ["to_records"]
    warn_of_hidden_modules(__name__, _PUBLIC_MODULES)
    if not _IS_ALIAS:
        # A project has taken the name `seqrecords`, so the modules load under this name. A wheel has the private ones
        # only in the folder `seqrecords`.
        __path__.append(os.path.join(os.path.dirname(__path__[0]), "seqrecords"))
    __path__ = SharedPath(__name__, __path__)  # type: ignore[assignment]

if _IS_ALIAS and not TYPE_CHECKING:
    # Nothing else is imported yet, so that a project's own `pipelines.daily` does not depend on it.
    sys.meta_path.insert(0, AliasFinder(sys.modules[__name__], _PUBLIC_MODULES))
else:
    import readers

    if not isinstance(getattr(readers, "__path__", None), SharedPath):
        raise ImportError(f"seqrecords needs its own package readers, but the name is taken by {readers}; rename yours")

    from readers import Pad, load
    from seqcodecs import Error, Spec

    from .conversion import to_records

__version__: str


def __getattr__(name: str) -> Any:
    """Imports an engine's module, and so its framework, only when it is used."""
    if name in ("beam", "spark"):
        return importlib.import_module(f"{__name__}.{name}")
    # `from pipelines import load` must find a project's `pipelines/load.py`.
    if _IS_ALIAS and name in _PUBLIC_NAMES and not PathFinder.find_spec(name, project_folders(__name__)):
        return getattr(importlib.import_module("seqrecords"), name)
    if name == "__version__":
        return globals().setdefault(name, importlib.import_module("importlib.metadata").version("seqrecords"))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

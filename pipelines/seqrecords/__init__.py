"""Converts nested tables to TFRecords (`to_records`), and reads them for training (`load`).

The modules `spark` and `beam` do the same for DataFrames and PCollections.
"""

# This package has two names, `seqrecords` and `pipelines`. So its modules must import one another relatively.

import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqcodecs.import_names import AliasFinder, SharedPath, is_our_folder, is_ours, project_folders, warn_of_conflicts

__all__ = [
    "Error",
    "Pad",
    "Preprocessor",
    "Spec",
    "__version__",
    "compact_shards",
    "delete_rows",
    "drop_partitions",
    "fit_preprocessor",
    "load",
    "mix",
    "to_records",
]

_PUBLIC_NAMES = tuple(__all__)
_PUBLIC_MODULES = (
    "__main__",
    "analyze",
    "beam",
    "clean",
    "compact",
    "convert",
    "delete",
    "describe",
    "drop",
    "restore",
    "spark",
    "verify",
)
_IS_ALIAS = __name__ == "pipelines" and is_ours("seqrecords")

if __name__ == "pipelines":
    __all__ = ["compact_shards", "delete_rows", "drop_partitions", "fit_preprocessor", "to_records"]
    warn_of_conflicts(__name__, [*__all__, *_PUBLIC_MODULES])
    # If a project has its own `seqrecords`, our modules are loaded as `pipelines.*` instead. In a wheel, only the
    # folder `seqrecords` has all of them.
    _full_copy = Path(__file__).parents[1] / "seqrecords"
    if not _IS_ALIAS and is_our_folder(_full_copy):
        __path__.insert(0, str(_full_copy))
    __path__ = SharedPath(__name__, __path__)

if _IS_ALIAS and not TYPE_CHECKING:
    # The rest is imported only when it is used, so that importing a project's `pipelines.daily` does not depend on it.
    sys.meta_path.insert(0, AliasFinder(sys.modules[__name__], _PUBLIC_MODULES))
else:
    import readers

    if not isinstance(getattr(readers, "__path__", None), SharedPath):
        _theirs = getattr(readers, "__file__", None) or ", ".join(getattr(readers, "__path__", ()))
        raise ImportError(f"seqrecords needs its own package readers, but {_theirs} has that name; rename yours")

    from readers.dataset import mix
    from readers.loading import load
    from readers.padding import Pad
    from seqcodecs import Error, Preprocessor, Spec

    from .analysis.fitting import fit_preprocessor
    from .conversion import to_records
    from .maintenance.compaction import compact_shards
    from .maintenance.deletion import delete_rows
    from .maintenance.partitions import drop_partitions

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

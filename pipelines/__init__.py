"""Re-exports the functions of `seqrecords` that write datasets. Each module here re-exports a command or an engine.

A new module would hide a project's own module of that name. So a new command gets a folder like `clean/`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from seqcodecs.import_names import SharedPath

if TYPE_CHECKING:
    from seqrecords import compact_shards, delete_rows, drop_partitions, fit_preprocessor, to_records

__all__ = ["compact_shards", "delete_rows", "drop_partitions", "fit_preprocessor", "to_records"]
__path__ = SharedPath(__name__, __path__, __all__)


def __getattr__(name: str) -> Any:
    """Imports seqrecords only when it is used, so that a project's own `pipelines.daily` does not depend on it."""
    if name in __all__:
        return getattr(importlib.import_module("seqrecords"), name)
    if name in ("beam", "spark"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

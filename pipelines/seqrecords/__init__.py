"""Converts nested tables to TFRecords (`to_records`), and reads them for training (`load`).

The modules `spark`, `beam` and `tensorflow` import their frameworks, and are imported when they are first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

import readers
from seqcodecs.import_names import SharedPath

if not isinstance(getattr(readers, "__path__", None), SharedPath):
    _theirs = getattr(readers, "__file__", None) or ", ".join(getattr(readers, "__path__", ()))
    raise ImportError(f"seqrecords needs its own package readers, but {_theirs} has that name; rename yours")

from readers import Batches, Dataset, Pad, Ragged, load, mix
from seqcodecs import Error, Preprocessor, Spec, decode, encode
from seqrecords.analysis.fitting import fit_preprocessor
from seqrecords.conversion import to_records
from seqrecords.maintenance.compaction import compact_shards
from seqrecords.maintenance.deletion import delete_rows
from seqrecords.maintenance.partitions import drop_partitions

__all__ = [
    "Batches",
    "Dataset",
    "Error",
    "Pad",
    "Preprocessor",
    "Ragged",
    "Spec",
    "__version__",
    "compact_shards",
    "decode",
    "delete_rows",
    "drop_partitions",
    "encode",
    "fit_preprocessor",
    "load",
    "mix",
    "to_records",
]

__version__: str

if TYPE_CHECKING:
    from seqrecords import beam as beam
    from seqrecords import spark as spark
    from seqrecords import tensorflow as tensorflow
else:  # A type checker that saw this function would accept any misspelled name.

    def __getattr__(name: str) -> Any:
        if name in ("beam", "spark", "tensorflow"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__version__":
            return globals().setdefault(name, importlib.import_module("importlib.metadata").version("seqrecords"))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

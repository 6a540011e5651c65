"""Reads records and Parquet as batches for training."""

import importlib
from types import ModuleType

from seqcodecs.libraries import check_libraries as _check_libraries

_check_libraries()

# ruff: noqa: E402 (a library that is too old could break these imports)
from readers.batches import Batches
from readers.dataset import Dataset, mix
from readers.loading import load
from readers.padding import Pad
from readers.ragged import Ragged
from seqcodecs.import_names import SharedPath

__all__ = ["Batches", "Dataset", "Pad", "Ragged", "load", "mix"]
__path__ = SharedPath(__name__, __path__, __all__)


def __getattr__(name: str) -> ModuleType:
    """Imports `readers.tensorflow`, and so TensorFlow, only when it is used."""
    if name == "tensorflow":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

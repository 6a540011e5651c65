"""Makes the shipped code importable in a Spark worker.

These functions are pickled by value, so they must not use any function or class of seqrecords.
"""

import gc
import importlib
import json
import os
import pickle
import sys
import sysconfig
import zipimport
from importlib import metadata
from typing import Any

from ..remote.errors import MARK

PACKAGES = ("seqcodecs", "readers", "seqrecords")

Deployment = dict[str, Any]
"""The names of a session's archives, and what the driver runs. See `shipping.ship`."""


def failure(message: str) -> RuntimeError:
    """Has the text that `remote.errors.as_text` gives a TransientError. That module may not be importable yet."""
    return RuntimeError(MARK + json.dumps(["transient", message]))


def unpack(deployment: Deployment, pickled: bytes) -> Any:
    if "seqrecords.spark" not in sys.modules:
        _import_package(deployment)
    # Before each task, Spark has every cached importer of pyspark.zip read that archive's index again, for 0.1 s.
    for path, finder in list(sys.path_importer_cache.items()):
        if isinstance(finder, zipimport.zipimporter):
            del sys.path_importer_cache[path]
    if deployment["code"]:
        _prefer(_unpacked(deployment["code"]), deployment["modules"])
    try:
        return pickle.loads(pickled)
    except ModuleNotFoundError as error:
        raise _lacking(error) from None


def _unpacked(archive: str) -> str:
    """Spark puts the folder of a session's files on the path."""
    for folder in [*sys.path, os.getcwd()]:
        if os.path.isdir(found := os.path.join(folder, archive)):
            return os.path.abspath(found)
    raise failure(f"Spark has not unpacked {archive} for this worker; does the cluster allow archives?")


def _prefer(folder: str, packages: tuple[str, ...]) -> None:
    """A worker serves many jobs, and may hold other code of the same names."""
    if folder not in sys.path or any(not _comes_from(folder, name) for name in packages if name in sys.modules):
        _forget(packages)
    if sys.path[0] != folder:
        sys.path[:] = [folder, *(other for other in sys.path if other != folder)]


def _comes_from(folder: str, name: str) -> bool:
    module = sys.modules[name]
    return (getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")).startswith(folder)


def _forget(packages: tuple[str, ...]) -> None:
    prefixes = tuple(f"{package}." for package in packages)
    for name in [name for name in sys.modules if f"{name}.".startswith(prefixes)]:
        del sys.modules[name]
    for parent, _, child in (package.rpartition(".") for package in packages):
        if parent in sys.modules:  # Or `from parent import child` would still find the old module.
            vars(sys.modules[parent]).pop(child, None)


def _import_package(deployment: Deployment) -> None:
    folder = _unpacked(deployment["package"])
    _prefer(folder, PACKAGES)
    try:
        try:
            importlib.import_module("seqcodecs._native")
        except ImportError as error:
            if "_native" not in str(error):
                raise
            sys.path.remove(folder)
            _forget(PACKAGES)
            _require_installed(deployment, error)
        importlib.import_module("seqrecords.spark")
    except ModuleNotFoundError as error:
        raise _lacking(error) from None
    # Spark collects garbage after each task, which would walk all these modules each time.
    gc.freeze()


def _require_installed(deployment: Deployment, cause: ImportError) -> None:
    found = next((installed.version for installed in metadata.distributions(name="seqrecords")), None)
    if found != deployment["version"]:
        raise failure(
            f"the driver's build of seqrecords, for {deployment['platform']}, does not load on Spark's workers, which run"
            f" {sysconfig.get_platform()} ({cause}); install seqrecords=={deployment['version']} in their {sys.executable}"
            + (f", which has {found}" if found else "")
        )


def _lacking(error: ModuleNotFoundError) -> RuntimeError:
    return failure(
        f"Spark's workers lack the module {(error.name or '').partition('.')[0]}; install it in their {sys.executable}."
        " seqrecords ships itself, but not pyarrow, numpy, isal, tqdm or the libraries that a transform uses"
    )

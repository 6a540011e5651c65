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

from seqrecords.remote.errors import MARK

PACKAGES = ("seqcodecs", "readers", "seqrecords")

Deployment = dict[str, Any]
"""The names of a session's archives, and the driver's version and platform. `shipping.ship` makes it."""


def _worker_error(message: str) -> RuntimeError:
    """Formats an error as `remote.errors.as_text` does. That module may not be importable yet."""
    return RuntimeError(MARK + json.dumps(["transient", message]))


def unpack(deployment: Deployment, pickled: bytes) -> Any:
    """Makes seqrecords and the user's modules importable, and then unpickles an object that needs them."""
    if "seqrecords.spark" not in sys.modules:
        _import_package(deployment)
    # Before each task, Spark makes every cached importer of pyspark.zip read that archive again, which takes 0.1 s.
    for path, finder in list(sys.path_importer_cache.items()):
        if isinstance(finder, zipimport.zipimporter):
            del sys.path_importer_cache[path]
    if deployment["code"]:
        _put_first(_find_archive(deployment["code"]), deployment["modules"])
    try:
        return pickle.loads(pickled)
    except ModuleNotFoundError as error:
        raise _missing_module_error(error) from None


def _find_archive(archive: str) -> str:
    """Returns the folder into which Spark unpacked an archive. Spark adds the parent of that folder to `sys.path`."""
    for folder in [*sys.path, os.getcwd()]:
        if os.path.isdir(path := os.path.join(folder, archive)):
            return os.path.abspath(path)
    raise _worker_error(f"Spark has not unpacked {archive} for this worker; does the cluster allow archives?")


def _put_first(folder: str, modules: tuple[str, ...]) -> None:
    """Makes Python import `modules` from `folder`. A worker runs many jobs, so it may have loaded other versions."""
    if folder not in sys.path or any(not _is_loaded_from(folder, name) for name in modules if name in sys.modules):
        _unload(modules)
    if sys.path[0] != folder:
        sys.path[:] = [folder, *(other for other in sys.path if other != folder)]


def _is_loaded_from(folder: str, name: str) -> bool:
    module = sys.modules[name]
    return (getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")).startswith(folder)


def _unload(modules: tuple[str, ...]) -> None:
    prefixes = tuple(f"{package}." for package in modules)
    for name in [name for name in sys.modules if f"{name}.".startswith(prefixes)]:
        del sys.modules[name]
    for parent, _, child in (package.rpartition(".") for package in modules):
        if parent in sys.modules:  # Otherwise `from parent import child` would still find the old module.
            vars(sys.modules[parent]).pop(child, None)


def _import_package(deployment: Deployment) -> None:
    folder = _find_archive(deployment["package"])
    _put_first(folder, PACKAGES)
    try:
        try:
            importlib.import_module("seqcodecs._native")
        except ImportError as error:
            if "_native" not in str(error):
                raise
            # The driver's native codec does not load here, so the worker needs its own installation.
            sys.path.remove(folder)
            _unload(PACKAGES)
            _require_installed(deployment, error)
        importlib.import_module("seqrecords.spark")
    except ModuleNotFoundError as error:
        raise _missing_module_error(error) from None
    # Spark collects garbage after each task, and would otherwise visit all these modules each time.
    gc.freeze()


def _require_installed(deployment: Deployment, cause: ImportError) -> None:
    needed, platform = deployment["version"], deployment["platform"]
    installed = next((distribution.version for distribution in metadata.distributions(name="seqrecords")), None)
    if installed != needed:
        raise _worker_error(
            f"the driver's build of seqrecords, for {platform}, does not load on Spark's workers, which run"
            f" {sysconfig.get_platform()} ({cause}); install seqrecords=={needed} in their {sys.executable}"
            + (f", which has {installed}" if installed else "")
        )


def _missing_module_error(error: ModuleNotFoundError) -> RuntimeError:
    return _worker_error(
        f"Spark's workers lack the module {(error.name or '').partition('.')[0]}; install it in their {sys.executable}."
        " seqrecords ships itself, but not pyarrow, numpy, isal, tenacity, tqdm or the libraries that a transform uses"
    )

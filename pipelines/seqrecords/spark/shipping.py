"""Sends this package, and the code of a transform, to Spark's workers as archives that Spark unpacks."""

import functools
import hashlib
import pickle
import sysconfig
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyspark import cloudpickle

from readers.udf.function import Function
from seqcodecs import Error
from seqrecords.remote.package import (
    build_wheel,
    installed_version,
    lasting_folder,
    module_names,
    user_sources,
    zip_files,
)
from seqrecords.spark import bootstrap
from seqrecords.spark.bootstrap import Deployment
from seqrecords.spark.sessions import spark_context

cloudpickle.register_pickle_by_value(bootstrap)

_lock = threading.Lock()
_shipped: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def ship(session: Any, *functions: Function | None) -> Deployment:
    """Sends each archive once per session. Spark must unpack it, as Python cannot import native code from a zip."""
    sources = user_sources(functions)
    with _lock:
        package = _package_archive()
        code = _write_archive("transform", zip_files(sources)) if sources else None
        context = spark_context(session)
        sent = _shipped.setdefault(context or session, set())
        for archive in (package, code):
            if archive is None or archive.name in sent:
                continue
            if context:
                context.addArchive(str(archive))
            else:
                session.addArtifacts(str(archive), archive=True)
            sent.add(archive.name)
    return {
        "package": package.name,
        "code": code and code.name,
        "modules": tuple(module_names(sources)),
        "version": installed_version(),
        "platform": sysconfig.get_platform(),
    }


@dataclass(frozen=True)
class ShippedObject:
    """An object that Spark can unpickle in a worker that has not imported seqrecords yet."""

    deployment: Deployment

    def __reduce__(self) -> tuple[Any, ...]:
        return bootstrap.unpack, (self.deployment, pickle.dumps(_PlainPickle(type(self), self.__getstate__())))


@dataclass(frozen=True)
class _PlainPickle:
    """Pickles a ShippedObject in the default way. Pickling the object itself would call its `__reduce__` again."""

    cls: type
    state: object

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (self.cls,), self.state


def for_workers(deployment: Deployment, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps `function`, so that it also runs in a worker that has not imported seqrecords yet."""
    try:
        pickled = cloudpickle.dumps(function)
    except Exception as error:
        raise Error(f"the transform or the file system cannot be sent to Spark's workers: {error}") from None
    return lambda rows: bootstrap.unpack(deployment, pickled)(rows)


@functools.cache
def _package_archive() -> Path:
    return _write_archive("seqrecords", build_wheel(lasting_folder()).read_bytes())


@functools.cache
def _write_archive(name: str, data: bytes) -> Path:
    path = lasting_folder() / f"{name}-{hashlib.sha256(data).hexdigest()[:16]}.zip"
    path.write_bytes(data)
    return path

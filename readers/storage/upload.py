"""Publishes files so that each appears in the output completely or not at all, on any store.

A file is first written to a spool, which is a temporary file on this machine. `work` is a scratch folder in the output.
"""

import functools
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from readers.storage import layout
from readers.storage.delete import remove
from readers.storage.files import open_file
from readers.storage.locations import Location
from readers.storage.stores import local
from readers.storage.stores.client import Stamp
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.errors import TransientError

_COPY_BYTES = 2 << 20


def new_spool(work: Location) -> str:
    """Returns the path of a new, empty spool. It is in `work` if possible, so that publishing is only a rename."""
    if work.is_local:
        with work.translate_errors("write to"):
            # Another writer's clean-up removes the folder whenever it is empty.
            if spool := local.in_folder(work.path, functools.partial(_create_spool_in, work.path)):
                return spool
    with work.translate_errors(f"write to {tempfile.gettempdir()} for"):
        descriptor, spool = tempfile.mkstemp(".tmp", _spool_prefix(work))
    os.close(descriptor)
    return spool


def _create_spool_in(folder: str) -> str | None:
    if not _accepts_appends(folder):
        return None
    with open(f"{folder}/{uuid.uuid4().hex}.tmp", "xb") as file:
        return file.name


@functools.lru_cache
def _accepts_appends(folder: str) -> bool:
    """Returns whether a file in the folder can be appended to. Mounted stores such as Databricks Volumes refuse it."""
    path = f"{folder}/{uuid.uuid4().hex}.tmp"
    try:
        with open(path, "wb") as file:
            file.write(b"\0")
        with suppress(OSError):
            with open(path, "ab") as file:
                file.write(b"\0")
            return True
        return False
    finally:
        discard(path)


def _spool_prefix(work: Location) -> str:
    return f"seqrecords-{hashlib.sha256(os.fsencode(work.path)).hexdigest()[:16]}-"


def discard_spools(work: Location) -> None:
    """Deletes the spools that a killed write with this work folder left in this machine's temporary folder."""
    with suppress(OSError):  # A conversion to a local folder may need no temporary folder, and so may have none.
        folder, prefix = tempfile.gettempdir(), _spool_prefix(work)
        for name in os.listdir(folder):
            if name.startswith(prefix):
                discard(os.path.join(folder, name))


def discard(spool: str) -> None:
    with suppress(OSError):
        os.unlink(spool)


@contextmanager
def temporary_spool(work: Location) -> Iterator[str]:
    spool = new_spool(work)
    try:
        yield spool
    finally:
        discard(spool)


def require_bucket(output: Location) -> None:
    if output.store.is_object_store:
        bucket = output.path.partition("/")[0]
        with suppress(TransientError):  # The credentials may give access to one prefix only, not to the bucket.
            if not Location(output.store, bucket, bucket).with_brief_retries().exists():
                raise Error(f"the bucket of {output} does not exist; create it first")


def make_folder(folder: Location, owner: Location) -> None:
    """Creates a folder, if the store has real folders. An error names `owner`, the folder that the user knows."""
    if not folder.store.is_object_store:
        owner.request(lambda client: client.make_folder(folder.path), "write to")


def publish(spool: str, target: Location, work: Location) -> None:
    target.request(lambda client: client.put(spool, target.path, work.path), "write")


def publish_content_addressed(spool: str, target: Location, work: Location) -> None:
    """Publishes a file whose name is derived from its content, so `target` may already be a committed file.

    If the store cannot replace files atomically, an existing file of the same size is kept.
    """
    if target.store.replaces_atomically or target.info().size != os.path.getsize(spool):
        publish(spool, target, work)


def publish_bytes(data: bytes, target: Location, work: Location, *, durable: bool = False) -> None:
    """Publishes a small file. With `durable`, a local file is on the disk when this returns."""
    with _spool_of(data, target, work, durable) as spool:
        publish(spool, target, work)
        _sync_if(durable, target, target.parent.path)


def publish_bytes_if(
    data: bytes, target: Location, work: Location, version: str | None, *, durable: bool = False
) -> bool:
    """Works like `publish_bytes` if `target` still has `version`, or with None if it does not exist.

    Returns whether it wrote the file. `Client.put_if` says when that result cannot be trusted.
    """
    with _spool_of(data, target, work, durable) as spool:
        written = target.request(lambda client: client.put_if(spool, target.path, work.path, version), "write")
        _sync_if(durable and written, target, target.parent.path)
    return written


@contextmanager
def _spool_of(data: bytes, target: Location, work: Location, durable: bool) -> Iterator[str]:
    """Yields a spool that holds `data`, for the caller to publish as `target`."""
    with target.translate_errors("write"), temporary_spool(work) as spool:
        with open(spool, "wb") as file:
            file.write(data)
        _sync_if(durable, target, spool)
        yield spool


def _sync_if(durable: bool, target: Location, path: str) -> None:
    if durable and target.is_local:
        local.sync(path)


def sync(output: Location, paths: Iterable[str]) -> None:
    """Waits until local files, and the folders from `output` down to them, are on the disk. Skips missing files."""
    if not output.is_local:
        return
    files = {path for path in paths if os.path.exists((output / path).path)}
    folders = {"", *layout.parent_folders(files)} if files else set()
    with output.translate_errors("write to"):
        parallel_map(local.sync, [(output / path).path for path in (*files, *folders)])


def copy(source: Location, target: Location, size: int, work: Location) -> None:
    """Copies a file inside its store, through this machine if the store cannot do it alone."""
    if target.request(lambda client: client.copy(source.path, target.path, size), "write"):
        return
    with temporary_spool(work) as spool, open_file(source, Stamp(size), range(size)) as file:
        with target.translate_errors("write"), open(spool, "wb") as spool_file:
            shutil.copyfileobj(file, spool_file, _COPY_BYTES)
        publish(spool, target, work)


def move(source: Location, target: Location, work: Location) -> None:
    """Moves a file. An object store cannot rename, so there the file is copied and then deleted."""
    if not target.request(lambda client: client.move(source.path, target.path), "write"):
        copy(source, target, source.stamp().size, work)
        remove(source.parent, [source.name])

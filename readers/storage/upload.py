"""Publishes files so that each appears in the output completely or not at all, on any store.

A file is first written to a spool, which is a temporary file on this machine. `work` is the output's _work folder.
"""

import fcntl
import glob
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from pyarrow import fs

from readers.storage.locations import Location
from seqcodecs import Error
from seqcodecs.errors import TransientError

_OBJECT_STORES = ("s3", "gcs", "abfs")  # On these stores, a move is a copy or is not supported.


def new_spool(work: Location) -> str:
    """Returns the path for a new spool. It is in `work` if that is local, so that publishing is only a rename."""
    if work.is_local:
        return f"{work.path}/{uuid.uuid4().hex}.tmp"
    with work.translate_errors(f"write to {tempfile.gettempdir()} for"):
        descriptor, spool = tempfile.mkstemp(".tmp", _spool_prefix(work))
    os.close(descriptor)
    return spool


def _spool_prefix(work: Location) -> str:
    """Returns a file name prefix that is the same for all conversions into one output."""
    return f"seqrecords-{hashlib.sha256(str(work.parent).encode()).hexdigest()[:16]}-"


def discard_spools(work: Location) -> None:
    """Deletes the spools that killed conversions left in this machine's temporary folder."""
    if not work.is_local:
        for spool in glob.glob(f"{_spool_prefix(work)}*.tmp", root_dir=tempfile.gettempdir()):
            discard(os.path.join(tempfile.gettempdir(), spool))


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


def has_atomic_replace(location: Location) -> bool:
    """Returns whether a file can be replaced without being missing or empty for a moment.

    On HDFS, pyarrow removes the target before a move. On Azure, it empties the target before an upload.
    """
    return location.filesystem.type_name in ("local", "s3", "gcs")


@contextmanager
def commit_lock(output: Location) -> Iterator[None]:
    """Prevents two commits to a local folder from running at the same time.

    The lock is released when its process ends. Remote stores have no locks, so nothing is locked there.
    """
    with ExitStack() as stack:
        if output.is_local:
            with suppress(OSError):
                descriptor = os.open(output.path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def require_bucket(output: Location) -> None:
    if output.filesystem.type_name in _OBJECT_STORES:
        bucket = output.path.partition("/")[0]
        with suppress(TransientError):  # The credentials may give access to one prefix only, not to the bucket.
            if not Location(output.filesystem, bucket, bucket).exists():
                raise Error(f"the bucket of {output} does not exist; create it first")


def make_folder(folder: Location) -> None:
    if folder.filesystem.type_name not in _OBJECT_STORES:
        folder.filesystem.create_dir(folder.path)


def publish(spool: str, target: Location, work: Location) -> None:
    make_folder(target.parent)
    if target.is_local:
        os.replace(spool, target.path)
        return
    upload_directly = target.filesystem.type_name in _OBJECT_STORES
    upload_path = target.path if upload_directly else (work / os.path.basename(spool)).path
    # Copy in one call. If Python code wrote to a stream and failed halfway, pyarrow would publish the partial file.
    fs.copy_files(
        spool,
        upload_path,
        source_filesystem=fs.LocalFileSystem(),
        destination_filesystem=target.filesystem,
        use_threads=False,
    )
    if not upload_directly:
        target.filesystem.move(upload_path, target.path)


def publish_content_addressed(spool: str, target: Location, work: Location) -> None:
    """Publishes a file whose name is derived from its content, so `target` may already be a committed file.

    If the store cannot replace files atomically, an existing file of the same size is kept.
    """
    if has_atomic_replace(target) or target.info().size != os.path.getsize(spool):
        publish(spool, target, work)


def publish_bytes(data: bytes, target: Location, work: Location, *, durable: bool = False) -> None:
    with target.translate_errors("write"), temporary_spool(work) as spool:
        with open(spool, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        publish(spool, target, work)

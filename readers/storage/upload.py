"""Makes a file appear in the output whole or not at all, whatever the store."""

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

_OBJECT_STORES = ("s3", "gcs", "abfs")  # A move is a copy there, if it can be done at all.


def new_spool(work: Location) -> str:
    """A path on this machine to write to first: in `work` if that is local, so that publishing is a rename."""
    if work.is_local:
        return f"{work.path}/{uuid.uuid4().hex}.tmp"
    with work.translate_errors(f"write to {tempfile.gettempdir()} for"):
        descriptor, spool = tempfile.mkstemp(".tmp", _spool_prefix(work))
    os.close(descriptor)
    return spool


def _spool_prefix(work: Location) -> str:
    """The same for all conversions into one output."""
    return f"seqrecords-{hashlib.sha256(str(work.parent).encode()).hexdigest()[:16]}-"


def discard_spools(work: Location) -> None:
    """Those that killed runs left on this machine."""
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


def has_atomic_replace(place: Location) -> bool:
    """pyarrow removes a file on HDFS before it moves another there, and empties one on Azure before it uploads."""
    return place.filesystem.type_name in ("local", "s3", "gcs")


@contextmanager
def commit_lock(output: Location) -> Iterator[None]:
    """Keeps two commits to a local folder apart. The lock ends with its process, and stores have none."""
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
        with suppress(TransientError):  # A key may be good for one prefix only.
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
    direct = target.filesystem.type_name in _OBJECT_STORES
    staged = target.path if direct else (work / os.path.basename(spool)).path
    # One call, since pyarrow completes an upload that Python leaves half done.
    fs.copy_files(
        spool,
        staged,
        source_filesystem=fs.LocalFileSystem(),
        destination_filesystem=target.filesystem,
        use_threads=False,
    )
    if not direct:
        target.filesystem.move(staged, target.path)


def publish_once(spool: str, target: Location, work: Location) -> None:
    """For a name that stands for its content, and so may be that of a committed file."""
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

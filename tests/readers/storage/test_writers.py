"""What several writers in one folder need from a store: conditional puts, the start of a listing, safe folders."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pyarrow import fs

from readers.storage import upload
from readers.storage.locations import locate
from seqcodecs import Error
from tests.services.stores.proxy import Proxy
from tests.services.stores.servers import remote_store, store  # noqa: F401

# ruff: noqa: F811 (fixtures)


def open_folder(place, **options):
    (folder,) = locate([place], **options)
    upload.make_folder(folder / "work", folder)
    return folder, folder / "work"


def test_a_conditional_put_creates_only_a_missing_file_and_replaces_only_its_version(store):
    folder, work = open_folder(store)
    file = folder / "log/a"
    assert file.read_versioned() is None
    assert upload.publish_bytes_if(b"first", file, work, None, durable=True)
    assert not upload.publish_bytes_if(b"second", file, work, None)
    data, version = file.read_versioned()
    assert data == b"first"
    assert upload.publish_bytes_if(b"third", file, work, version, durable=True)
    assert not upload.publish_bytes_if(b"fourth", file, work, version)
    assert not upload.publish_bytes_if(b"fifth", folder / "gone/a", work, version, durable=True)
    assert store.files() == {"log/a": b"third"}


def test_one_of_several_writers_creates_a_file(store):
    folder, work = open_folder(store)
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda i: upload.publish_bytes_if(b"%d" % i, folder / "a", work, None), range(4)))
    assert won.count(True) == 1
    assert store.files() == {"a": b"%d" % won.index(True)}


def test_a_shard_that_is_written_again_is_never_missing_on_a_store_without_atomic_replace(tmp_path):
    folder, work = open_folder("out", filesystem=fs._MockFileSystem())
    for data, stored in [(b"cut", b"cut"), (b"whole", b"whole"), (b"again", b"whole")]:  # Only sizes are compared.
        (tmp_path / "spool").write_bytes(data)
        upload.publish_content_addressed(str(tmp_path / "spool"), folder / "shard", work)
        assert (folder / "shard").read() == stored


def refuse_links(source, target):
    """Fails as Linux does on a mount without hard links."""
    number = errno.EEXIST if os.path.exists(target) else errno.EPERM
    raise OSError(number, os.strerror(number))


@pytest.mark.parametrize("filesystem", [None, fs._MockFileSystem()], ids=["mount", "pyarrow"])
def test_a_store_that_cannot_check_the_condition_writes_anyway(tmp_path, monkeypatch, filesystem):
    monkeypatch.setattr(os, "link", refuse_links)
    folder, work = open_folder("out" if filesystem else tmp_path, filesystem=filesystem)
    assert upload.publish_bytes_if(b"first", folder / "a", work, None)
    assert upload.publish_bytes_if(b"second", folder / "a", work, None)
    assert (folder / "a").read() == b"second"
    assert folder.first_files(5) == ["a"]


def test_the_first_files_are_those_directly_in_the_folder(store):
    for name in ("log/3", "log/0/a", "log/00/a", "log/1", "log/2", "log-0"):
        (store / name).write(b"x")
    (folder,) = locate([store])
    assert (folder / "log").first_files(2) == ["1", "2"]
    assert (folder / "log").first_files(9) == ["1", "2", "3"]
    assert (folder / "missing").first_files(2) == []


def test_the_first_files_and_a_version_take_one_request_each(remote_store):
    for name in "abcde":
        (remote_store / name).write(b"x")
    with Proxy(remote_store.server.port) as proxy:
        (folder,) = locate([remote_store.through(proxy)])
        assert folder.first_files(2) == ["a", "b"]
        assert (folder / "a").read_versioned() == (b"x", (folder / "a").stamp().version)
        assert len(proxy.requests) == 3


@pytest.mark.parametrize("action", ["put", "put_if", "copy", "make_folder"])
def test_a_folder_that_another_process_removes_is_made_again(tmp_path, monkeypatch, action):
    folder, work = open_folder(tmp_path)
    (tmp_path / "source").write_bytes(b"x")
    removals = ["a", "a/b", "a/b"]
    make = os.mkdir

    def make_and_lose(path, mode=0o777):
        make(path, mode)
        if removals and Path(path) == tmp_path / removals[0]:
            os.rmdir(tmp_path / removals.pop(0))

    monkeypatch.setattr(os, "mkdir", make_and_lose)
    target = folder / "a/b/c"
    {
        "put": lambda: upload.publish_bytes(b"x", target, work),
        "put_if": lambda: upload.publish_bytes_if(b"x", target, work, None),
        "copy": lambda: upload.copy(folder / "source", target, 1, work),
        "make_folder": lambda: upload.make_folder(target, folder),
    }[action]()
    assert not removals
    assert (tmp_path / "a/b/c").is_dir() if action == "make_folder" else target.read() == b"x"


@pytest.mark.parametrize("link", [os.link, refuse_links])
def test_a_second_copy_keeps_the_first_even_if_the_source_is_gone(tmp_path, monkeypatch, link):
    monkeypatch.setattr(os, "link", link)
    folder, work = open_folder(tmp_path)
    (tmp_path / "source").write_bytes(b"shard")
    upload.copy(folder / "source", folder / "kept/a", 5, work)
    (tmp_path / "source").unlink()
    upload.copy(folder / "source", folder / "kept/a", 5, work)
    with pytest.raises(Error, match="No such file"):
        upload.copy(folder / "source", folder / "kept/b", 5, work)
    assert {file.name: file.read_bytes() for file in (tmp_path / "kept").iterdir()} == {"a": b"shard"}

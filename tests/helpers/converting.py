"""Small tables to convert, and helpers that inspect the result of a conversion."""

import io
import json
import re
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from posixpath import basename, dirname
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

import seqrecords
from readers.storage import committed
from readers.storage.locations import locate
from readers.storage.upload import make_folder, publish_bytes
from readers.threads import parallel_map
from seqcodecs import Error
from seqrecords.commands import describe
from seqrecords.tasks import run


def rows(start, stop, days=("a", "b")):
    ids = range(start, stop)
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "day": pa.array([days[i % len(days)] for i in ids], pa.string()),
            "frames": pa.array([[[i / 3, 0.5]] * (i % 3) for i in ids], pa.list_(pa.list_(pa.float64()))),
        }
    )


def parquet(path, table, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, Path(path).absolute(), **options)
    return str(path)


def convert(source, output, **options):
    return seqrecords.to_records(source, output, **{"quiet": True} | options)


def ids(source, **options):
    return seqrecords.load(source, **options).to_arrow()["id"].to_pylist()


def ids_or_none(source):
    try:
        data = seqrecords.load(source)
    except Error:
        return None
    return data.to_arrow()["id"].to_pylist()


def tree(folder):
    """Returns a dict from each path under `folder` to the file's bytes, or to None for a folder. Works on any store.

    The log and an earlier release's history are left out, because they have the time of each commit.
    """
    (top,) = locate([folder])
    entries = {path: info for path, info in top.list().items() if not re.fullmatch(r"_log(/.*)?|_history.json", path)}
    return {path: (top / path).read() if info.is_file else None for path, info in entries.items()}


def without_parsers(entries):
    """Leaves the generated parsers out of a tree, to compare it with a golden dataset."""
    return {path: data for path, data in entries.items() if basename(path) != "_parser.py"}


def contents(folder):
    """Works like `files`, but names shards by their content alone. Their numbers and ids depend on earlier writes."""

    def strip(text):
        return re.sub(r"\b\d{5}-([0-9a-f]{20})([0-9a-f]{12})?\b", r"\1", text)

    found = files(folder).items()
    return sorted((strip(path), strip(data.decode()) if path.endswith(".json") else data) for path, data in found)


def files(folder):
    """Works like `tree`, but leaves out folders, which an object store shows only if they have a marker or a file."""
    return {path: data for path, data in tree(folder).items() if data is not None}


def assert_globs_are_right(folder):
    """Checks that wherever there is a _SUCCESS, the globs for shards below it find exactly the committed shards."""
    (top,) = locate([folder])
    paths = [path for path, info in top.list().items() if info.is_file]
    for dataset in (dirname(path) for path in paths if basename(path) == "_SUCCESS"):
        names = [basename(path) for path in paths if path.startswith(f"{dataset}/" if dataset else "")]
        specs = [dirname(path) for path in paths if basename(path) == "_spec.json" and dataset in ("", dirname(path))]
        listed = [basename(shard.path) for split in specs for shard in committed.read_spec(top / split).shards]
        assert sorted(name for name in names if name.startswith("part-") or ".tfrecord" in name) == sorted(listed)


def history(folder):
    """Returns the commits that `describe --history` lists."""
    with redirect_stdout(io.StringIO()) as printed:
        assert describe.main([str(folder), "--history", "--format", "json"]) == 0
    return json.loads(printed.getvalue())


def upload(place, table, **options):
    """Writes a Parquet file to a path or URL on any store."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    (file,) = locate([place])
    make_folder(file.parent, file)
    publish_bytes(sink.getvalue().to_pybytes(), file, file.parent)


def copy_to(source, place):
    """Copies a local folder to a place on any store, and returns that."""
    (folder,) = locate([place])
    paths = [path for path in source.rglob("*") if path.is_file()]
    parallel_map(lambda path: publish_bytes(path.read_bytes(), folder / str(path.relative_to(source)), folder), paths)
    return place


@contextmanager
def parts_written():
    """Yields a list that collects the numbers of the parts that this process starts to write."""
    numbers, real = [], run.PartWriter
    with mock.patch.object(run, "PartWriter", lambda job, number: numbers.append(number) or real(job, number)):
        yield numbers

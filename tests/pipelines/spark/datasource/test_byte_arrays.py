"""The commit of ByteArray records on every store. It needs no Spark session."""

import pyarrow as pa
import pytest

from readers.storage.locations import locate
from seqcodecs import Error
from seqrecords.job.options import make_options
from seqrecords.spark.datasource import byte_arrays
from tests.helpers.converting import ids
from tests.helpers.tfrecords import example

SCHEMA = pa.schema({"record": pa.binary()})


def prepare(place, **options):
    return byte_arrays.prepare(locate([place])[0], SCHEMA, make_options(options))


def stage(pending, partition, numbers):
    batch = pa.record_batch([[example(id=number) for number in numbers]], schema=SCHEMA)
    return byte_arrays.stage(pending, partition, [batch])


def test_only_the_committed_attempts_reach_the_output(store):
    pending = prepare(store, mode="append")
    stage(pending, 0, [0, 1])  # Spark may run a task twice.
    first = [stage(pending, 0, [0, 1]), stage(pending, 1, [2])]
    assert stage(pending, 2, []) is None
    with pytest.raises(Error, match="no data files"):
        ids(store)
    byte_arrays.commit(pending, first)
    assert list(store.files()) == ["_SUCCESS", *first]

    pending = prepare(store, mode="append", compression="zlib")
    byte_arrays.commit(pending, [stage(pending, 2, [3])])
    assert ids(store) == [0, 1, 2, 3]

    (store / "_notes/deep/keep.txt").write(b"mine")
    stage(prepare(store, mode="append"), 0, [9])  # This write is killed.
    pending = prepare(store, mode="overwrite", compression="gzip")
    name = stage(pending, 0, [4])
    byte_arrays.commit(pending, [name])
    assert list(store.files()) == ["_SUCCESS", "_notes/deep/keep.txt", name]
    assert ids(store) == [4]


def test_an_overwrite_keeps_the_old_files_if_a_staged_file_is_lost(store):
    pending = prepare(store, mode="append")
    old = stage(pending, 0, [0])
    byte_arrays.commit(pending, [old])
    with pytest.raises(Error):
        byte_arrays.commit(prepare(store, mode="overwrite"), [old.replace("part-00000", "part-00001")])
    assert list(store.files()) == [old]

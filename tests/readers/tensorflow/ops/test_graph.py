"""Reading with stock ops alone."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tensorflow as tf

import readers
import seqcodecs
import seqrecords
from tests.helpers.tensors import assert_same_batches
from tests.helpers.training import CountingFileSystem, ids_of


@pytest.fixture(scope="module")
def ids(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph") / "ids"
    seqrecords.to_records(pa.table({"id": range(25)}), folder, shards=4, quiet=True)
    return folder


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {"remainder": "pad"}),
        ({"compression": "gzip", "record": "example"}, {"remainder": "pad", "pad": seqrecords.Pad(fill={"point": -1})}),
        ({"compression": "zlib", "sequence": ["ids", "events"]}, {"floats": "float32"}),
    ],
)
def test_gives_the_native_decoders_batches_and_specs(table, layout, options, tmp_path):
    seqrecords.to_records(table, tmp_path / "r", shards=3, quiet=True, **layout)
    batches = seqrecords.load(tmp_path / "r").batches(5, **options)
    dataset = batches.to_tensorflow(decoder="graph")
    assert dataset.element_spec == batches.to_tensorflow().element_spec
    assert_same_batches(dataset, batches)


@pytest.mark.parametrize(
    ("choose", "options"),
    [
        (lambda data: data[3:20][2:], {"epochs": 3, "start": 6}),
        (lambda data: data.shard(1, 2), {"epochs": 2}),  # A batch is halved.
        (lambda data: data.shard(1, 2), {"start": 3}),
        (lambda data: data.shard(1, 2), {"remainder": "pad", "epochs": 2, "start": 3}),  # A batch is empty.
        (lambda data: data[1:].shard(2, 3).shard(0, 2), {"remainder": "drop", "epochs": 2}),
        (lambda data: data[:2].shard(2, 3), {"remainder": "pad"}),
        (lambda data: data, {"start": 7}),
        (lambda data: data[:0], {"epochs": None}),
    ],
)
def test_slices_shards_epochs_and_starts_give_the_same_steps(ids, choose, options):
    batches = choose(seqrecords.load(ids)).batches(4, **options)
    dataset = batches.to_tensorflow(decoder="graph")
    assert len(dataset) == len(batches)
    assert_same_batches(dataset, batches)


def test_an_endless_dataset_can_be_rebuilt_from_a_graph_with_no_python_in_it(ids):
    data = seqrecords.load(ids)
    dataset = data.batches(10, epochs=None, start=1).to_tensorflow(decoder="graph")
    graph = tf.raw_ops.DatasetToGraphV2(input_dataset=tf.data.experimental.to_variant(dataset))
    assert b"PyFunc" not in graph.numpy()
    rebuilt = tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=graph), dataset.element_spec)
    assert ids_of(rebuilt.take(8).as_numpy_iterator()) == ids_of(data.batches(10, epochs=3, start=1))


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_shard_cut_anywhere_is_an_error_or_loses_no_row(compression, tmp_path):
    seqrecords.to_records(pa.table({"id": range(4)}), tmp_path / "r", shards=2, compression=compression, quiet=True)
    shard = min((tmp_path / "r").glob("part-*"))
    whole, batches = shard.read_bytes(), seqrecords.load(tmp_path / "r").batches(3)
    dataset, errors = batches.to_tensorflow(decoder="graph"), {}
    sizes = range(0, len(whole), 3)
    for size in sizes:
        shard.write_bytes(whole[:size])
        try:
            assert ids_of(dataset.as_numpy_iterator()) == [[0, 1, 2], [3]]
        except tf.errors.OpError as error:
            errors[size] = error
    # TensorFlow notices a cut inside a record's data. It takes a cut inside a header for the end of the file.
    ours = {size for size, error in errors.items() if f"{shard} is cut short" in error.message}
    theirs = {size for size, error in errors.items() if "truncated record at" in error.message}
    assert ours
    assert theirs
    assert ours | theirs == errors.keys()
    # Only a cut in the last bytes of a gzip file, after all of its records, loses no row.
    assert all(compression == "gzip" and size > len(whole) - 16 for size in sizes if size not in errors)
    with pytest.raises(seqcodecs.Error, match="cut short"):
        batches.to_tensorflow(decoder="graph")


def test_a_row_that_does_not_fit_is_named_by_its_file(tmp_path):
    seqrecords.to_records(pa.table({"x": [[1]] * 4 + [[1, 2], [1]]}), tmp_path / "r", shards=2, quiet=True)
    dataset = seqrecords.load(tmp_path / "r", shapes={"x": (1,)})[1:].batches(2).to_tensorflow(decoder="graph")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"part-00001\S+, record 1, column x"):
        list(dataset)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda ids: seqrecords.load(ids).map(lambda rows: rows), "map"),
        (lambda ids: seqrecords.load(ids).shuffle(0), "shuffle"),
        (lambda ids: seqrecords.load(ids).filter(pc.field("id") > 1), "filter"),
        (lambda ids: seqrecords.load(ids)[[2, 0]], "a list of rows"),
        (lambda ids: seqrecords.mix([seqrecords.load(ids)] * 2), "mix"),
        (lambda ids: seqrecords.load(ids, on_error="skip"), "skip"),
        (lambda ids: seqrecords.load(pa.table({"id": [1]})), "Parquet or a table"),
        (lambda ids: seqrecords.load(min(ids.glob("part-*")).read_bytes()), "outside a converted dataset"),
        (lambda ids: CountingFileSystem().load(ids), "no file system"),
    ],
)
def test_what_needs_python_is_refused(ids, make, named):
    with pytest.raises(seqcodecs.Error, match=f'{named}.*use decoder="native"'):
        make(ids).batches(4).to_tensorflow(decoder="graph")


def test_windows_and_random_crops_are_refused(data):
    with pytest.raises(seqcodecs.Error, match="windows"):
        data.windows(["ids"], 2).batches(4).to_tensorflow(decoder="graph")
    pad = seqrecords.Pad(sizes={"ids": 2}, truncate="random")
    with pytest.raises(seqcodecs.Error, match='decoder="graph" cannot crop at random'):
        data.batches(4, pad=pad).to_tensorflow(decoder="graph")
    with pytest.raises(seqcodecs.Error, match="parse cannot crop at random"):
        readers.tensorflow.parse([b""], data.spec, pad=pad)


@pytest.mark.parametrize("truncate", ["keep_first", "keep_last"])
def test_left_padding_gives_the_native_batches(data, truncate):
    batches = data.batches(5, pad=seqrecords.Pad(sizes={"ids": 2, "frames": (3,)}, truncate=truncate, side="left"))
    assert_same_batches(batches.to_tensorflow(decoder="graph"), batches)


def test_bucketing_is_refused(data):
    with pytest.raises(seqcodecs.Error, match="bucket_by"):
        data.batches(4, bucket_by="ids").to_tensorflow(decoder="graph")

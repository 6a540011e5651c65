"""`shapes` folds flat lists in every kind of source, and may name columns that are not read."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqcodecs
import seqrecords
from readers.tensorflow import parse
from seqcodecs import Error
from seqrecords.commands import convert, describe, verify
from tests.helpers.tensors import assert_same_batch
from tests.helpers.tfrecords import example, framed, sequence_example
from tests.helpers.training import store

VALUES = np.arange(60, dtype=np.float32).reshape(4, 5, 3)
FLAT = VALUES.reshape(4, 15).tolist()
KINDS = ["table", "parquet", "records"]


def foreign(folder, records):
    (folder / "a.tfrecord").write_bytes(framed(*records))
    return folder / "a.tfrecord"


def source_of(kind, table, folder):
    if kind == "foreign":
        return foreign(folder, [example(**row) for row in table.to_pylist()])
    return store(table, kind, folder, 2)


def first_batch(source, **options):
    data = seqrecords.load(source, **options)
    return next(iter(data.batches(len(data))))


@pytest.mark.parametrize("kind", [*KINDS, "foreign"])
@pytest.mark.parametrize("column", [pa.array(FLAT), pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES)], ids=type)
def test_a_flat_list_or_a_tensor_column_folds(tmp_path, kind, column):
    source = source_of(kind, pa.table({"x": column}), tmp_path)
    assert first_batch(source)["x"].shape == (4, 15)
    assert np.array_equal(first_batch(source, shapes={"x": (5, 3)})["x"], VALUES)
    assert first_batch(source, shapes={"x": (None, 3)})["x"].shape == (4, None, 3)
    for shape in [(5, 3), (None, 3), (5, None)]:
        data = seqrecords.load(source, shapes={"x": shape})
        assert data.to_arrow()["x"].to_pylist() == VALUES.tolist()
        assert seqrecords.load(source, spec=data.spec.to_json()).to_arrow().equals(data.to_arrow())
    with pytest.raises(Error, match="15 values"):
        seqrecords.load(source, shapes={"x": (4, 3)}).to_arrow()
    with pytest.raises(Error, match="only one of these lengths can be open"):
        seqrecords.load(source, shapes={"x": (None, None)})


@pytest.mark.parametrize("kind", [*KINDS, "foreign"])
def test_a_row_that_does_not_fill_the_shape_is_named(tmp_path, kind):
    source = source_of(kind, pa.table({"x": [[1, 2], [], [1, 2, 3, 4], [1, 2, 3]]}), tmp_path)
    with pytest.raises(Error, match=r"(row|record) [13], column x: its 3 values do not fill the shape \[N, 2\]"):
        list(seqrecords.load(source, shapes={"x": (None, 2)}).batches(2))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 3), min_size=2, max_size=3), st.integers(0, 3), st.integers(0, 99))
def test_all_decoders_fold_inside_lists_and_structs_with_nulls(tmp_path_factory, lengths, open_axis, seed):
    random = np.random.default_rng(seed)
    shape = tuple(None if axis == open_axis else length for axis, length in enumerate(lengths))

    def tensor():
        values = random.normal(size=[length or random.integers(3) for length in shape])
        return None if random.random() < 0.2 else np.where(values > 1, None, values)

    rows = [[tensor() for _ in range(random.integers(4))] for _ in range(5)]

    def events(as_lists):
        return [[{"k": 1, "x": None if x is None else as_lists(x)} for x in row] for row in rows] + [None]

    type_ = pa.list_(pa.struct({"k": pa.int64(), "x": pa.list_(pa.float64())}))
    table = pa.table({"e": pa.array(events(lambda x: x.ravel().tolist()), type_)})
    shapes = {"e.x": (None, *shape)}
    folder = tmp_path_factory.mktemp("fold")
    for kind in KINDS:
        data = seqrecords.load(store(table, kind, folder, 1), shapes=shapes)
        assert data.to_arrow()["e"].to_pylist() == events(np.ndarray.tolist)
    records = seqcodecs.encode(table, seqrecords.load(folder / "records").spec)
    assert_same_batch(parse(records, data.spec), next(iter(data.batches(6))))


def test_another_tools_keys_become_lists_and_feature_lists_fold(tmp_path):
    path = foreign(tmp_path, [sequence_example({"one": n, "late": 1}, steps=[[1, 2, 3, 4]] * n) for n in range(3)])
    batch = first_batch(path, shapes={"one": (None,), "late": (1, 1), "steps": (None, 2, 2)})
    assert batch["one"].to_list() == [[0], [1], [2]]
    assert batch["late"].shape == (3, 1, 1)
    assert batch["steps"].to_list() == [[[[1, 2], [3, 4]]] * n for n in range(3)]
    spec = seqrecords.load(path).spec
    path = foreign(tmp_path, [sequence_example({"one": [1, 2], "late": 1}, steps=[])])
    assert seqrecords.load(path, spec=spec, shapes={"one": (None,)})[0]["one"] == [1, 2]


def test_what_is_not_a_flat_list_is_not_folded(tmp_path):
    swapped = pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES.transpose(0, 2, 1))
    table = pa.table({"id": range(4), "pairs": [[{"a": 1}]] * 4, "swapped": swapped})
    for shapes, message in [({"id": (1,)}, "needs 0"), ({"pairs": (1, 1)}, "needs 1"), ({"swapped": (3, 5)}, "axes")]:
        for kind in KINDS:
            with pytest.raises(Error, match=message):
                seqrecords.load(store(table, kind, tmp_path / message, 1), shapes=shapes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("type_", ["int8", "string"])
def test_a_cast_keeps_the_order_of_a_tensors_axes(tmp_path, kind, type_):
    swapped = pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES.transpose(0, 2, 1))
    source = store(pa.table({"x": swapped}), kind, tmp_path / "source", 1)
    seqrecords.to_records(source, tmp_path / "out", types={"x": type_}, quiet=True)
    for data in (seqrecords.load(source, types={"x": type_}), seqrecords.load(tmp_path / "out")):
        assert data.schema.field("x").type.permutation == swapped.type.permutation
        assert list(map(int, data[1]["x"])) == FLAT[1]
    with pytest.raises(Error, match="axes"):
        seqrecords.load(source, types={"x": type_}, shapes={"x": (3, 5)})


@pytest.mark.parametrize("kind", [*KINDS, "foreign"])
def test_shapes_may_name_columns_that_are_left_out(tmp_path, kind):
    source = source_of(kind, pa.table({"id": range(4), "x": FLAT}), tmp_path)
    for shape in [(15,), (5, 3)]:
        assert list(first_batch(source, columns=["id"], shapes={"x": shape}, nullable=["x"])) == ["id"]
    with pytest.raises(Error, match="there is no column 'y'"):
        seqrecords.load(source, columns=["id"], shapes={"y": (15,)})


@pytest.mark.parametrize("kind", [*KINDS, "foreign", "stream"])
def test_convert_ignores_the_shapes_of_columns_that_are_left_out(tmp_path, kind):
    table = pa.table({"id": range(4), "x": FLAT})
    source = [table] if kind == "stream" else source_of(kind, table, tmp_path)
    options = {"columns": ["id"], "nullable": ["x"], "quiet": True}
    with pytest.raises(Error, match="there is no column 'y'"):
        seqrecords.to_records(source, tmp_path / "out", shape={"y": (15,)}, **options)
    assert seqrecords.to_records(source, tmp_path / "out", shape={"x": (5, 3)}, **options).schema.names == ["id"]


def test_convert_makes_a_list_of_another_tools_key(tmp_path):
    path = foreign(tmp_path, [example(tags=n, other=1) for n in range(2)])
    out = tmp_path / "out"
    options = {"columns": ["tags"], "types": {"tags": "int8"}, "mode": "append", "quiet": True}
    seqrecords.to_records(path, out, shape={"tags": (None,)}, **options)
    assert verify.main([str(out), "--against", str(path), "--types", "tags=int8"]) == 0
    with pytest.raises(Error, match="written with --shape for this column, give that again"):
        seqrecords.to_records(path, out, append_id="again", **options)
    seqrecords.to_records(foreign(tmp_path, [example(tags=[2, 3])]), out, **options)
    assert first_batch(out)["tags"].to_list() == [[0], [1], [2, 3]]


def test_a_column_that_is_left_out_may_be_a_field_or_be_in_one_file(tmp_path):
    events = [[{"a": 1, "b": [1, 2]}]]
    pq.write_table(pa.table({"e": events}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"e": events, "x": [[1]]}), tmp_path / "1.parquet")
    batch = first_batch(tmp_path, columns=["e.a"], shapes={"x": (None,), "e.b": (None, 2)})
    assert batch["e.a"].shape == (2, None)


def test_convert_folds_and_appends_to_lists_that_were_nested(tmp_path):
    pq.write_table(pa.table({"x": FLAT}), tmp_path / "flat.parquet")
    flags = ["--input", str(tmp_path / "flat.parquet"), "--shape", "x=5,3", "--quiet", "--output"]
    assert convert.main([*flags, str(tmp_path / "a")]) == 0
    assert np.array_equal(first_batch(tmp_path / "a")["x"], VALUES)
    assert verify.main([str(tmp_path / "a"), "--against", str(tmp_path / "flat.parquet")]) == 0
    seqrecords.to_records(pa.table({"x": VALUES.tolist()}), tmp_path / "b", quiet=True)
    assert convert.main([*flags, str(tmp_path / "b"), "--mode", "append", "--append-id", "flat"]) == 0
    assert np.array_equal(first_batch(tmp_path / "b")["x"], np.concatenate([VALUES, VALUES]))
    with pytest.raises(Error, match=r"flat\.parquet, row 0, column x: its 15 values do not fill the shape \[N, 2\]"):
        seqrecords.to_records(tmp_path / "flat.parquet", tmp_path / "c", shape={"x": (None, 2)})


@pytest.mark.parametrize("kind", ["parquet", "records"])
def test_describe_shows_the_shape_of_a_tensor_column(tmp_path, capsys, kind):
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES)})
    assert describe.main([store(table, kind, tmp_path, 1)]) == 0
    assert "tensor [5, 3]" in capsys.readouterr().out

"""WriteRecords in real pipelines."""

import itertools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from apache_beam.testing import test_stream
from apache_beam.testing.util import assert_that, equal_to

import seqrecords
from seqcodecs import Error
from seqrecords.beam import WriteRecords
from seqrecords.tasks.inputs import TableFragment
from tests.helpers.comparing import assert_same_table
from tests.services.beam_pipelines import counters, new_pipeline


def write(elements, output, *flags, **options):
    with new_pipeline(*flags) as pipeline:
        pipeline | beam.Create(elements) | WriteRecords(output, **options)
    return pipeline.result


def rows_of(path):
    return seqrecords.load(path).to_arrow().sort_by("id").to_pylist()


def assert_no_leftover_files(path):
    listed = {shard.path for shard in seqrecords.load(path).spec.shards}
    assert {file.relative_to(path).as_posix() for file in path.rglob("part-*")} == listed
    assert (path / "_SUCCESS").exists()
    assert not (path / "_work").exists()


def test_tables_come_back_equal_and_are_counted(tmp_path):
    table = pa.table(
        {
            "id": pa.array(range(300), pa.int32()),
            "frames": [[[0.1 * i, -0.0], None, []] if i % 7 else None for i in range(300)],
            "about": pa.array([[("k", i)] for i in range(300)], pa.map_(pa.string(), pa.int16())),
        }
    )
    with new_pipeline() as pipeline:
        elements = [table[:100], table[:0], *table[100:].to_batches(7)]
        spec = pipeline | beam.Create(elements) | WriteRecords(tmp_path, compression="gzip")
        assert_that(spec | beam.Map(lambda spec: spec.rows), equal_to([300]))
    assert_same_table(seqrecords.load(tmp_path).to_arrow().sort_by("id"), table)
    sizes = [file.stat().st_size for file in tmp_path.glob("part-*.gz")]
    assert counters(pipeline.result) == {"rows_written": 300, "bytes_written": sum(sizes), "shards_written": len(sizes)}


def test_the_schema_of_dicts_comes_from_all_of_them(tmp_path):
    rows = [{"id": i, "x": i, "tags": []} for i in range(3000)]
    rows += [{"id": 3000, "x": 0.5, "tags": ["a"], "late": {"deep": [[1]]}}, {}]
    write(rows, tmp_path)
    assert rows_of(tmp_path) == [dict.fromkeys(rows[-2]) | row for row in rows]


class Event(NamedTuple):
    kind: str
    weight: np.float32


class Visit(NamedTuple):
    id: np.int32
    events: Sequence[Event]
    counts: Mapping[str, int]
    anything: Any


def test_rows_have_the_types_of_their_beam_schema(tmp_path):
    visits = [Visit(1, [Event("a", 0.5), Event("b", 0)], {"k": 1}, [1.5]), Visit(2, [], {}, None)]
    with new_pipeline() as pipeline:
        numbers = pipeline | beam.Create([0, 1])
        numbers | beam.Map(visits.__getitem__).with_output_types(Visit) | "Visits" >> WriteRecords(tmp_path / "visits")
        numbers | beam.Select(id=lambda n: int(n), name=lambda n: str(n)) | "Rows" >> WriteRecords(tmp_path / "rows")
    events = pa.list_(pa.struct({"kind": pa.string(), "weight": pa.float32()}))
    types = [pa.int32(), events, pa.map_(pa.string(), pa.int64()), pa.list_(pa.float64())]
    assert seqrecords.load(tmp_path / "visits").schema.types == types
    assert [list(row.values()) for row in rows_of(tmp_path / "visits")] == [
        [1, [{"kind": "a", "weight": 0.5}, {"kind": "b", "weight": 0}], [("k", 1)], [1.5]],
        [2, [], [], None],
    ]
    assert rows_of(tmp_path / "rows") == [{"id": 0, "name": "0"}, {"id": 1, "name": "1"}]


def test_a_key_outside_the_schema_is_refused_unless_columns_are_chosen(tmp_path):
    rows, schema = [{"id": 1}, {"id": 2, "extra": {1, 2}}], pa.schema({"id": pa.int8()})
    with pytest.raises(Exception, match="an element has extra, which the schema lacks"):
        write([{"id": 1, "extra": 2}], tmp_path, schema=schema)
    assert not (tmp_path / "_spec.json").exists()
    write(rows, tmp_path, schema=schema.append(pa.field("x", pa.int8())), columns=["id"], nullable=["x"])
    assert rows_of(tmp_path) == [{"id": 1}, {"id": 2}]
    assert_no_leftover_files(tmp_path)


@pytest.mark.parametrize("options", [{}, {"shards": 2}], ids=str)
def test_repeated_bundles_neither_duplicate_nor_lose_rows(tmp_path, options):
    """The runner runs every bundle twice, including the commit, and keeps one result. The rows are all equal."""
    write([{"id": 1}] * 40, tmp_path, "--direct_runner_bundle_repeat=1", **options)
    assert rows_of(tmp_path) == [{"id": 1}] * 40
    assert_no_leftover_files(tmp_path)


def test_shards_are_even_whatever_the_elements(tmp_path):
    ids = pa.table({"id": range(30_003)})
    write([ids[:29_000], ids[29_000:29_001], *ids[29_001:].to_pylist()], tmp_path, shards=4)
    data = seqrecords.load(tmp_path)
    assert [shard.rows for shard in data.spec.shards] == [7501, 7501, 7501, 7500]
    assert data.to_arrow().sort_by("id") == ids


def test_a_slice_is_pickled_without_the_rest_of_its_table():
    batch = pa.record_batch({"id": range(100_000)})[500:510]
    data = pickle.dumps(TableFragment(batch))
    assert len(data) < 1000
    assert pickle.loads(data).batch == batch


def test_all_windows_make_one_dataset(tmp_path):
    with new_pipeline() as pipeline:
        stamped = pipeline | beam.Create(range(20)) | beam.Map(lambda i: beam.window.TimestampedValue({"id": i}, i))
        windowed = stamped | beam.WindowInto(
            beam.window.FixedWindows(3),
            trigger=beam.trigger.Repeatedly(beam.trigger.AfterCount(1)),
            accumulation_mode=beam.trigger.AccumulationMode.ACCUMULATING,
        )
        windowed | WriteRecords(tmp_path, shards=50)
    assert rows_of(tmp_path) == [{"id": i} for i in range(20)]
    assert len(seqrecords.load(tmp_path).spec.shards) == 20


def test_an_empty_collection_needs_a_schema_from_somewhere(tmp_path):
    schema = pa.schema({"id": pa.int16()})
    with pytest.raises(Exception, match="is empty, so there is no schema to infer"):
        write([], tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.warns(UserWarning, match="empty dataset"):
        write([], tmp_path / "out", schema=schema, shards=2)
    with pytest.warns(UserWarning, match="empty dataset"):
        write([], tmp_path / "out", mode="append")
    assert seqrecords.load(tmp_path / "out").to_arrow() == schema.empty_table()


@pytest.mark.integration
def test_modes(tmp_path):
    def days(**counts):
        ids = itertools.count()
        return [{"id": next(ids), "day": day} for day, count in counts.items() for _ in range(count)]

    def stored_days():
        assert_no_leftover_files(tmp_path)
        return "".join(sorted(row["day"] for row in rows_of(tmp_path)))

    write(days(a=2, b=1), tmp_path, partition_by="day")
    with pytest.raises(Error, match="already holds a dataset"):
        new_pipeline() | beam.Create(days(c=1)) | WriteRecords(tmp_path)
    write(days(c=1), tmp_path, mode="ignore")
    assert stored_days() == "aab"
    write(days(b=1, c=1), tmp_path, mode="append")
    with pytest.raises(Exception, match="the same rows"):
        write(days(b=1, c=1), tmp_path, mode="append", shards=1)
    for _ in range(2):
        write(days(b=1, c=1), tmp_path, mode="append", append_id="again")
    assert stored_days() == "aabbbcc"
    write(days(b=4), tmp_path, mode="overwrite-partitions", replace="day>a")
    assert stored_days() == "aabbbb"
    write(days(z=1), tmp_path, mode="overwrite")
    assert stored_days() == "z"


def test_a_transform_and_splits(tmp_path):
    def halves(table):
        return table.filter(pc.less(table["id"], 50)).append_column(
            "half", pa.repeat(0.5, pc.sum(pc.less(table["id"], 50)).as_py() or 0)
        )

    split = {"train": 0.5, "eval": 0.5}
    write([{"id": i} for i in range(100)], tmp_path, transform=halves, split=split, split_by="id")
    train, held_out = rows_of(tmp_path / "train"), rows_of(tmp_path / "eval")
    assert min(len(train), len(held_out)) > 10
    assert sorted(train + held_out, key=lambda row: row["id"]) == [{"id": i, "half": 0.5} for i in range(50)]


@pytest.mark.integration
def test_rename_and_a_transform_that_depends_on_the_batches(tmp_path):
    def center(table):
        return table.append_column("x", pc.subtract(table["id"], pc.mean(table["id"])))

    elements = [{"id": i, "image": {"encoded": b"x"}} for i in range(40)]
    options = {"transform": center, "rename": {"image.encoded": "image/encoded"}}
    with pytest.raises(Exception, match="center depends on which rows share a batch"):
        write(elements, tmp_path, **options)
    write(elements, tmp_path, per_batch=True, **options)
    assert seqrecords.load(tmp_path).schema.names == ["id", "image/encoded", "x"]
    assert {row["image/encoded"] for row in rows_of(tmp_path)} == {b"x"}


def test_wrong_use_is_refused(tmp_path):
    with pytest.raises(Error, match="unbounded"):
        new_pipeline() | test_stream.TestStream().add_elements([{"id": 1}]) | WriteRecords(tmp_path / "out")
    with pytest.raises(Error, match="is it shards"):
        WriteRecords(tmp_path, shard=2)
    with pytest.raises(Error, match="no option workers"):
        WriteRecords(tmp_path, workers=2)
    with pytest.raises(Exception, match="takes Arrow tables, dicts or rows with a schema, not tuple"):
        write([(1, 2)], tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_types_casts_each_element_before_the_schemas_are_merged(tmp_path):
    elements = [pa.table({"id": ["1"], "x": [[0.5]]}), pa.table({"id": [2.0], "x": pa.nulls(1, pa.string())})]
    write([*elements, {"id": 3, "x": [b"7"]}], tmp_path / "out", types={"id": "int8", "x": "float"})
    assert rows_of(tmp_path / "out") == [{"id": 1, "x": [0.5]}, {"id": 2, "x": None}, {"id": 3, "x": [7.0]}]
    assert seqrecords.load(tmp_path / "out").schema.field("id").type == pa.int8()

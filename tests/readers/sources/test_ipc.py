"""Arrow IPC files and frames in memory, as `load` and `to_records` take them."""

import gzip
import json
import pickle
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqrecords
from readers.ipc import blocks, index
from readers.sources import ipc
from seqcodecs import Error
from seqrecords.commands import describe, verify
from tests.helpers import strategies
from tests.helpers.comparing import assert_same_table
from tests.helpers.converting import convert, ids, rows, tree

TABLE = rows(0, 60)
FORMATS = ["file", "stream"]


def ipc_bytes(data, kind="stream", size=7, **options):
    batches = data.to_batches(size) if isinstance(data, pa.Table) else data
    sink = pa.BufferOutputStream()
    schema = data.schema if isinstance(data, pa.Table) else batches[0].schema
    with getattr(pa.ipc, f"new_{kind}")(sink, schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write(pa.concat_batches([batch]))  # pyarrow 19 writes wrong offsets for some slices.
    return sink.getvalue().to_pybytes()


def save(path, *arguments, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(ipc_bytes(*arguments, **options))
    return path


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(index, "_BLOCK_BYTES", 1000)


@settings(max_examples=15)
@given(strategies.tables(), st.sampled_from(FORMATS), st.sampled_from([None, "zstd", "lz4"]), st.integers(1, 4))
def test_any_table_reads_as_it_does_from_memory(table, kind, compression, size):
    table = table.unify_dictionaries()
    found, expected = seqrecords.load(ipc_bytes(table, kind, size, compression=compression)), seqrecords.load(table)
    assert found.spec.to_json() == expected.spec.to_json()
    assert_same_table(found[1:].to_arrow(), expected[1:].to_arrow())


@pytest.mark.parametrize("kind", FORMATS)
def test_random_access_shuffles_and_resuming_on_every_store(kind, store, monkeypatch):
    monkeypatch.setattr(blocks, "BATCH_BYTES", 2000)
    (store / "0.arrow").write(ipc_bytes(TABLE[:40], kind))
    (store / "1.arrow").write(ipc_bytes(TABLE[40:], kind, 20, compression="zstd"))
    data = seqrecords.load(store)
    assert pickle.loads(pickle.dumps(data)).to_arrow() == TABLE
    assert data[[59, 3, 41]].to_arrow() == TABLE.take([59, 3, 41])
    batches = data.shuffle(0, buffer_bytes=2000).batches(8)
    epoch = [batch["id"].tolist() for batch in batches]
    assert sorted(row for batch in epoch for row in batch) == list(range(60))
    resumed = seqrecords.load(store).shuffle(0, buffer_bytes=2000).batches(8, start=batches.state(3))
    assert [batch["id"].tolist() for batch in resumed] == epoch[3:]


def test_a_file_that_changed_is_noticed(tmp_path):
    path = save(tmp_path / "a.arrow", pa.table({"id": [1, 2]}))
    data = seqrecords.load(path)
    state = data.batches(1).state(1)
    save(path, pa.table({"id": [3, 4]}))
    with pytest.raises(Error, match="has changed"):
        data.to_arrow()
    with pytest.raises(Error, match="state"):
        next(iter(seqrecords.load(path).batches(1, start=state)))


@pytest.mark.parametrize(("kind", "deltas"), [("stream", False), ("stream", True), ("file", True)])
def test_dictionaries_that_grow_or_are_replaced(kind, deltas):
    words = [f"word {number}" for number in range(40)]
    arrays = [pa.DictionaryArray.from_arrays([number] * 50, words[: number + 1]) for number in range(40)]
    data = seqrecords.load(
        ipc_bytes([pa.record_batch({"w": array}) for array in arrays], kind, emit_dictionary_deltas=deltas)
    )
    assert [data[row]["w"] for row in range(49, 2000, 150)] == words[::3]
    assert data.to_arrow()["w"].to_pylist() == np.repeat(words, 50).tolist()


@pytest.mark.parametrize("write", ["write_ipc", "write_ipc_stream", "sink_ipc"])
def test_the_files_of_polars(write, tmp_path):
    frame = pl.from_arrow(TABLE).with_columns(kind=pl.col("day").cast(pl.Categorical), text=pl.col("day") + "x" * 20)
    getattr(frame.lazy() if write == "sink_ipc" else frame, write)(tmp_path / "a.ipc")
    assert seqrecords.load(tmp_path / "a.ipc")[5:].to_arrow().to_pylist() == frame[5:].to_dicts()


def test_folders_columns_and_files_that_differ(tmp_path, tmp_path_factory):
    save(tmp_path / "k=1/a.arrow", pa.table({"id": pa.array([1], pa.int8()), "odd": [1], "s": [{"a": 1, "b": [2]}]}))
    save(tmp_path / "k=2/a.arrow", pa.table({"id": [2], "odd": ["x"]}), "file")
    with pytest.raises(Error, match=r"odd has two types(.|\n)*k=2/a.arrow"):
        seqrecords.load(tmp_path)
    types = {"odd": "string", "k": "string"}
    output = tmp_path_factory.mktemp("out")
    convert(tmp_path, output, types=types)
    for found in (seqrecords.load(tmp_path, types=types), seqrecords.load(output)):
        assert [(row["odd"], row["k"]) for row in found] == [("1", "1"), ("x", "2")]
    data = seqrecords.load(tmp_path, columns=["k", "id", "s.a"])
    assert data.to_arrow().to_pydict() == {"k": [1, 2], "id": [1, 2], "s": [{"a": 1}, None]}
    assert data.filter(pc.field("k") == 2)[0]["id"] == 2
    assert seqrecords.load(tmp_path, columns=["k"]).to_arrow()["k"].to_pylist() == [1, 2]
    assert ids(tmp_path, where=pc.field("k") == 1, columns=["id"], shapes={"s.b": (1,)}) == [1]
    assert ids(tmp_path, where=pc.field("k") == 3) == []


def test_the_headers_show_a_late_null_and_a_late_length(monkeypatch):
    monkeypatch.setattr(ipc, "_FULL_SCAN_BYTES", 0)
    table = pa.table({"n": [1] * 70 + [None] + [1] * 229, "x": [[1, 2]] * 220 + [[1]] + [[1, 2]] * 79})
    data = seqrecords.load(ipc_bytes(table))
    assert data.spec.inferred == "sample"
    assert data.spec.profile == seqrecords.load(table).spec.profile


@pytest.mark.parametrize("kind", FORMATS)
def test_damage_is_an_error_and_never_a_crash(kind):
    intact = ipc_bytes(TABLE, kind, 30)
    with pytest.raises(Error, match=r"not a valid Arrow IPC file: it .*cut short"):
        seqrecords.load(intact[:-50])
    generator = random.Random(0)
    failures = 0
    for _ in range(60):
        damaged = bytearray(intact)
        damaged[generator.randrange(len(intact))] ^= generator.choice([1, 0x40, 0xFF])
        try:
            seqrecords.load(bytes(damaged)).to_arrow().validate(full=True)
        except Error:
            failures += 1
    assert failures > 6


def test_two_streams_in_one_file_are_not_read_as_one():
    with pytest.raises(Error, match="more bytes follow"):
        seqrecords.load(ipc_bytes(TABLE) * 2)


@pytest.mark.parametrize("kind", FORMATS)
def test_the_commands_take_them(kind, tmp_path, capsys):
    path = save(tmp_path / "in/a.arrow", TABLE, kind)
    convert(path.parent, tmp_path / "found", shards=7)
    convert(TABLE, tmp_path / "expected", shards=7)
    assert tree(tmp_path / "found") == tree(tmp_path / "expected")
    assert describe.main([str(path)]) == verify.main([str(tmp_path / "found"), "--against", str(path)]) == 0
    assert "Arrow IPC, 60 rows, 1 file" in capsys.readouterr().out


def save_like_hugging_face(folder, table):
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    for name, half in zip(names, (table[:2], table[2:]), strict=True):
        save(folder / name, half)
    save(folder / "cache-0123456789abcdef.arrow", TABLE)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (folder / "dataset_info.json").write_text(json.dumps({"features": {}}))


def test_a_folder_of_hugging_face_gives_only_the_files_of_its_state(tmp_path):
    saved = tmp_path / "saved"
    save_like_hugging_face(saved / "train", rows(0, 5))
    save_like_hugging_face(saved / "test", rows(5, 9))
    (saved / "dataset_dict.json").write_text(json.dumps({"splits": ["train", "test"]}))
    convert([saved / "train", saved / "test"], tmp_path / "out")
    assert ids([saved / "train", saved / "test"]) == ids(tmp_path / "out") == list(range(9))
    with pytest.raises(Error, match="has the splits train, test"):
        seqrecords.load(saved)
    convert(saved, tmp_path / "one", input_split="test")
    assert ids(saved, split="test") == ids(tmp_path / "one") == [5, 6, 7, 8]
    with pytest.raises(Error, match="has no split 'val'"):
        seqrecords.load(saved, split="val")
    (saved / "test/data-00001-of-00002.arrow").unlink()
    with pytest.raises(Error, match=r"00001-of-00002.arrow is missing"):
        seqrecords.load(saved / "test")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.txt"])
def test_the_refusal_of_json_points_to_its_recipe(name, tmp_path):
    text = b'{"id": 1}\n{"id": 2}\n'
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    for use in (seqrecords.load, lambda source: convert(source, tmp_path / "out")):
        with pytest.raises(Error, match=r"is JSON.*duckdb.*docs/inputs.md"):
            use(tmp_path)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, dict])
def test_load_takes_frames(make):
    data = seqrecords.load(make(TABLE.to_pydict()))
    assert data.to_arrow().to_pylist() == TABLE.to_pylist()
    assert seqrecords.load(make({"x": [1.0]}), types={"x": "int8"}).schema.types == [pa.int8()]
    assert next(iter(data.batches(4)))["frames"].shape == (4, None, 2)


@pytest.mark.parametrize("result", [lambda frame: frame, lambda frame: frame.to_dict()], ids=["frame", "series"])
def test_a_function_may_return_polars(result, tmp_path):
    def shift(table):
        return result(pl.from_arrow(table).with_columns(odd=pl.when(pl.col("id") % 2 == 1).then(pl.col("id"))))

    expected = TABLE.append_column("odd", pa.array([i if i % 2 else None for i in range(60)])).to_pylist()
    convert(TABLE, tmp_path, transform=shift)
    assert seqrecords.load(tmp_path).to_arrow().to_pylist() == list(seqrecords.load(TABLE).map(shift)) == expected

"""Packs have every element once, in the order that the manual gives, and are nearly full."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.training import KINDS, CountingFileSystem, joined, plain, sequences, store
from tests.readers.derived.packing_rules import documents, reference_packs

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.lognormal(1.8, 0.9, 2500).astype(int).clip(0, 32).tolist()  # They make several runs.


def expected_pack(rows, columns):
    sizes = [len(row[columns[0]]) for row in rows]
    return {
        name: joined(row[name] for row in rows) if name in columns else [row[name] for row in rows] for name in rows[0]
    } | {
        "segment_ids": [i + 1 for i, size in enumerate(sizes) for _ in range(size)],
        "positions": [position for size in sizes for position in range(size)],
    }


@pytest.fixture(scope="module")
def expected():
    rows = documents(LENGTHS).to_pylist()
    return [expected_pack([rows[i] for i in pack], ["tokens"]) for pack in reference_packs(LENGTHS, 32)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("blocks", [2, 17])
def test_every_source_gives_the_packs_of_the_manual(kind, blocks, expected, tmp_path):
    packs = seqrecords.load(store(documents(LENGTHS), kind, tmp_path, blocks)).pack("tokens", 32)
    assert len(packs) == len(expected) > 512
    assert list(packs) == expected
    assert packs[300] == expected[300]
    assert list(packs[[400, 3, 400, 290]]) == [expected[i] for i in (400, 3, 400, 290)]
    shuffled = packs.shuffle(0, buffer_bytes=30_000)
    shares = [plain(shuffled.shard(i, 3).batches(7, epochs=2)) for i in range(3)]
    steps = len(shares[0]) // 2
    epochs = [
        [ids for share in shares for batch in share[part] for ids in batch["id"]]
        for part in (slice(steps), slice(steps, None))
    ]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(pack["id"] for pack in expected)


@pytest.mark.parametrize(("low", "high", "length"), [(3, 3, 10), (7, 9, 40), (1, 20, 20), (0, 1, 3), (100, 600, 700)])
def test_other_lengths_give_the_packs_of_the_manual(low, high, length):
    lengths = np.random.default_rng(1).integers(low, high + 1, 1400).tolist()
    packs = seqrecords.load(documents(lengths)).pack("tokens", length)
    assert packs.to_arrow()["id"].to_pylist() == reference_packs(lengths, length)


@pytest.mark.parametrize(
    "lengths",
    [
        RANDOM.lognormal(3.5, 1, 20_000).clip(1, 1024),
        RANDOM.uniform(50, 100, 20_000),
        RANDOM.normal(75, 8, 20_000),
        RANDOM.exponential(60, 20_000) + 1,
    ],
)
def test_short_rows_fill_the_packs(lengths):
    lengths = lengths.astype(int)
    assert lengths.sum() / len(seqrecords.load(documents(lengths)).pack("tokens", 1024)) > 0.995 * 1024


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("column", ["ids", "tags", "pairs", "frames", "events", "point"])
def test_any_list_is_joined_and_any_other_column_gets_an_entry_for_each_segment(kind, column, tmp_path):
    table = sequences(40)
    rows = table.to_pylist()
    packs = seqrecords.load(store(table, kind, tmp_path, 3)).pack(column, 13)
    members = reference_packs([len(row[column] or ()) for row in rows], 13)
    expected = pa.Table.from_pylist(
        [expected_pack([rows[i] for i in pack], [column]) for pack in members], packs.schema
    )
    assert packs.to_arrow().equals(expected)
    for options in ({}, {"pad": True, "floats": "float32"}):
        (batch,), (wanted,) = (
            plain(packs.batches(99, **options)),
            plain(seqrecords.load(expected).batches(99, **options)),
        )
        assert {key: batch[key] for key in wanted} == wanted
    batch = next(iter(packs.batches(2)))
    assert batch["segment_ids"].dtype == batch["positions"].dtype == np.int32


def test_a_list_in_a_struct_and_types_with_categories():
    table = pa.table(
        {
            "s": [{"a": [1, 2], "n": 5}, None, {"a": [3], "n": None}],
            "level": pa.DictionaryArray.from_arrays([1, 0, 0], ["low", "high"], ordered=True),
            "m": pa.array([[("k", 1), ("l", 2)], [], [("k", 3)]], pa.map_(pa.string(), pa.int8())),
        }
    )
    packs = seqrecords.load(table).pack(["s.a", "m"], 4)
    assert list(packs) == [
        {
            "s": {"a": [1, 2, 3], "n": [5, None]},
            "level": ["high", "low"],
            "m": [("k", 1), ("l", 2), ("k", 3)],
            "segment_ids": [1, 1, 2],
            "positions": [0, 1, 0],
        }
    ]
    (batch,) = plain(packs.batches(1))
    assert (batch["s.n.null1"], batch["level"]) == ([[False, True]], [[b"high", b"low"]])
    assert "s.a.null0" not in batch


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("long", ["split", "keep_first"])
def test_long_rows_are_cut(kind, long, tmp_path):
    lengths = [3, 0, 4000, 8, 16, 9, *LENGTHS[:300]]
    table = documents(lengths)
    pieces = [
        row | {"tokens": row["tokens"][start : start + 8]}
        for row in table.to_pylist()
        for start in range(0, max(len(row["tokens"]), 1), 8 if long == "split" else 9999)
    ]
    members = reference_packs([len(piece["tokens"]) for piece in pieces], 8)
    expected = [expected_pack([pieces[i] for i in pack], ["tokens"]) for pack in members]
    packs = seqrecords.load(store(table, kind, tmp_path, 5)).pack("tokens", 8, long=long)
    assert list(packs) == expected
    assert sorted(packs.shuffle(1, buffer_bytes=5000), key=str) == sorted(expected, key=str)


def test_other_operations_take_packs():
    data = seqrecords.load(documents(LENGTHS[:200]))
    packs = data.pack("tokens", 32)
    few_segments = packs.filter(pc.list_value_length(pc.field("id")) < 3)
    assert list(few_segments) == [pack for pack in packs if len(pack["id"]) < 3]
    assert joined(row["positions"] for row in packs.windows("positions", 5)) == joined(p["positions"] for p in packs)
    mixed = seqrecords.mix([packs, data.pack("tokens", 64).shuffle(0)])
    assert sorted(joined(joined(batch["tokens"] for batch in plain(mixed.batches(4))))) == sorted(
        2 * list(range(sum(LENGTHS[:200])))
    )
    assert len(data[:0].pack("tokens", 5).shuffle(0).batches(2)) == 0
    assert list(seqrecords.load(documents([0, 0])).pack("tokens", 5).shuffle(0)) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.pack("tokens", 4), r'row 1, column tokens: its list has 5 elements.*long="split"'),
        (lambda data: data[1:].pack("tokens", 4), "row 1, column tokens"),
        (lambda data: data.pack("tokens", 0), "length"),
        (lambda data: data.pack("tokens", 2**31), "length is at most"),
        (lambda data: data.pack("tokens", 9, long="drop"), "long is"),
        (lambda data: data.pack("id", 9), "pack takes lists, and id is int64"),
        (lambda data: data.pack([], 9), "at least one column"),
        (lambda data: data.pack("tokens", 9).pack("tokens", 20), "pack adds a column"),
        (lambda data: data.shuffle(0).pack("tokens", 9), r"data.pack\(...\).shuffle"),
        (lambda data: data.shard(0, 2).pack("tokens", 9), r"data.pack\(...\).shard"),
        (lambda data: seqrecords.mix([data, data]).pack("tokens", 9), r"a.pack\("),
        (lambda data: list(data.pack(["tokens", "other"], 9)), "row 2, column other: its list has 2 elements"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(Error, match=message):
        call(seqrecords.load(documents([2, 5, 1]).append_column("other", [[[0] * 2, [0] * 5, [0] * 2]])))


@pytest.mark.parametrize("empty", [[], None])
@pytest.mark.parametrize("columns", [["a", "b"], ["b", "a"]])
def test_an_empty_list_does_not_hide_the_elements_of_another(empty, columns):
    data = seqrecords.load(pa.table({"a": [[1], [], [2], empty], "b": [[3], None, [4], [5, 6]]}).select(columns))
    assert [(pack["a"], pack["b"]) for pack in data[:3].pack(columns, 4)] == [([1, 2], [3, 4])]
    for rows in (data, data[1:], data.map(lambda table: table)):
        with pytest.raises(Error, match=r"row 3, column .: its list has . elements"):
            list(rows.pack(columns, 4))


def test_a_map_that_is_not_deterministic_is_noticed():
    repeats = [1]
    data = seqrecords.load(documents([2, 2])).map(
        lambda t: {"tokens": [row * repeats[0] for row in t["tokens"].to_pylist()]}
    )
    packs = data.pack("tokens", 4)
    repeats[0] = 2
    with pytest.raises(Error, match="must be deterministic"):
        list(packs)


def test_a_state_refuses_another_length():
    data = seqrecords.load(documents([2, 2, 2, 2]))
    state = data.pack("tokens", 4).batches(1).state(1)
    assert len(data.pack("tokens", 4).batches(1, start=state)) == 1
    with pytest.raises(Error, match="packs"):
        data.pack("tokens", 5).batches(1, start=state)  # Even though the packs have the same rows.


def test_a_damaged_record_is_left_out(tmp_path):
    folder = store(documents([2, 3, 4, 5]), "records", tmp_path, 1)
    before = seqrecords.load(folder, on_error="skip").pack("tokens", 20)
    (shard,) = Path(folder).glob("part-*.tfrecord")
    content = bytearray(shard.read_bytes())
    content[-6] ^= 1
    shard.write_bytes(content)
    for _ in range(2):
        data = seqrecords.load(folder, on_error="skip", cache=tmp_path / "cache")
        with pytest.warns(UserWarning, match="skipped 1 damaged"):
            assert [pack["id"] for pack in data.pack("tokens", 20)] == [[0, 1, 2]]
        assert [pack["id"] for pack in data.pack("tokens", 4, long="split")] == [[0], [1], [2]]
        assert [batch["id"].tolist() for batch in data.batches(9, bucket_by="tokens", max_elements=99)] == [[0, 1, 2]]
    with pytest.warns(UserWarning, match="skipped 1 damaged"), pytest.raises(Error, match="record 3 was damaged after"):
        list(before)


def test_a_shuffled_epoch_reads_each_row_group_about_once(tmp_path):
    table = documents(LENGTHS * 40)
    meter = CountingFileSystem()
    packs = meter.load(store(table, "parquet", tmp_path, 4)).pack("tokens", 32).shuffle(0)
    batches = packs.batches(512)
    before = meter.bytes
    assert sum(len(batch["tokens"].flat_values) for batch in batches) == 40 * sum(LENGTHS)
    assert meter.bytes - before < 2 * (tmp_path / "parquet/part.parquet").stat().st_size


def test_packs_keep_at_most_8_bytes_for_each_row():
    data = seqrecords.load(documents(LENGTHS * 20))
    for length, long in itertools.product([32, 20], ["split", "keep_first"]):
        source = data.pack("tokens", length, long=long)._chain.source
        kept = [*vars(source.grouping).values(), getattr(source.base.source, "group_offsets", None)]
        assert sum(array.nbytes for array in kept if array is not None) < 8 * len(data)

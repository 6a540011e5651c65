"""Random chains of operations give the rows that plain Python gives, and keep every promise about batches."""

import json
import pickle
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import strategies as st

import seqrecords
from seqcodecs import Error
from tests.helpers.training import KINDS, CountingFileSystem, ids_of, joined, store
from tests.readers.derived.packing_rules import reference_packs
from tests.readers.properties import on_examples

ROWS = 60
SPLITS = {"split": None, "keep_first": 1}
TABLE = pa.table(
    {
        "id": range(ROWS),
        "tag": [None if i % 7 == 0 else f"t{i % 4}" for i in range(ROWS)],
        "items": [None if i % 11 == 5 else list(range(100 * i, 100 * i + i % 9)) for i in range(ROWS)],
    }
)

CONDITIONS = [
    (pc.field("id") >= 23, lambda row: row["id"] >= 23),
    (pc.field("tag") != "t1", lambda row: row["tag"] not in (None, "t1")),
    (pc.list_value_length(pc.field("items")) >= 2, lambda row: len(row["items"] or ()) >= 2),
    (
        pc.field("id").isin([3, 44, 45]) | pc.field("tag").is_null(),
        lambda row: row["id"] in (3, 44, 45) or not row["tag"],
    ),
]


def shift_ids(table):
    return table.set_column(0, "id", pc.add(table["id"], 1))


def with_seeds(table, seeds):
    return table.append_column("seed", pa.array(seeds))


def windows_of(row, size, stride, short):
    items = row["items"] or []
    windows = []
    for start in range(0, len(items), stride):
        windows.append(items[start : start + size])
        if start + size >= len(items):
            break
    if short == "drop":
        return [row | {"items": window} for window in windows if len(window) == size]
    return [row | {"items": window} for window in windows] or [row]


def flatten_packs(table):
    """Gives packs the columns of ordinary rows, so that any operation can follow."""
    first = {name: pc.list_element(table[name], 0) for name in ("id", "tag")}
    return pa.table(first | {"items": table["items"]})


def packs_of(rows, length, long):
    pieces = [
        piece for row in rows if row["items"] for piece in windows_of(row, length, length, "keep")[: SPLITS[long]]
    ]
    packs = reference_packs([len(piece["items"]) for piece in pieces], length)
    return [pieces[pack[0]] | {"items": [item for i in pack for item in pieces[i]["items"]]} for pack in packs]


def key(row):
    return json.dumps([row["id"], row["items"] or [], row.get("seed")])


def keys_of(batches):
    """Returns the keys of the real rows in each batch."""
    result = []
    for batch in batches:
        items = batch["items"].to_list() if hasattr(batch["items"], "to_list") else batch["items"].tolist()
        seeds = batch["seed"].tolist() if "seed" in batch else [None] * len(items)
        real = batch["row.mask"].tolist() if "row.mask" in batch else [True] * len(items)
        rows = zip(batch["id"].tolist(), items, seeds, real, strict=True)
        result.append([json.dumps(row) for *row, is_real in rows if is_real])
    return result


def flat(batches):
    return [row for batch in batches for row in batch]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {kind: store(TABLE, kind, folder, blocks=6) for kind in KINDS}


def draw_fixed_chain(draw, sources):
    """Returns a dataset that has the same rows in each epoch, and those rows."""
    data, rows = seqrecords.load(sources[draw(st.sampled_from(KINDS))]), TABLE.to_pylist()
    for operation in draw(
        st.lists(st.sampled_from(["filter", "windows", "pack", "list", "slice", "map", "fixed"]), max_size=4)
    ):
        if operation == "filter":
            expression, condition = draw(st.sampled_from(CONDITIONS))
            data, rows = data.filter(expression), list(filter(condition, rows))
        elif operation == "windows":
            size, stride, short = (
                draw(st.integers(1, 5)),
                draw(st.integers(1, 6)),
                draw(st.sampled_from(["keep", "drop"])),
            )
            data = data.windows("items", size, stride=stride, short=short)
            rows = [window for row in rows for window in windows_of(row, size, stride, short)]
        elif operation == "pack" and rows:
            length, long = draw(st.integers(1, 20)), draw(st.sampled_from(list(SPLITS)))
            data = data.pack("items", length, long=long).map(flatten_packs, schema=TABLE.schema, nullable="tag")
            rows = packs_of(rows, length, long)
        elif operation == "list" and rows:
            positions = draw(st.lists(st.integers(-len(rows), len(rows) - 1), min_size=1, max_size=50))
            positions = sorted(positions) if draw(st.booleans()) else positions
            data, rows = data[positions], [rows[i] for i in positions]
        elif operation == "slice":
            cut = slice(draw(st.integers(0, len(rows) // 2)), draw(st.integers(len(rows) // 2, len(rows))))
            data, rows = data[cut], rows[cut]
        elif operation == "map":
            data, rows = data.map(shift_ids), [row | {"id": row["id"] + 1} for row in rows]
        elif operation == "fixed":
            data = data.shuffle(draw(st.integers(0, 9)), buffer_bytes=draw(st.sampled_from([300, 10**6])))
            shuffled = list(data)
            assert Counter(map(key, shuffled)) == Counter(map(key, rows))
            data, rows = data[1:], shuffled[1:]
    assert len(data) == len(rows)
    return data, rows


def maybe_shuffle(draw, data):
    return data.shuffle(3, buffer_bytes=draw(st.sampled_from([200, 1500, 10**6]))) if draw(st.booleans()) else data


def draw_training_data(draw, sources):
    """Returns a dataset that may be a shuffle or a mix, and may have seeds."""
    chains = [draw_fixed_chain(draw, sources)[0] for _ in range(draw(st.sampled_from([1, 1, 2, 3])))]
    chains = [maybe_shuffle(draw, data) for data in chains if len(data)] or [seqrecords.load(TABLE)]
    data = chains[0]
    if len(chains) > 1:
        weights = draw(st.lists(st.integers(1, 9), min_size=len(chains), max_size=len(chains)))
        data = seqrecords.mix(chains, weights=weights, rows=draw(st.integers(1, 90)))
    return data.map(with_seeds, seed=5) if draw(st.booleans()) else data


@on_examples(30, 150, drawing=st.data())
def test_a_chain_has_the_rows_of_plain_python(sources, drawing):
    draw = drawing.draw
    data, rows = draw_fixed_chain(draw, sources)
    assert pickle.loads(pickle.dumps(data)).to_arrow().to_pylist() == rows
    if rows:
        position = draw(st.integers(0, len(rows) - 1))
        assert data[position] == rows[position]
    size, workers = draw(st.integers(1, 9)), draw(st.integers(1, 4))
    assert flat(keys_of(data.batches(size))) == list(map(key, rows))

    shuffled = maybe_shuffle(draw, data)
    shares = [keys_of(shuffled.shard(i, workers).batches(size, epochs=2, remainder="pad")) for i in range(workers)]
    steps = -(-len(rows) // (workers * size))
    assert {len(share) for share in shares} == {2 * steps}
    for epoch in range(2):
        seen = [row for share in shares for row in flat(share[epoch * steps : (epoch + 1) * steps])]
        assert Counter(seen) == Counter(map(key, rows))


@on_examples(12, 80, drawing=st.data())
def test_the_rows_depend_neither_on_the_batch_size_nor_on_where_a_run_starts(sources, drawing):
    draw = drawing.draw
    workers = draw(st.integers(1, 3))
    data = draw_training_data(draw, sources).shard(draw(st.integers(0, workers - 1)), workers)
    options = {"epochs": 3, "remainder": "pad"}
    batches = pickle.loads(pickle.dumps(data)).batches(size := draw(st.integers(1, 9)), **options)
    whole = keys_of(batches)
    assert flat(whole) == flat(keys_of(data.batches(50, **options)))
    assert flat(whole)[: len(data)] == list(map(key, data))
    step = draw(st.integers(0, len(whole)))
    assert keys_of(data.batches(size, start=json.loads(json.dumps(batches.state(step))), **options)) == whole[step:]


@on_examples(12, 80, drawing=st.data())
def test_no_row_is_lost_or_repeated_when_the_workers_or_the_batch_size_change(sources, drawing):
    draw = drawing.draw
    data = draw_training_data(draw, sources)
    options = {"epochs": 3, "remainder": "pad", "bucket_by": draw(st.sampled_from([None, "items"]))}
    unsharded = flat(keys_of(data.batches(1000, **options)))
    expected = [Counter(unsharded[epoch * len(data) : (epoch + 1) * len(data)]) for epoch in range(3)]

    state, step, seen = 0, 0, []
    changes = draw(st.integers(1, 4))
    for phase in range(changes + 1):
        workers, size = draw(st.integers(1, 4)), draw(st.integers(1, 6))
        shares = [data.shard(i, workers) for i in range(workers)] if workers > 1 or draw(st.booleans()) else [data]
        runs = [share.batches(size, start=state, **options) for share in shares]
        (length,) = set(map(len, runs))
        results = list(map(keys_of, runs))
        taken = length if phase == changes else draw(st.integers(0, min(length, 9)))
        seen += [row for i in range(taken) for result in results for row in result[i]]
        step += taken
        (state,) = {json.dumps(run.state(step)) for run in runs}
        state = json.loads(state)
        assert keys_of(shares[-1].batches(size, start=state, **options)) == results[-1][taken:]
    assert [Counter(seen[epoch * len(data) : (epoch + 1) * len(data)]) for epoch in range(3)] == expected
    assert len(seen) == 3 * len(data)


@on_examples(8, 50, drawing=st.data())
def test_a_budget_keeps_every_promise_when_the_workers_change(sources, drawing):
    draw = drawing.draw
    data = maybe_shuffle(draw, draw_fixed_chain(draw, sources)[0])
    data = data.map(with_seeds, seed=5) if draw(st.booleans()) else data
    unsharded = flat(keys_of(data.batches(1000, epochs=2)))
    size, budget = draw(st.integers(1, 12)), draw(st.integers(20, 60))
    options = {"epochs": 2, "bucket_by": "items", "max_elements": budget}

    state, step, seen = 0, 0, []
    changes = draw(st.integers(0, 3))
    for phase in range(changes + 1):
        workers = draw(st.integers(1, 4))
        try:
            runs = [data.shard(i, workers).batches(size, start=state, **options) for i in range(workers)]
        except Error as error:
            if "too few rows" not in str(error):
                raise
            workers, runs = 1, [data.batches(size, start=state, **options)]
        (length,) = set(map(len, runs))
        results = [keys_of(pickle.loads(pickle.dumps(run))) for run in runs]
        assert {len(result) for result in results} == {length}
        for batch in flat(results):
            assert 0 < len(batch) <= size
            assert len(batch) * max(len(json.loads(row)[1]) for row in batch) <= budget
        taken = length if phase == changes else draw(st.integers(0, length))
        seen += [row for i in range(taken) for result in results for row in result[i]]
        step += taken
        (state,) = {json.dumps(run.state(step)) for run in runs}
        state = json.loads(state)
        assert keys_of(data.shard(workers - 1, workers).batches(size, start=state, **options)) == results[-1][taken:]
    for epoch in (slice(len(data)), slice(len(data), None)):
        assert Counter(seen[epoch]) == Counter(unsharded[epoch])


@pytest.mark.parametrize("kind", ["records", "parquet"])
@pytest.mark.parametrize("is_mix", [False, True])
def test_the_rows_that_buckets_left_over_are_read_in_one_pass(kind, is_mix, tmp_path):
    table = pa.table({"id": range(2000), "items": [[0] * (i * 7 % 11) for i in range(2000)]})
    meter = CountingFileSystem()
    data = meter.load(store(table, kind, tmp_path, blocks=1))
    data = seqrecords.mix([data[:500].shuffle(0), data[500:]]) if is_mix else data
    old = data.batches(16, bucket_by="items")
    used = joined(ids_of(old)[:40])
    epoch_bytes = meter.bytes
    rest = joined(ids_of(data.batches(10, bucket_by="items", start=old.state(40))))
    assert sorted(used + rest) == list(range(2000))
    assert meter.bytes < 4 * epoch_bytes

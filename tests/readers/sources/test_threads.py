"""A dataset gives the right rows, whatever another thread does with it meanwhile."""

import io
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs.plan import Plan, make_plan
from tests.helpers.training import KINDS, ids_of, joined, store

ROWS = 40


def run_interrupted(action, line, interruption):
    """Returns the result of `action`, and whether it reached that line of the sources, where it is interrupted."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith(("readers.sources", "readers.tfrecord.shard_indexes")):
            return None
        if event == "line" and next(lines) == line:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(interruption).result()
        return trace

    sys.settrace(trace)
    try:
        return action(), next(lines) > line
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("kind", ["records", "table"])
def test_a_slice_has_its_rows_wherever_another_thread_starts_the_first_loop(kind, tmp_path):
    path = store(pa.table({"id": range(ROWS)}), kind, tmp_path, 4)
    for line in itertools.count():
        data = seqrecords.load(path)

        def loop(data=data):
            assert sorted(joined(ids_of(data.shuffle(0).batches(ROWS)))) == list(range(ROWS))

        table, was_interrupted = run_interrupted(data[25:28].to_arrow, line, loop)
        assert table["id"].to_pylist() == [25, 26, 27], line
        if not was_interrupted:
            break
    assert line > 20


@pytest.mark.parametrize("kind", KINDS)
def test_a_used_dataset_pickles_with_its_order(kind, tmp_path):
    data = seqrecords.load(store(pa.table({"id": range(ROWS)}), kind, tmp_path, 4))
    assert data[7] == {"id": 7}
    expected = ids_of(data.shuffle(0).batches(8))
    copy = pickle.loads(pickle.dumps(data))
    assert (copy[7], ids_of(copy.shuffle(0).batches(8))) == ({"id": 7}, expected)


def test_the_first_loop_may_start_while_a_source_is_pickled(tmp_path):
    data = seqrecords.load(store(pa.table({"id": range(ROWS)}), "parquet", tmp_path, 4))
    loops = []

    class Interrupted(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, Plan) and not loops:  # It is one of the source's attributes.
                loops.append(ids_of(data.shuffle(0).batches(8)))

    file = io.BytesIO()
    Interrupted(file).dump(data)
    assert loops == [ids_of(pickle.loads(file.getvalue()).shuffle(0).batches(8))]


def test_a_plan_may_fill_its_cached_properties_while_it_is_pickled():
    plan = make_plan(pa.schema({"x": pa.list_(pa.int64())}))
    names = ["id", "arrow", "is_number"]

    class Interrupted(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, pa.Field) and names:  # It is an attribute of the first node.
                vars(plan.nodes[0])[f"cached {names.pop()}"] = None
                vars(plan)[f"cached {len(names)}"] = None
            return NotImplemented

    Interrupted(file := io.BytesIO()).dump(plan)
    assert pickle.loads(file.getvalue()) == plan

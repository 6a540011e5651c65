"""Stock ops, the native core and plain Python preprocess alike, and a saved model has its tables."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import seqcodecs
import seqrecords
from readers import Pad
from readers.tensorflow import parse
from tests.helpers.preprocess.plain import plain_id, plain_standardized, preprocessor, scaling, vocabulary
from tests.helpers.specs import spec_of
from tests.helpers.strategies import BINARIES, DECIMALS, DICTIONARIES, FLOATS, INTEGERS, STRINGS, tables
from tests.helpers.tensors import assert_same_batch, assert_same_batches, parts_of
from tests.helpers.training import store
from tests.readers.properties import on_examples

AWKWARD = [b"\xff\xfe", b"two\nlines\r\n", b"\"quoted\", 'twice'", b"", b"back\\slash\t", "日本語".encode(), b"\0"]
RECORDS = tf.TensorSpec([None], tf.string)


def flat(batch, key):
    return parts_of(batch[key])[0].ravel().tolist()


def random_transform(spec, leaf, values, rng):
    """Returns a vocabulary or a scaling for a leaf, and what plain Python makes of each of its values."""
    kind = leaf.dtype.kind
    if kind == "O" or (kind in "iu" and leaf.is_number and rng.random() < 0.7):
        known = [value for value in dict.fromkeys(values) if rng.random() < 0.7]
        name = "binary" if kind == "O" else "uint64" if leaf.dtype == np.uint64 else "int64"
        return vocabulary(leaf.name, known, name), [plain_id(value, known) for value in values]
    width = spec.shape(leaf)[-1] if leaf.depth else None
    means = [rng.choice([0.0, 0.1, -3.0, 1e9]) for _ in range(width or 1)]
    deviations = [rng.choice([1.0, 49.0, 1e-30, 3e38]) for _ in means]
    expected = [plain_standardized(x, means[i % len(means)], deviations[i % len(means)]) for i, x in enumerate(values)]
    return scaling(leaf.name, *((means, deviations) if width else (*means, *deviations)), str(leaf.arrow)), expected


@on_examples(
    10,
    30,
    table=tables(FLOATS * 3 + INTEGERS + STRINGS + BINARIES + DECIMALS + DICTIONARIES, min_rows=1, trainable=True),
    seed=st.integers(0, 999),
)
def test_stock_ops_the_native_core_and_plain_python_agree_on_any_table(table, seed):
    rng, data = random.Random(seed), seqrecords.load(table)
    (raw,) = data.batches(len(table))
    parts, expected = [], {}
    for leaf in data.spec.plan.leaves:
        if rng.random() < 0.9:
            part, values = random_transform(data.spec, leaf, flat(raw, leaf.name), rng)
            nulls = flat(raw, key) if (key := f"{leaf.name}.null{leaf.depth}") in raw else False
            parts.append(part)
            expected[leaf.name] = np.where(nulls, 0, values).astype(np.int64 if hasattr(part, "kind") else np.float32)
    options = {"preprocess": preprocessor(*parts), "floats": rng.choice([None, "float32"])}
    (native,) = data.batches(len(table), **options)
    for name, values in expected.items():
        assert (name, repr(flat(native, name))) == (name, repr(values.tolist()))  # As text, -0.0 is not 0.0.
    options["pad"] = rng.choice([False, True])
    spec = spec_of(table)
    assert_same_batch(parse(seqcodecs.encode(table, spec), spec, **options), *data.batches(len(table), **options))


def test_an_optimized_graph_rounds_in_the_same_way():
    ties = 49 * (1 + (2 * np.arange(50) + 1) * 2.0**-24)  # Multiplying by 1 / 49 rounds some of these the other way.
    smallest = 49 * (2.0**-126 - 2.0**-152 * np.arange(50))
    table = pa.table(
        {
            "x": np.concatenate([ties, smallest, -smallest]),
            "denormal": np.arange(-75, 75, dtype=np.float32) * np.float32(1e-42),
            "double_denormal": np.arange(-75, 75) * 5e-324,
            "big": pa.array([2**64 - 1, 2**63, 7] * 50, pa.uint64()),
            "negative": [-1, -(2**63), 7] * 50,
        }
    )
    p = preprocessor(
        scaling("x", 0.0, 49.0),
        scaling("denormal", 0.0, 1e-40),
        scaling("double_denormal", -5e-324, 1.0),
        vocabulary("big", [-1, -(2**63), 7]),
        vocabulary("negative", [2**64 - 1, 2**63, 7], "uint64"),
    )
    spec = spec_of(table)
    batch = tf.function(lambda records: parse(records, spec, preprocess=p), [RECORDS])(seqcodecs.encode(table, spec))
    assert_same_batch(batch, *seqrecords.load(table).batches(150, preprocess=p))
    assert batch["x"].numpy().tolist() == [plain_standardized(x, 0.0, 49.0) for x in table["x"].to_pylist()]
    assert batch["big"].numpy().tolist() == batch["negative"].numpy().tolist() == [1, 1, 4] * 50


def test_the_graph_decoder_gives_the_native_batches_also_after_serializing(table, tmp_path):
    data = seqrecords.load(store(table.select(["name", "tags", "weight"]), "records", tmp_path, 2))
    p = preprocessor(vocabulary("name,tags", ["n3", "t7"]), scaling("weight", 0.5, 0.3))
    batches = data.batches(8, preprocess=p, pad=Pad(fill={"tags": 9, "weight": -1}), remainder="pad")
    dataset = batches.to_tensorflow(decoder="graph")
    assert_same_batches(dataset, batches)
    graph = tf.raw_ops.DatasetToGraphV2(input_dataset=tf.data.experimental.to_variant(dataset))
    restored = tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=graph), dataset.element_spec)
    options = tf.data.Options()
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    first, second = iter(restored.with_options(options)), iter(restored.with_options(options))
    start = next(first)
    tf.train.Checkpoint(iterator=second).read(tf.train.Checkpoint(iterator=first).write(str(tmp_path / "checkpoint")))
    assert_same_batches([start, *second], batches)


def test_the_first_requests_may_come_at_the_same_time_and_tables_do_not_mix():
    table = pa.table({"x": ["7", "49999"]})
    spec, words = spec_of(table), list(map(str, range(50_000)))
    for values, expected in ((words, [9, 50_001]), (words[::-1], [49_994, 2])):
        p = preprocessor(vocabulary("x", values))
        serve = tf.function(lambda records, p=p: parse(records, spec, preprocess=p)["x"]).get_concrete_function(RECORDS)
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(serve, [tf.constant(seqcodecs.encode(table, spec))] * 8))
        assert [answer.numpy().tolist() for answer in answers] == [expected] * 8


def test_parse_refuses_by_name_unless_columns_leaves_the_column_out():
    table, p = pa.table({"x": ["a"]}), preprocessor(vocabulary("x,target", ["a"]))
    records = seqcodecs.encode(table, spec_of(table))
    assert parse(records, spec_of(table), columns=["x"], preprocess=p)["x"].numpy().tolist() == [2]
    with pytest.raises(seqcodecs.Error, match="there is no column 'target'"):
        parse(records, spec_of(table), preprocess=p)


SERVER = """
import json, sys
for name in ("readers", "seqcodecs", "seqrecords", "pipelines", "pyarrow"):
    sys.modules[name] = None
import tensorflow as tf
records = next(iter(tf.data.TFRecordDataset("requests").batch(100)))
answers = [tf.saved_model.load(name).signatures["serving_default"](records) for name in ("module", "keras")]
with tf.Graph().as_default(), tf.compat.v1.Session() as session:  # TensorFlow Serving runs a model in a session too.
    signature = tf.compat.v1.saved_model.load(session, ["serve"], "keras").signature_def["serving_default"]
    outputs = {key: output.name for key, output in signature.outputs.items()}
    answers.append(session.run(outputs, {signature.inputs["records"].name: records.numpy()}))
print(json.dumps([{key: tf.constant(value).numpy().tolist() for key, value in each.items()} for each in answers]))
"""


@pytest.mark.integration
def test_saved_models_have_their_tables_where_there_is_only_tensorflow(tmp_path):
    table = pa.table({"words": [AWKWARD, [b"new", None]], "n": [7, 8], "x": [1e9 + 1, None], "label": [b"\0", b""]})
    p = preprocessor(vocabulary("words,label", AWKWARD), vocabulary("n", [8]), scaling("x", 1e9, 2.0))
    spec, inputs = spec_of(table), ["words", "n", "x"]
    model = keras.Sequential([keras.Input((None,), dtype="int64"), keras.layers.Embedding(p.size("words"), 1)])

    def serve(records):
        batch = parse(records, spec, columns=inputs, pad=True, preprocess=p)
        return {key: batch[key] for key in inputs} | {"embedded": model(batch["words"])}

    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]
    tf.saved_model.save(module, str(tmp_path / "module"), signatures=tf.function(serve, [RECORDS]))
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", serve, [RECORDS])
    archive.write_out(str(tmp_path / "keras"), verbose=False)
    with tf.io.TFRecordWriter(str(tmp_path / "requests")) as writer:
        for record in seqcodecs.encode(table.select(inputs), spec):
            writer.write(record)
    output = subprocess.run([sys.executable, "-c", SERVER], check=True, cwd=tmp_path, stdout=subprocess.PIPE).stdout
    ids = [[2, 3, 4, 5, 6, 7, 8], [1, 0, 0, 0, 0, 0, 0]]
    expected = {"words": ids, "n": [1, 2], "x": [0.5, 0], "embedded": model(np.array(ids)).numpy().tolist()}
    assert json.loads(output) == [expected] * 3


def test_lists_that_may_be_null_are_checked_against_the_width():
    table = pa.table({"x": [[[1.0, 10.0], None], [[3.0, 30.0]], [[1.0], [2.0]]]})
    spec, p = seqrecords.load(table).spec, preprocessor(scaling("x", [2.0, 20.0], [1.0, 10.0]))
    records = tf.constant(seqcodecs.encode(table, spec))
    for run in (parse, tf.function(parse)):
        assert run(records[:2], spec, preprocess=p)["x"].to_list() == [[[-1, -1], []], [[1, 1]]]
        with pytest.raises(tf.errors.InvalidArgumentError, match="2, column x: a list does not have the 2 elements"):
            run(records, spec, preprocess=p)

"""The stock features, and parsing with stock ops."""

import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import seqcodecs
import seqrecords
from readers import Pad
from readers.tensorflow import features, parse
from seqcodecs.plan import Kind
from tests.helpers.specs import spec_of
from tests.helpers.strategies import LEAVES, make_table, tables
from tests.helpers.tensors import assert_same_batch, assert_same_batches
from tests.helpers.training import as_list
from tests.readers.properties import on_examples

INTS = pa.list_(pa.int64())
LAYOUTS = [{}, {"record": "example"}, {"sequence": ["ids", "tags", "point", "events"]}]


def numpy_batch(table, columns=None, **options):
    return next(iter(seqrecords.load(table, columns=columns).batches(len(table), **options)))


def both_decoders(table, folder, layout, **options):
    spec = seqrecords.to_records(table, folder, quiet=True, workers=1, **layout)
    native = next(iter(seqrecords.load(folder).batches(len(table), **options)))
    return parse(seqcodecs.encode(table, spec), spec, **options), native


@pytest.mark.parametrize(("layout", "compression"), list(zip(LAYOUTS, ["none", "gzip", "zlib"], strict=True)))
def test_stock_tensorflow_reads_the_sources_values_with_the_features(layout, compression, tmp_path):
    columns = {
        "id": [1, 2, 3],
        "score": [0.5, None, 2.0],
        "point": [[1, 2], [3, 4], [5, 6]],
        "ids": [[7], [], [8, 9]],
        "tags": [[b"a", b""], [], [b"c"]],
        "pairs": [[[1.5, 2.5]], [], [[3.5, 4.5], [5.5, 6.5]]],
        "cube": [[[[1, 2], [3]], [[4]]], [], [[], [[]]]],
        "events": [[{"n": 1}], [], [{"n": 2}, {"n": 3}]],
    }
    spec = seqrecords.to_records(pa.table(columns), tmp_path / "r", compression=compression, quiet=True, **layout)
    files = sorted(map(str, (tmp_path / "r").glob("part-*")))
    (records,) = tf.data.TFRecordDataset(files, compression.upper().replace("NONE", "")).batch(3)
    context, sequence = features(spec)
    if "record" in layout:
        assert not sequence
        parsed = tf.io.parse_example(records, context)
    else:
        scalars, lists, _ = tf.io.parse_sequence_example(records, context, sequence)
        parsed = scalars | lists
    expected = columns | {"score": [[0.5], [], [2.0]], "events.n": [[1], [], [2, 3]]}
    del expected["events"]
    for key, rows in expected.items():
        found = as_list(parsed[key])
        if isinstance(sequence.get(key), tf.io.FixedLenSequenceFeature):  # Stock TensorFlow pads these.
            found = [row[: len(real)] for row, real in zip(found, rows, strict=True)]
        assert (key, found) == (key, rows)


@on_examples(15, 80, table=tables(min_rows=1, trainable=True), choices=st.data())
def test_graph_and_native_decoders_agree_on_any_table(table, choices, tmp_path_factory):
    listed = [name for name, nodes in spec_of(table).plan.by_name.items() if nodes[-1].depth and nodes[-1].is_leaf]
    columns = sorted({leaf.column for leaf in spec_of(table).plan.leaves if leaf.depth == 1})
    layout = choices.draw(st.sampled_from([{}, {"record": "example"}, {"sequence": columns}]))
    sized = [Pad(sizes=dict.fromkeys(listed, (2,)), truncate=end) for end in ("keep_first", "keep_last")]
    options = {"pad": choices.draw(st.sampled_from([False, False, True, *sized]))}
    options["floats"] = choices.draw(st.sampled_from([None, None, None, "float32"]))
    assert_same_batch(*both_decoders(table, tmp_path_factory.mktemp("any") / "r", layout, **options))


@on_examples(8, 25, table=tables(min_rows=1, trainable=True), size=st.integers(1, 4))
def test_any_table_gives_the_same_batches_in_tf_data_and_numpy(table, size):
    batches = seqrecords.load(table).batches(size)
    assert_same_batches(batches.to_tensorflow(), batches)


@pytest.mark.integration
def test_every_leaf_type_comes_through_a_dataset_with_either_decoder(tmp_path):
    types = {
        str(type_).partition("(")[0].partition("[")[0]: type_ for type_ in LEAVES if "dictionary" not in str(type_)
    }
    table = make_table(
        pa.schema([(name, pa.list_(type_)) for name, type_ in types.items()]), 40, trainable=True, seed=1
    )
    seqrecords.to_records(table, tmp_path / "r", quiet=True)
    batches = seqrecords.load(tmp_path / "r").batches(40)
    for decoder in ("native", "graph"):
        assert_same_batch(next(iter(batches.to_tensorflow(decoder=decoder))), next(iter(batches)))


def test_doubles_and_decimals_come_back_bit_for_bit():
    doubles = np.array([5e-324, -1e-310, 1e-40, -0.0, 0.1, 1.7e308, np.inf, 0.0])
    doubles.view(np.uint64)[-1] = 0xFFF0_0000_0000_0123
    digits = ["0.1", "-" + "9" * 15 + "." + "7" * 36, "4503599627370496.5" + "0" * 34 + "1", *["0"] * 5]
    table = pa.table({"x": doubles, "d": pa.array(map(Decimal, digits), pa.decimal256(76, 36))})
    spec = spec_of(table)
    batch = tf.function(lambda records: parse(records, spec))(tf.constant(seqcodecs.encode(table, spec)))
    assert batch["x"].numpy().tobytes() == doubles.tobytes()
    assert batch["d"].numpy().tolist() == [float(text) for text in digits]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_padding_in_a_graph_has_static_shapes_and_numpys_values(table, layout):
    spec, fill = spec_of(table, **layout), {"ids": -1, "tags": "?"}
    options = {"pad": Pad(sizes={"frames": (3, 2), "pairs": (None, 1), "point": 3}, fill=fill, truncate="keep_last")}
    parser = tf.function(
        lambda records: parse(records, spec, **options), input_signature=[tf.TensorSpec([None], "string")]
    )
    assert_same_batch(parser(seqcodecs.encode(table, spec)), numpy_batch(table, **options))
    shapes = parser.get_concrete_function().structured_outputs
    assert [shapes[key].shape for key in ("frames", "frames.mask", "pairs", "ids")] == [
        (None, 3, 2),
        (None, 3, 2),
        (None, None, 1),
        (None, None),
    ]


@pytest.mark.parametrize("pad", [Pad(multiple_of=8, side="left"), Pad(multiple_of={"frames": 5}, sizes={"point": 3})])
def test_sizes_are_rounded_as_numpys_are(table, pad):
    spec = spec_of(table)
    assert_same_batch(parse(seqcodecs.encode(table, spec), spec, pad=pad), numpy_batch(table, pad=pad))


def test_no_records_give_an_empty_batch(table):
    assert {value.shape[0] for value in parse(tf.zeros([0], tf.string), spec_of(table), pad=True).values()} == {0}


def edited(record, key, values=None):
    message = tf.train.SequenceExample.FromString(record)
    message.context.feature.pop(key, None)
    message.feature_lists.feature_list.pop(key, None)
    if values is not None:
        kind = {int: "int64_list", float: "float_list"}[type(values[0])]
        getattr(message.context.feature[key], kind).value.extend(values)
    return message.SerializeToString()


def test_a_row_without_exact_values_keeps_its_float32_ones():
    table = pa.table({"x": [[0.1, 1e-310], [0.1], [0.2, -0.0]], "d": [Decimal("0.1")] * 3})
    spec = spec_of(table)
    records = seqcodecs.encode(table, spec)
    records[1] = edited(edited(records[1], "x#exact"), "d#exact")
    batch, narrow = parse(records, spec), float(np.float32(0.1))
    assert repr(batch["x"].to_list()) == repr([[0.1, 1e-310], [narrow], [0.2, -0.0]])
    assert as_list(batch["d"]) == [0.1, narrow, 0.1]


STRICT = pa.table(
    {
        "n": pa.array([1, 2], pa.int8()),
        "x": [[0.1], [0.2, 0.3]],
        "pair": [[1, 2], [3, 4]],
        "gaps": [[None], [1, 2]],
        "rows": [[[1]], []],
        "s": [[{"a": 1, "b": 2}], []],
    }
)


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("n", None, "column n: it is null or missing"),
        ("n", [1, 2], "column n: it holds a list"),
        ("n", [300], "column n: a value does not fit the type int8"),
        ("x", None, "column x: it is null or missing"),
        ("rows", None, "column rows: it is null or missing"),
        ("x#exact", [5], "column x#exact: it does not have one value for each entry"),
        ("x#null1", [0], "column x: it is null or missing"),
        ("pair", None, "column pair: it is null or missing"),
        ("pair", [1, 2, 3], "column pair: a list lacks the length 2"),
        ("gaps#null1", [2], "column gaps#null1: it names a position that is not there"),
        ("s.b", [1], "column s.b: its lengths differ"),
    ],
)
def test_a_record_that_does_not_fit_is_an_error_that_names_it(key, values, message):
    spec = spec_of(STRICT)
    first, second = seqcodecs.encode(STRICT, spec)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"record 1, {message}"):
        parse([first, edited(second, key, values), first], spec)


@pytest.mark.parametrize("record", ["example", "sequence-example"])
def test_both_decoders_refuse_the_same_changed_records_and_name_the_same_one(record):
    cube = pa.array([[{"a": [[1], None], "b": [0.5]}, None], [], [{"a": [[2, 3]], "b": None}]])
    table = pa.table({"n": [1, None, 3], "m": [1, 2, 3], "s": cube})
    spec = spec_of(table, record=record)
    records = seqcodecs.encode(table, spec)
    parse_in_graph = tf.function(lambda batch: parse(batch, spec), [tf.TensorSpec([None], tf.string)])
    refused = 0
    for key in spec.plan.keys:
        if key.in_feature_lists or key.kind is not Kind.INT:
            continue
        for values in [0, 1, 2], [7], [-1], [2**63 - 1], None:
            changed = [*records[:2], edited(records[2], key.name, values), records[0]]
            try:
                seqcodecs.decode(changed, spec)
            except seqcodecs.Error:
                refused += 1
                with pytest.raises(tf.errors.InvalidArgumentError, match="record 2, column"):
                    parse_in_graph(changed)
    assert refused > 20


@pytest.mark.parametrize("lengths", [[1, 1], [4, -1]])
def test_lengths_that_do_not_add_up_are_an_error_even_for_an_output_that_is_not_used(lengths):
    table = pa.table({"id": [1], "rows": [[[1], [2, 3]]]})
    spec = spec_of(table, record="example")
    record = edited(seqcodecs.encode(table, spec)[0], "rows#len1", lengths)
    with pytest.raises(tf.errors.InvalidArgumentError, match="record 0, column rows: its #len keys"):
        tf.function(lambda records: parse(records, spec)["id"])(tf.constant([record]))


def test_a_list_beyond_its_padded_size_is_an_error():
    spec = spec_of(STRICT)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"record 1, column x: .* padded size of 1"):
        parse(seqcodecs.encode(STRICT, spec), spec, pad=Pad(sizes={"x": 1}))


def test_other_tools_missing_values_are_nulls(tmp_path):
    full, sparse, empty = (tf.train.SequenceExample() for _ in range(3))
    full.context.feature["n"].int64_list.value.append(1)
    full.context.feature["ids"].int64_list.value.extend([1, 2])
    full.feature_lists.feature_list["steps"].feature.add().int64_list.value.extend([1, 2])
    sparse.context.feature.get_or_create("n")
    sparse.context.feature.get_or_create("ids")
    sparse.feature_lists.feature_list["steps"].feature.add()
    sparse.feature_lists.feature_list["steps"].feature.add().int64_list.SetInParent()
    empty.context.feature["ids"].int64_list.SetInParent()
    records = [message.SerializeToString() for message in (full, sparse, empty)]
    with tf.io.TFRecordWriter(str(tmp_path / "other")) as writer:
        for record in records:
            writer.write(record)
    data = seqrecords.load(tmp_path / "other")
    batch = parse(records, data.spec)
    assert as_list(batch["ids.null0"]) == [False, True, False]
    assert_same_batch(batch, next(iter(data.batches(3))))


@pytest.mark.parametrize(
    ("context", "feature_lists", "nulls"),
    [
        (b"\n\x03ids\x12\x02\x1a\x00", b"\n\x04rows\x12\x00", [False, False]),  # As protobuf writes empty lists.
        (b"\n\x03ids\x12\x04\x1a\x02\n\x00", b"\n\x04rows\x12\x80\x00", [False, False]),  # Valid, but longer.
        (b"\n\x03ids\x12\x00", b"\n\x01x\x12\x00", [True, True]),
        (b"\n\x04rows\x12\x00", b"\n\x03ids\x12\x00", [True, True]),  # Each is in the other's section.
    ],
)
def test_an_empty_list_is_told_from_a_missing_one_however_it_is_written(context, feature_lists, nulls):
    def field(tag, content):
        return bytes([tag, len(content)]) + content

    table = pa.table({"ids": [[], None], "rows": [[[1]], None]}, pa.schema({"ids": INTS, "rows": pa.list_(INTS)}))
    spec = spec_of(table)
    first, _ = seqcodecs.encode(table, spec)
    batch = parse([first, field(0x0A, field(0x0A, context)) + field(0x12, field(0x0A, feature_lists)), b""], spec)
    assert [as_list(batch[f"{name}.null0"]) for name in table.column_names] == [[False, null, True] for null in nulls]


def test_float32_keeps_infinities_and_names_the_first_double_that_overflows():
    table = pa.table({"a": [None, np.inf, 0.1], "b": [[[0.1, -np.inf]], [], [[0.2], [1e-300]]]})
    spec = spec_of(table)
    records = seqcodecs.encode(table, spec)
    assert_same_batch(parse(records, spec, floats="float32"), numpy_batch(table, floats="float32"))
    for name, row in {"a": {"a": -1e300, "b": [[0.1]]}, "b": {"a": 0.1, "b": [[0.1], [np.inf, 1e39]]}}.items():
        too_large = seqcodecs.encode(pa.Table.from_pylist([row], table.schema), spec)
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"record 3, column {name}: a value does not fit"):
            parse([*records, *too_large, *too_large], spec, floats="float32")


def test_float32_names_a_missing_value_beside_an_infinity():
    table = pa.table({"a": [np.inf, 0.5, 0.1]})
    spec = spec_of(table)
    records = seqcodecs.encode(table, spec)
    records[1] = edited(records[1], "a")
    with pytest.raises(tf.errors.InvalidArgumentError, match="record 1, column a: it is null or missing"):
        parse(records, spec, floats="float32")


def test_wrong_arguments_are_refused(table):
    with pytest.raises(seqcodecs.Error, match="vector of records"):
        parse(b"", spec_of(table))
    with pytest.raises(seqcodecs.Error, match=r"spec is a seqrecords\.Spec"):
        features("records/")


SERVER = """
import sys
for name in ("readers", "seqcodecs", "pipelines", "pyarrow"):
    sys.modules[name] = None
import numpy as np, tensorflow as tf
records = next(iter(tf.data.TFRecordDataset(sys.argv[1] + "/requests").batch(100)))
np.save(sys.argv[1] + "/answers.npy", tf.saved_model.load(sys.argv[1]).signatures["serving_default"](records)["score"])
"""


@pytest.mark.integration
def test_a_saved_model_serves_records_without_a_label_where_there_is_only_tensorflow(table, data, tmp_path):
    inputs = ["ids", "frames", "events"]
    module = tf.Module()
    module.scale = tf.Variable(0.3, dtype=tf.float64)

    def model(batch):
        counts = tf.reduce_sum(batch["ids"], 1) + tf.reduce_sum(batch["events.n"], 1)
        return tf.reduce_sum(batch["frames"], [1, 2]) * module.scale + tf.cast(counts, tf.float64)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(records):
        return {"score": model(parse(records, data.spec, columns=inputs))}

    tf.saved_model.save(module, str(tmp_path), signatures=serve)
    with tf.io.TFRecordWriter(str(tmp_path / "requests")) as writer:
        for record in seqcodecs.encode(table.select(inputs), data.spec):
            writer.write(record)
    subprocess.run([sys.executable, "-c", SERVER, tmp_path], check=True, cwd=tmp_path)
    batch, _ = next(iter(data.batches(len(table)).to_tensorflow(label="weight")))
    assert np.load(tmp_path / "answers.npy").tolist() == as_list(model(batch))


def test_a_saved_function_still_parses_and_checks(tmp_path):
    spec = spec_of(STRICT)
    first, second = seqcodecs.encode(STRICT, spec)
    module = tf.Module()
    module.parse = tf.function(lambda records: parse(records, spec, pad=True), [tf.TensorSpec([None], tf.string)])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_same_batch(loaded.parse([first, second]), numpy_batch(STRICT, pad=True))
    with pytest.raises(tf.errors.InvalidArgumentError, match="record 1, column x: it is null or missing"):
        loaded.parse([first, edited(second, "x")])


def test_records_that_are_read_with_types(tmp_path):
    table = pa.table({"n": [1, 300], "text": [b"a", b"b"], "user": pa.array([Decimal(7)] * 2, pa.decimal128(38, 0))})
    stored = seqrecords.to_records(table, tmp_path / "out", quiet=True)
    records = seqcodecs.encode(table, stored)
    data = seqrecords.load(tmp_path / "out", types={"n": "int16", "text": "string", "user": "int64"})
    batch = parse(records, data.spec, columns=["n", "text"])
    assert (batch["n"].dtype, batch["n"].numpy().tolist()) == (tf.int16, [1, 300])
    with pytest.raises(tf.errors.InvalidArgumentError):
        parse(records, seqrecords.load(tmp_path / "out", types={"n": "int8"}).spec, columns=["n"])
    assert features(data.spec) == features(stored)
    with pytest.raises(seqcodecs.Error, match="parse cannot cast user"):
        parse(records, data.spec)
    with pytest.raises(seqcodecs.Error, match="which types needs"):
        data.batches(2).to_tensorflow(decoder="graph")
    assert next(iter(data.batches(2).to_tensorflow()))["user"].numpy().tolist() == [7, 7]

"""Parquet files from other writers, and folders as they occur in practice, through both convert and load."""

import base64
import datetime as dt
import json
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption

import seqrecords
from seqcodecs import Error
from tests.helpers import footers
from tests.helpers.comparing import assert_same_table, plain_rows


@pytest.fixture(params=["load", "convert"])
def read(request, tmp_path):
    """Returns a function that reads a source as a Table, and checks the dataset's length and number of batches."""

    def read(source, **options):
        if request.param == "convert":
            output = tmp_path / "records"
            seqrecords.to_records(source, output, mode="overwrite", workers=1, quiet=True, **options)
            source, options = output, {}
        data = seqrecords.load(source, **options)
        table = data.to_arrow()
        assert len(data) == len(table)
        floats = "float32" if any(map(pa.types.is_decimal, table.schema.types)) else None  # They may be huge.
        assert len(list(data.shuffle(0).batches(2, floats=floats))) == -(-len(table) // 2)
        return table

    return read


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "table").mkdir()
    return tmp_path / "table"


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def as_pyarrow_reads(path, **options):
    return pq.ParquetFile(path, **options).read()


def test_duckdb(read, folder):
    query = """select i, i::utinyint u, i::hugeint h, (i / 8)::decimal(4, 3) d4, (i / 8)::decimal(38, 9) d38,
        date '9999-12-31' as day, time '12:00:01.5' as t, timestamptz '2024-05-01 00:00:00+02' as zoned,
        timestamp_ns '2024-05-01 00:00:00.123456789' as fine, 'infinity'::timestamp as never, interval 3 day as span,
        '00000000-0000-0000-0000-00000000002a'::uuid as uid, '{"a": 1}'::json as doc, 'b'::enum('a', 'b') as kind,
        [[i, null], [], null] as lists, [1.5, i]::double[2] as pair, map {'k': [i]} as m, null as nothing,
        case when i > 0 then {'a': i, 'b': [{'c': 'x'}, null]} end as s, '\\xFF'::blob as raw from range(3) r(i)"""
    duckdb.sql(query).write_parquet(str(folder / "a"))
    assert_same_table(read(folder), as_pyarrow_reads(folder / "a"))


def test_polars(read, folder):
    frame = {
        "text": ["a", None, ""],
        "category": pl.Series(["x", None, "y"], dtype=pl.Categorical),
        "enum": pl.Series(["low", "high", None], dtype=pl.Enum(["low", "mid", "high"])),
        "categories": pl.Series([["x"], None, ["y", None]], dtype=pl.List(pl.Categorical)),
        "array": pl.Series([[1, 2], [3, 4], [5, None]], dtype=pl.Array(pl.Float32, 2)),
        "lists": [[[1]], [[]], None],
        "struct": [{"a": 1, "b": "x"}, None, {"a": None, "b": "z"}],
        "span": [dt.timedelta(days=1), None, dt.timedelta(0)],
        "time": [dt.time(1, 2, 3), None, dt.time(0)],
        "price": [Decimal("12.30"), None, Decimal("-0.01")],
        "nothing": [None] * 3,
    }
    pl.DataFrame(frame).write_parquet(folder / "a", row_group_size=2)
    groups = pq.ParquetFile(folder / "a")
    expected = pa.concat_tables(groups.read_row_group(i) for i in range(groups.num_row_groups))
    found = read(folder)
    assert (found.schema, plain_rows(found)) == (expected.schema, plain_rows(expected))


def test_pandas_without_its_unnamed_index(read, folder):
    frame = {
        "size": pd.Categorical(["S", None, "L"], ["S", "M", "L"], ordered=True),
        "count": pd.array([2**60 + 1, None, 0], "Int64"),
        "when": pd.to_datetime(["2024-05-01", None, "1970-01-01"]).tz_localize("Europe/Paris"),
        "month": pd.period_range("2024-01", periods=3, freq="M"),
        "bin": pd.interval_range(0, 3),
        "v": [np.arange(2.0), None, np.zeros(0)],
    }
    pd.DataFrame(frame, index=[7, 3, 5]).to_parquet(folder / "a")
    assert_same_table(read(folder), as_pyarrow_reads(folder / "a").drop_columns("__index_level_0__"))


def test_a_pandas_index_with_a_name_is_a_column(read, folder):
    pd.DataFrame({"x": [1, 2]}, index=pd.Index(["a", "b"], name="user")).to_parquet(folder / "a")
    assert read(folder).to_pydict() == {"x": [1, 2], "user": ["a", "b"]}


def test_hugging_face(read, folder):
    image = pa.array([{"bytes": b"\x89PNG", "path": None}, {"bytes": None, "path": "b.png"}])
    mark = {"ARROW:extension:name": "datasets.features.features.Array2DExtensionType"}
    mark["ARROW:extension:metadata"] = '[[1, 2], "float32"]'
    grid = pa.field("grid", pa.list_(pa.list_(pa.float32())), metadata=mark)
    schema = pa.schema([("image", image.type), grid], {"huggingface": json.dumps({"info": {"features": {}}})})
    path = write(folder / "train-00000-of-00001.parquet", pa.table([image, [[[1, 2]], [[3, 4]]]], schema=schema))
    found = read(folder)
    assert_same_table(found, as_pyarrow_reads(path))
    assert found.schema.field("grid").metadata == grid.metadata


@pytest.mark.parametrize("element", [pa.int32(), pa.struct([("a", pa.int32()), ("b", pa.string())])], ids=str)
def test_old_two_level_lists(read, folder, element):
    values = [1, 0] if element == pa.int32() else [{"a": 1, "b": None}, {"a": 0, "b": "x"}]
    rows = [values, None, [], values[:1]]
    path = write(
        folder / "000000_0", {"xs": pa.array(rows, pa.list_(pa.field("e", element, False)))}, store_schema=False
    )
    with footers.edited_footer(path) as footer:
        elements = footers.items(footer, footers.SCHEMA)
        del elements[2]
        elements[2][footers.REPETITION][1], elements[2][footers.NAME][1] = footers.REPEATED, b"array"
    assert pq.ParquetFile(path).schema.column(0).path.startswith("xs.array")
    assert read(folder)["xs"].to_pylist() == rows


def write_int96(path, columns):
    write(path, columns, use_deprecated_int96_timestamps=True, store_schema=False)


def test_int96_keeps_nanoseconds(read, folder):
    write_int96(folder / "a", {"t": pa.array([1_700_000_000_123_456_789, None, -1], pa.timestamp("ns"))})
    assert plain_rows(read(folder)) == [{"t": 1_700_000_000_123_456_789}, {"t": None}, {"t": -1}]


@pytest.mark.parametrize("nest", [lambda t: t, lambda t: [{"at": t}]], ids=["flat", "nested"])
def test_int96_keeps_far_dates_in_any_file(read, folder, nest):
    times = [nest(dt.datetime(*t)) for t in [(2024, 5, 1), (9999, 12, 31, 23, 59, 59, 999999), (1, 1, 1)]]
    write_int96(folder / "a", {"t": times[:1]})
    write_int96(folder / "b", {"t": times[1:]})
    assert read(folder)["t"].to_pylist() == times


def test_int96_with_nanoseconds_and_far_dates_is_refused_not_rounded(read, folder):
    write_int96(folder / "a", {"t": pa.array([1], pa.timestamp("ns")), "x": [1]})
    write_int96(folder / "b", {"t": [dt.datetime(9999, 1, 1)], "x": [2]})
    with pytest.raises(Error, match=r"table/a has INT96 timestamps with nanoseconds, and \S+table/b"):
        read(folder)
    assert read(folder, columns=["x"])["x"].to_pylist() == [1, 2]


def test_a_footer_that_claims_no_rows(read, folder):
    with footers.edited_footer(write(folder / "a", {"x": range(5)}, row_group_size=2)) as footer:
        footer[footers.ROWS][1] = 0
    assert pq.read_metadata(folder / "a").num_rows == 0
    assert read(folder)["x"].to_pylist() == [0, 1, 2, 3, 4]


def test_a_row_group_that_claims_more_rows_than_it_has_is_an_error(read, folder):
    with footers.edited_footer(write(folder / "a", {"x": range(5)})) as footer:
        footers.items(footer, footers.GROUPS)[0][3][1] = 9
    with pytest.raises(Error, match=r"table/a gave 5 rows where its footer promised 9"):
        read(folder)


def test_columns_of_nothing_but_nulls(read, folder):
    types = [pa.null(), pa.float64(), pa.string(), pa.list_(pa.null()), pa.struct({"a": pa.list_(pa.int8())})]
    path = write(folder / "a", {str(type_): pa.nulls(3, type_) for type_ in types})
    assert_same_table(read(folder), as_pyarrow_reads(path))


@pytest.mark.filterwarnings("ignore:.*no rows")
def test_files_with_no_rows(read, folder):
    table = pa.table({"x": [[1.5]], "y": ["a"]})
    write(folder / "a", table[:0])
    pq.ParquetWriter(folder / "b", table.schema).close()  # It has no row group either.
    assert_same_table(read(folder), table[:0])
    write(folder / "aa", table)
    assert_same_table(read(folder), table)


def test_odd_names(read, folder):
    names = ["a.b", "two words", "1st", "名前", "a/b", "", "x#y", "it's", 'q"', "A", "{}", "%s", "\n"]
    table = pa.table({"a": [{"c.d": [0]}], **{name: [[at]] for at, name in enumerate(names)}})
    write(folder / "a", table)
    assert_same_table(read(folder), table)
    assert read(folder, columns=["名前", "a.b", "a.c.d"]).to_pylist() == [{"名前": [3], "a.b": [0], "a": {"c.d": [0]}}]


def test_zeros_empty_values_and_nulls_stay_distinct(read, folder):
    table = {
        "n": [0, None, 0, 0, 0],
        "x": [0.0, -0.0, None, 0.0, 0.0],
        "flag": [False, False, None, False, False],
        "text": ["", "", "", None, ""],
        "lists": [None, [], [[]], [None], [[None], [0]]],
        "struct": [None, {"a": None}, {"a": []}, {"a": [""]}, {"a": [None]}],
    }
    write(folder / "a", table)
    assert_same_table(read(folder), pa.table(table))


def test_hidden_and_empty_files_in_a_folder_are_skipped(read, folder):
    write(folder / "000000_0", {"x": [1]})
    write(folder / "nested/part-1.snappy.parquet", {"x": [2]})
    for hidden in ("_temporary/0/part-9.parquet", ".hive-staging/a", "_metadata", "_common_metadata", ".a.parquet"):
        write(folder / hidden, {"x": [9]})
    (folder / ".000000_0.crc").write_bytes(b"crc\0\0\0")
    for empty in ("_SUCCESS", "000001_0", "nested_$folder$"):
        (folder / empty).touch()
    assert read(folder)["x"].to_pylist() == [1, 2]


def test_a_file_that_is_not_parquet_is_named(read, folder):
    write(folder / "a", {"x": [1]})
    (folder / "b.csv").write_text("x\n2\n3\n4\n5\n6\n7\n")
    with pytest.raises(Error, match=r"b\.csv is not a valid Parquet file"):
        read(folder)


def test_key_value_folders_become_columns(read, folder):
    write(folder / "day=a%2Fb/hour=1/zip=007/0", {"x": [1, 2]})
    write(folder / "day=c/hour=__HIVE_DEFAULT_PARTITION__/zip=10/0", {"x": [3]})
    expected = {"x": [1, 2, 3], "day": ["a/b", "a/b", "c"], "hour": [1, 1, None], "zip": ["007", "007", "10"]}
    assert read(folder).to_pydict() == expected
    assert read(folder, columns=["hour"]).to_pydict() == {"hour": [1, 1, None]}


def test_a_column_in_the_file_wins_over_its_folder(read, folder):
    write(folder / "day=2024-05-01/0", {"day": [dt.date(2024, 4, 30)], "x": [1]})
    write(folder / "day=2024-05-02/0", {"x": [2]})
    assert read(folder)["day"].to_pylist() == [dt.date(2024, 4, 30), dt.date(2024, 5, 2)]
    write(folder / "day=unknown/0", {"x": [3]})
    with pytest.raises(Error, match="its folder gives day the value 'unknown'"):
        read(folder)


@pytest.mark.parametrize(("name", "log"), [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json")])
@pytest.mark.parametrize("below", ["", "data", "data/*.parquet"])
def test_a_table_format_is_not_a_plain_folder(read, folder, name, log, below):
    top = folder if name == "Iceberg" else folder / "data"
    write(folder / "data/a.parquet", {"x": [1]})
    (top / log).parent.mkdir()
    (top / log).write_text("{}")
    with pytest.raises(Error, match=f"{name} format.*rows that were deleted"):
        read(folder / below)


def test_evolved_files_are_matched_by_name_at_any_depth(read, folder):
    old = pa.list_(pa.struct([("n", pa.int16()), pa.field("gone", pa.string(), False)]))
    write(folder / "a", {"id": pa.array([1], pa.int32()), "events": pa.array([[{"n": 1, "gone": "x"}]], old)})
    write(folder / "b", {"tags": [["t"]], "events": [[{"new": [0.5], "n": 2**40}]], "id": [2**40]})
    write(folder / "c", {"id": [None], "events": [None], "tags": [[]]})
    assert read(folder).to_pylist() == [
        {"id": 1, "events": [{"n": 1, "gone": "x", "new": None}], "tags": None},
        {"id": 2**40, "events": [{"n": 2**40, "gone": None, "new": [0.5]}], "tags": ["t"]},
        {"id": None, "events": None, "tags": []},
    ]
    assert read(folder, columns=["tags"])["tags"].to_pylist() == [None, ["t"], []]
    assert read(folder, columns=["events.new"])["events"].to_pylist() == [[{"new": None}], [{"new": [0.5]}], None]


WIDENED = [
    (pa.array([-128], pa.int8()), pa.array([2**32 - 1], pa.uint32())),
    (pa.array([2**31 - 1], pa.int32()), pa.array([0.1], pa.float32())),
    (pa.array([2**15 - 1], pa.int16()), pa.array(np.float16([0.1]))),
    (pa.array([0.1], pa.float32()), pa.array([0.1])),
    (pa.array([Decimal("999.9")]), pa.array([Decimal("0.0001")])),
    (pa.array([Decimal("9" * 38)]), pa.array([Decimal("0.01")])),
    (pa.array([-(2**63)]), pa.array([Decimal("0.01")])),
    (pa.array([dt.datetime(2024, 5, 1)], pa.timestamp("ms")), pa.array([dt.datetime(2024, 5, 1, 0, 0, 0, 1)])),
    (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string())),
    (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), pa.array([[3]], pa.large_list(pa.int64()))),
    (pa.array([[(1, 1)]], pa.map_(pa.int8(), pa.int8())), pa.array([[(300, 0.5)]], pa.map_(pa.int16(), pa.float64()))),
]


@pytest.mark.parametrize(("first", "second"), WIDENED, ids=lambda array: str(array.type))
def test_widened_types_lose_nothing(read, folder, first, second):
    write(folder / "a", {"x": first})
    write(folder / "b", {"x": second})
    assert read(folder)["x"].to_pylist() == first.to_pylist() + second.to_pylist()


TYPE_CONFLICTS = [
    ([1], ["a"], "int64", "string"),
    ([2**60 + 1], [0.5], "int64", "double"),
    ([-1], pa.array([2**63], pa.uint64()), "int64", "uint64"),
    ([True], [1], "bool", "int64"),
    ([[1]], [1], "list<int64>", "int64"),
    ([[{"a": 1}]], [[{"a": [1]}]], "int64", "list<int64>"),
    (
        pa.array([0], pa.timestamp("us")),
        pa.array([0], pa.timestamp("us", "UTC")),
        r"timestamp\[us\]",
        r"timestamp.*UTC\]",
    ),
]


@pytest.mark.parametrize(("first", "second", "one", "other"), TYPE_CONFLICTS)
def test_a_type_conflict_shows_both_files_and_types_before_any_work(read, folder, first, second, one, other):
    write(folder / "a", {"y": [0]})
    write(folder / "b", {"x": first, "y": [1]})
    write(folder / "c", {"x": second, "y": [2]})
    with pytest.raises(Error, match=rf"column x.*\n  {one} +in \S+table/b\n  {other} +in \S+table/c"):
        read(folder)
    assert not (folder.parent / "records").exists()
    assert read(folder, columns=["y"])["y"].to_pylist() == [0, 1, 2]


def test_files_may_together_have_more_categories_than_their_index_type_allows(read, folder):
    for name in "abc":
        pd.DataFrame({"x": pd.Categorical([f"{name}{i}" for i in range(100)])}).to_parquet(folder / name)
    assert read(folder)["x"].to_pylist() == [f"{name}{i}" for name in "abc" for i in range(100)]


def test_ordered_categories_of_several_files_keep_their_order(read, folder):
    for name, categories in {"a": ["M", "L"], "b": ["S", "M"]}.items():
        pd.DataFrame({"x": pd.Categorical(categories, categories, ordered=True)}).to_parquet(folder / name)
    assert {tuple(chunk.dictionary.to_pylist()) for chunk in read(folder)["x"].chunks} == {("S", "M", "L")}


@pytest.mark.integration
def test_a_row_group_with_over_2_gb_of_nested_strings(tmp_path):
    texts = [[f"{row}{at}".ljust(100_000) for at in range(10)] for row in range(100)]
    pq.write_table(pa.table({"texts": pa.chunked_array([pa.array(texts)] * 22)}), source := tmp_path / "t.parquet")
    assert pq.read_metadata(source).num_row_groups == 1
    seqrecords.to_records(source, tmp_path / "records", compression="gzip", quiet=True)
    expected = np.array(texts, "S").astype(object)
    for data in (seqrecords.load(source), seqrecords.load(tmp_path / "records")):
        assert [np.array_equal(batch["texts"], expected) for batch in data.batches(100)] == [True] * 22


def test_rows_that_suddenly_grow_until_a_batch_is_over_2_gb(tmp_path):
    """The footer and the first rows suggest small rows, so the reader asks pyarrow for too many and has to retry."""
    small, large = pa.array([["s"]] * 100), pa.array([["l" * 100_000] * 10] * 100)
    table = pa.table({"id": range(2300), "texts": pa.chunked_array([small] + [large] * 22)})
    pq.write_table(table, source := tmp_path / "t.parquet")
    found = [(row["id"], sum(map(len, row["texts"]))) for row in seqrecords.load(source)]
    assert found == list(enumerate([1] * 100 + [1_000_000] * 2200))


def test_a_named_index_that_pandas_keeps_in_the_footer_alone(tmp_path):
    (tmp_path / "table").mkdir()
    for name, index in {"a": pd.RangeIndex(1000, 400, -3, name="id"), "b": pd.Index([9, 5, 7], name="id")}.items():
        pd.DataFrame({"v": index * 2}, index).to_parquet(tmp_path / "table" / name, row_group_size=70)
    seqrecords.to_records(tmp_path / "table", tmp_path / "records", shards=4, quiet=True)
    for place in ("table", "records"):
        table = seqrecords.load(tmp_path / place).to_arrow()
        assert table["id"].to_pylist() == [v // 2 for v in table["v"].to_pylist()] == [*range(1000, 400, -3), 9, 5, 7]
        assert seqrecords.load(tmp_path / place, columns=["id"])[150] == {"id": 550}


@pytest.mark.parametrize("glob", ["**/*.parquet", "*/*/*.parquet", "*/data"])
@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json"])
def test_a_glob_from_above_a_table_format_is_refused_too(glob, log, tmp_path):
    for path in (tmp_path / "t/data/0.parquet", tmp_path / "t" / log):
        path.parent.mkdir(parents=True)
        pq.write_table(pa.table({"id": [1]}), path)
    with pytest.raises(Error, match="rows that were deleted"):
        seqrecords.load(f"{tmp_path}/{glob}")


def test_utc_has_several_names(tmp_path):
    for at, zone in enumerate(["UTC", "Etc/UTC", "+00:00"]):
        pq.write_table(pa.table({"t": pa.array([at], pa.timestamp("us", zone))}), tmp_path / str(at))
    assert seqrecords.load(tmp_path).to_arrow() == pa.table({"t": pa.array([0, 1, 2], pa.timestamp("us", "UTC"))})


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([[1.0, 2.0], None, [3.0, None]], pl.Array(pl.Float32, 2)),
        ([None, None], pl.Array(pl.Float32, 2)),
        ([[[1, 2], None], None], pl.Array(pl.Int8, (2, 2))),
        ([[["a"], None], None, []], pl.List(pl.Array(pl.String, 1))),
        ([{"v": [1, 2]}, None, {"v": None}], pl.Struct({"v": pl.Array(pl.Int64, 2)})),
    ],
    ids=str,
)
def test_lists_of_fixed_size_with_nulls_from_polars(read, values, dtype, tmp_path):
    durations = [dt.timedelta(seconds=5)] * len(values)  # Only the stored Arrow schema has this type.
    pl.DataFrame({"x": pl.Series(values, dtype=dtype), "d": durations}).write_parquet(tmp_path / "a.parquet")
    table = read(tmp_path / "a.parquet")
    assert table.to_pydict() == {"x": values, "d": durations}
    assert "fixed_size_list" in str(table["x"].type)


def test_a_tensor_column_with_a_null_row(read, tmp_path):
    type_ = pa.fixed_shape_tensor(pa.int64(), [1, 2])
    # pyarrow 19 cannot write a null list of fixed size, so the file gets only the Arrow schema of one.
    stored = base64.b64encode(pa.schema({"x": type_}).serialize())
    table = pa.table({"x": [[1, 2], None]})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"ARROW:schema": stored})
    result = read(tmp_path / "a.parquet")
    assert (result["x"].type, result["x"].to_pylist()) == (type_, [[1, 2], None])


def write_int128(path):
    pl.DataFrame({"id": [1], "x": pl.Series([[2**100]], dtype=pl.List(pl.Int128))}).write_parquet(path)


def write_lzo(path):
    pq.write_table(pa.table({"x": [1]}), path, compression="snappy")
    path.write_bytes(path.read_bytes().replace(b"\x01x\x15\x02", b"\x01x\x15\x06"))  # The column's name and codec.


def write_encrypted(path):
    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(footer_key="footer", column_keys={"key": ["x"]})
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    pq.write_table(pa.table({"x": [1]}), path, encryption_properties=properties)


def test_lists_may_be_nested_up_to_the_limit(read, tmp_path):
    value = 1
    for _ in range(63):
        value = [value]
    pq.write_table(pa.table({"x": [value]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet").to_pylist() == [{"x": value}]


def write_deep(path):
    type_ = pa.int8()
    for _ in range(130):
        type_ = pa.struct([("a", type_)])
    pq.write_table(pa.table({"x": pa.nulls(1, type_)}), path)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (write_int128, "cannot read: 128-bit integers in column x"),
        (write_lzo, "cannot read: .*LZO"),
        (write_encrypted, "is encrypted"),
        (write_deep, "cannot read: the Arrow types that its writer stored"),
    ],
)
def test_a_valid_file_that_cannot_be_read_is_not_called_invalid(read, write, cause, tmp_path):
    write(tmp_path / "a.parquet")
    with pytest.raises(Error, match=f"a.parquet .*{cause}") as error:
        read(tmp_path / "a.parquet")
    assert "valid Parquet" not in str(error.value)

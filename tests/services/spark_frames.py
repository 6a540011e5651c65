"""A DataFrame with every kind of Spark type, and the rows that reading it back must give."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import seqrecords


def rich_frame(spark):
    from pyspark.ml.linalg import Vectors, VectorUDT
    from pyspark.sql import types as t

    pair = t.StructType().add("kind", "string").add("n", "integer", nullable=False)
    schema = (
        t.StructType()
        .add("id", "long", nullable=False)
        .add("frames", t.ArrayType(t.ArrayType(t.DoubleType(), True), True))
        .add("events", t.ArrayType(pair))
        .add("counts", t.MapType(t.StringType(), t.ShortType()))
        .add("price", t.DecimalType(20, 2))
        .add("at", t.TimestampType())
        .add("a.b c", t.DateType())
        .add("blob", t.BinaryType())
        .add("vector", VectorUDT())
        .add("inner", t.StructType().add("vectors", t.ArrayType(VectorUDT())))
    )
    sparse, dense = Vectors.sparse(3, [2], [0.1]), Vectors.dense(1.5, 2.5)
    rows = [
        (0, [[0.1, None], None, []], [("x", 1), None], {"k": 1}, *_plain(RICH[0]), sparse, ([dense, None, sparse],)),
        (1, *[None] * 9),
        (2, [], [], {}, *_plain(RICH[2]), dense, ([],)),
    ]
    return spark.createDataFrame(rows, schema)


def _plain(row):
    return [row[name] for name in ("price", "at", "a.b c", "blob")]


_FIRST = {
    "id": 0,
    "frames": [[0.1, None], None, []],
    "events": [{"kind": "x", "n": 1}, None],
    "counts": [("k", 1)],
    "price": Decimal("123456789012345678.91"),
    "at": datetime(2024, 5, 1, tzinfo=UTC) + timedelta(microseconds=7),
    "a.b c": date(1999, 12, 31),
    "blob": b"\xff\x00",
    "vector": [0.0, 0.0, 0.1],
    "inner": {"vectors": [[1.5, 2.5], None, [0.0, 0.0, 0.1]]},
}
RICH = [
    _FIRST,
    dict.fromkeys(_FIRST) | {"id": 1},
    _FIRST
    | {"id": 2, "frames": [], "events": [], "counts": [], "price": Decimal("0.00"), "blob": b""}
    | {"at": datetime(9999, 12, 30, tzinfo=UTC), "vector": [1.5, 2.5], "inner": {"vectors": []}},
]


def rows_in(source):
    return sorted(seqrecords.load(source), key=lambda row: row["id"])


def ids_in(source):
    return [row["id"] for row in rows_in(source)]

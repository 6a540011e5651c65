"""Dates and timestamps in Spark's legacy calendar are read as Spark reads them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.converting import convert
from tests.services.spark_sessions import spark  # noqa: F401

DATES = ["0001-01-01", "0100-02-28", "0100-03-01", "1000-01-01", "1500-02-28", "1500-03-01", "1582-10-04", "1582-10-15"]
DATES += ["1700-03-01", "1883-11-18", "1899-12-31", "1900-01-01", "1900-01-02", "2020-06-01"]


@pytest.fixture
def session(spark):  # noqa: F811
    return spark.newSession()


@pytest.mark.parametrize(
    ("mode", "stored_as", "zone"),
    [
        ("LEGACY", "INT96", "UTC"),
        ("LEGACY", "INT96", "America/Los_Angeles"),
        ("LEGACY", "TIMESTAMP_MICROS", "Asia/Kolkata"),
        ("LEGACY", "TIMESTAMP_MICROS", "Europe/Paris"),
        ("LEGACY", "TIMESTAMP_MILLIS", "GMT-03:30"),
        ("CORRECTED", "INT96", "America/Los_Angeles"),
    ],
)
@pytest.mark.integration
def test_values_are_those_that_spark_reads(session, mode, stored_as, zone, tmp_path):
    settings = {"datetimeRebaseModeInWrite": mode, "int96RebaseModeInWrite": mode, "outputTimestampType": stored_as}
    for name, value in settings.items():
        session.conf.set(f"spark.sql.parquet.{name}", value)
    session.conf.set("spark.sql.session.timeZone", zone)
    days = [*DATES, *np.random.default_rng(0).integers(-719_000, -25_000, 200).astype("datetime64[D]").astype(str)]
    texts = ", ".join(f"'{day} {time}'" for day in days for time in ("00:00:00", "12:03:04.005", "23:59:59"))
    path = str(tmp_path / "in")
    session.sql(f"select explode(array({texts}, null)) x").selectExpr(
        "date(x) d", "timestamp(x) t", "to_timestamp_ntz(x) n", "array(named_struct('i', 1, 'd', date(x))) a",
        "map(1, timestamp(x)) m"
    ).coalesce(1).write.parquet(path)  # fmt: skip
    expected = session.read.parquet(path).toArrow()
    convert(path, tmp_path / "out")
    for found in (seqrecords.load(source).to_arrow() for source in (path, tmp_path / "out")):
        assert found.cast(expected.schema).combine_chunks() == expected.combine_chunks()
    assert seqrecords.load(path, columns=["t"])[4:9].to_arrow()["t"].cast(expected["t"].type) == expected["t"][4:9]


def spark_file(path, **keys):
    table = pa.table({"d": pa.array([-171_596], pa.date32()), "t": pa.array([-(10**16)], pa.timestamp("us", "UTC"))})
    metadata = {f"org.apache.spark.{key}": value for key, value in keys.items()}
    pq.write_table(table.replace_schema_metadata(metadata), path)
    return path


@pytest.mark.parametrize(("version", "expected"), [("2.4.8", "1500-03-01"), ("3.0.0", "1500-03-10")])
def test_spark_2_always_wrote_the_legacy_calendar(session, version, expected, tmp_path):
    path = spark_file(tmp_path / "in.parquet", version=version)
    assert str(seqrecords.load(path)[0]["d"]) == expected
    assert session.read.parquet(str(path)).selectExpr("string(d)").first()[0] == expected


def test_an_unknown_zone_is_an_error(tmp_path):
    path = spark_file(tmp_path / "in.parquet", version="3.5.0", legacyDateTime="", timeZone="Nowhere/Town")
    with pytest.raises(Error, match=r"in\.parquet .* unknown time zone 'Nowhere/Town'"):
        seqrecords.load(path).to_arrow()

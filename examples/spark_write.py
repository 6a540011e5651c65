"""Writes a Spark DataFrame with nested doubles and nulls as records, and reads them back."""

from pyspark.sql import SparkSession

import seqrecords
import seqrecords.spark

spark = SparkSession.builder.master("local[2]").getOrCreate()
rows = [(1, [[0.1, None], None, []]), (2, None), (3, [[1e300]])]
df = spark.createDataFrame(rows, "id long, frames array<array<double>>")

seqrecords.spark.write(df, "from_spark", mode="overwrite")

assert [(row["id"], row["frames"]) for row in seqrecords.load("from_spark")] == rows

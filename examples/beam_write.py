"""Writes dicts as records from a Beam pipeline, and reads them in another."""

import apache_beam as beam

import seqrecords
from seqrecords.beam import ReadRecords, WriteRecords

OUTPUT = "walks"
RUNNER = "FnApiRunner"  # Beam's default runner would first download Prism.


def walk(number: int) -> dict[str, object]:
    steps = [[0.1 * step, 0.2 * number] for step in range(1 + number % 5)]
    return {"id": number, "steps": steps, "walker": {"name": f"walker {number % 7}"}}


with beam.Pipeline(RUNNER) as pipeline:
    pipeline | beam.Create(range(1000)) | beam.Map(walk) | WriteRecords(OUTPUT, shards=4, mode="overwrite")

with beam.Pipeline(RUNNER) as pipeline:
    tables = pipeline | ReadRecords(OUTPUT, columns=["id"])
    tables | beam.Map(len) | beam.CombineGlobally(sum) | beam.Map(lambda rows: print(f"Beam read {rows} rows."))

print(seqrecords.load(OUTPUT).schema)

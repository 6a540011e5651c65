"""The Beam engine on a workload, and on a single row to measure its start-up time."""

import pyarrow as pa
import pyarrow.parquet as pq

import seqrecords
from benchmarks.child import Trial
from benchmarks.contenders.ours import check_records


def engine(source: str, output: str, workers: int) -> Trial:
    return Trial(
        lambda: seqrecords.to_records(source, output, engine="beam", workers=workers, quiet=True),
        lambda: check_records(output, source, float32=False),
        output,
    )


def one_row(output: str, workers: int) -> Trial:
    pq.write_to_dataset(pa.table({"id": [0]}), f"{output}-source")
    return engine(f"{output}-source", output, workers)

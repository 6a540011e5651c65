"""Uncompressed ArrayRecord files, read by grain's data source or by the reader below it.

grain's own `shuffle` and `batch` run Python code for each row, so the positions are shuffled with NumPy instead.
"""

import os
import pickle
from collections.abc import Iterable
from functools import cache

import grain
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from benchmarks.child import Trial
from benchmarks.contenders.formats import arrow_batches, cases, row_blobs

RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"


def trial(source: str, folder: str, case: str) -> Trial:
    return cases.trial(_reader(source, folder), source, case)


@cache
def _reader(source: str, folder: str) -> cases.Reader:
    os.mkdir(folder)
    table = cases.source_table(source)
    blobs, decode = row_blobs.encode(table)
    path = _write(f"{folder}/blobs", blobs)
    # A single row decodes fastest from a pickle, so that case has a file of its own. Its size is not counted.
    rows = (row for batch in table.to_batches(256) for row in batch.to_pylist())
    pickles = _write(f"{folder}-pickles", map(pickle.dumps, rows))

    blob_source, pickle_source = (grain.sources.ArrayRecordDataSource([each]) for each in (path, pickles))
    blob_file, pickle_file = (ArrayRecordReader(each, RANDOM_ACCESS) for each in (path, pickles))
    sequential = ArrayRecordReader(path)
    return arrow_batches.reader(
        source,
        folder,
        scans=[lambda columns: decode(sequential.read_all(), columns)],
        takes=[
            lambda positions: decode(blob_source.__getitems__(positions.tolist())),
            lambda positions: decode(blob_file.read(positions.tolist())),
        ],
        rows=[
            lambda position: pickle.loads(pickle_source[position]),
            lambda position: pickle.loads(pickle_file.read([position])[0]),
        ],
    )


def _write(path: str, records: Iterable[bytes]) -> str:
    writer = ArrayRecordWriter(path, "group_size:1,uncompressed")  # grain asks for groups of one record.
    for record in records:
        writer.write(record)
    writer.close()
    return path

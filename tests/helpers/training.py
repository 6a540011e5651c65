"""Tables to train on, and helpers that store them and observe a reader's threads and reads."""

import io
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

import seqrecords
from readers.batching.batch_spec import make_batch_spec
from seqcodecs.plan import Type

FILE_KINDS = ("records", "gzip", "parquet")
KINDS = (*FILE_KINDS, "table")


def sequences(rows):
    """Returns a table with one and two ragged dimensions, strings, fixed lengths, and nulls at three depths."""
    random = np.random.default_rng(0)

    def some(make, max_length=5):
        return [make() for _ in range(random.integers(max_length + 1))]

    def maybe(value):
        return None if random.random() < 0.2 else value

    def number():
        return int(random.integers(1, 100))

    return pa.table(
        {
            "id": range(rows),
            "weight": random.random(rows),
            "name": [f"n{row}" for row in range(rows)],
            "score": [maybe(number()) for _ in range(rows)],
            "point": [[number(), number()] for _ in range(rows)],
            "ids": [some(number, 12) for _ in range(rows)],
            "tags": [some(lambda: f"t{number()}") for _ in range(rows)],
            "pairs": [some(lambda: [random.random(), random.random()]) for _ in range(rows)],
            "frames": [some(lambda: some(random.random)) for _ in range(rows)],
            "events": [maybe(some(lambda: maybe({"kind": "k", "n": maybe(number())}))) for _ in range(rows)],
        }
    )


def heavy(rows):
    """Returns a table with 1 kB of incompressible data per row, sorted by a label that has ten values."""
    noise = np.random.default_rng(0).random(rows * 256, np.float32)
    ids = np.arange(rows)
    return pa.table({"id": ids, "label": ids * 10 // rows, "noise": pa.FixedSizeListArray.from_arrays(noise, 256)})


def random_pad_options(data, rng):
    """Returns a batch size and options for `data.batches`. With them, no list is too long."""
    floats = rng.choice([None, "float32"])
    plan = make_batch_spec(data.spec, False, floats).spec.plan
    list_sizes = {node.index: rng.choice([None, None, 1, 2, 3, 6]) for node in plan.nodes if node.type is Type.LIST}
    sizes = {leaf.name: [list_sizes[index] for index in leaf.lists] for leaf in plan.leaves}
    fills = {"O": [b"", b"<pad>"], "b": [True], "u": [1, 200], "i": [-1, 7], "f": [-0.0, 0.5, -np.inf, np.nan]}
    fill = {leaf.name: rng.choice(fills[leaf.batch_dtype.kind]) for leaf in plan.leaves if rng.random() < 0.5}
    side = rng.choice(["right", "left"])
    shared = {"fill": fill, "side": side, "multiple_of": rng.choice([None, None, 2, 3])}
    pad = seqrecords.Pad(sizes=sizes, truncate=rng.choice(["keep_first", "keep_last", "random"]), **shared)
    options = {
        "pad": rng.choice([False, True, seqrecords.Pad(**shared), pad, pad, pad]),
        "remainder": rng.choice(["keep", "pad"]),
        "floats": floats,
    }
    return rng.choice([1, 2, 3, 5, 16]), options


def draw(*numbers):
    """Computes a draw by the words of the manual."""
    state = 0
    for number in numbers:
        state = (state + 0x9E3779B97F4A7C15 + number) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return state


def store(table, kind, folder, blocks):
    """Stores a table as `kind`, in `blocks` blocks, and returns the source to pass to `load`."""
    block_rows = -(-len(table) // blocks)
    if kind == "table":
        return pa.Table.from_batches(table.to_batches(block_rows))
    path = Path(folder) / kind
    if kind == "parquet":
        path.mkdir(parents=True)
        pq.write_table(table, path / "part.parquet", row_group_size=block_rows)
    else:
        seqrecords.to_records(table, path, shards=blocks, compression="gzip" if kind == "gzip" else "none", quiet=True)
    return str(path)


def plain(batches):
    """Converts batches of any framework to dicts of Python lists."""
    return [{key: as_list(value) for key, value in batch.items()} for batch in batches]


def as_list(value):
    if hasattr(value, "to_list"):
        return value.to_list()
    return value.tolist() if hasattr(value, "tolist") else value.numpy().tolist()


def ids_of(batches):
    return [as_list(batch["id"]) for batch in batches]


def joined(lists):
    return [item for items in lists for item in items]


def reader_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("seqrecords")}


def wait_until_stable(measure):
    """Returns the value of `measure()` after background threads have stopped changing it."""
    before = None
    while (now := measure()) != before:
        before = now
        time.sleep(0.25)
    return now


class _CountedFile(io.FileIO):
    def __init__(self, path, reads):
        super().__init__(path)
        self._reads = reads

    def read(self, size=-1):
        self._reads.append(len(data := super().read(size)))
        return data

    def readinto(self, buffer):
        self._reads.append(count := super().readinto(buffer))
        return count


class CountingFileSystem(fs.FSSpecHandler):
    """The local disk as a `filesystem=` that counts the bytes read. It cannot write."""

    def __init__(self):
        self._disk, self._reads = fs.LocalFileSystem(), []

    def __eq__(self, other):
        return self is other

    def get_type_name(self):
        return "metered"

    def get_file_info(self, paths):
        return self._disk.get_file_info(paths)

    def get_file_info_selector(self, selector):
        return self._disk.get_file_info(selector)

    def open_input_file(self, path):
        return pa.PythonFile(_CountedFile(path, self._reads), mode="r")

    open_input_stream = open_input_file

    @property
    def bytes(self):
        return sum(self._reads)

    def load(self, path, **options):
        """Loads a dataset. The count starts after the spec, the indexes and any sample have been read."""
        data = seqrecords.load(path, filesystem=fs.PyFileSystem(self), **options)
        data.shuffle(0).batches(1).state(0)
        self._reads.clear()
        return data

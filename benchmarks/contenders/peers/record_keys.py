"""Lists the keys of a table's records, for peers that need them, and parses those keys with stock TensorFlow."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import values

KINDS = {pa.int64(): "int64", pa.float64(): "float", pa.large_binary(): "bytes"}


def of(source: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return the kind of each key in the context, and of each feature list. Null positions are left out."""
    context: dict[str, str] = {}
    sequences: dict[str, str] = {}
    for leaf in values.leaves(pq.read_schema(next(Path(source).glob("*.parquet"))).empty_table()).schema:
        depth, kind = values.depth(leaf.type), KINDS[values.leaf_type(leaf.type)]
        if depth < 2:
            context[leaf.name] = kind
        else:
            sequences |= {leaf.name: kind} | {f"{leaf.name}#len{level}": "int64" for level in range(2, depth)}
    return context, sequences


def parse(folder: str, context: dict[str, str], sequences: dict[str, str]) -> pa.Table:
    """Read the keys of every file in a folder with stock TensorFlow, which also checks the checksums."""
    import tensorflow as tf  # Not every peer's environment has it.

    dtypes = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}
    features = [{key: tf.io.RaggedFeature(dtypes[kind]) for key, kind in keys.items()} for keys in (context, sequences)]
    records = tf.data.TFRecordDataset(sorted(map(str, Path(folder).iterdir()))).batch(4096)
    parsed = records.map(lambda batch: tf.io.parse_sequence_example(batch, *features)[:2])
    return values.from_batches(scalars | lists for scalars, lists in parsed)

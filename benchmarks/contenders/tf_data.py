"""Stock tf.data and `Batches.to_tensorflow`, consumed in the same way."""

from collections.abc import Callable

import tensorflow as tf

import readers
import readers.tensorflow
from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.peers import stock_records


def stock(source: str, folder: str, files: list[str], batch_size: int) -> Trial:
    return _trial(stock_records.batches(files, batch_size).map(stock_parser(folder)), source, nulls=False)


def stock_parser(folder: str) -> Callable[[tf.Tensor], dict[str, object]]:
    context, sequences = readers.tensorflow.features(readers.load(folder).spec)
    # The feature of each leaf already parses the leaf's #len keys.
    sequences = {key: feature for key, feature in sequences.items() if "#len" not in key}

    def parse(records: tf.Tensor) -> dict[str, object]:
        scalars, lists, _ = tf.io.parse_sequence_example(records, context, sequences)
        return {**scalars, **lists}

    return parse


def ours(source: str, folder: str, batch_size: int) -> Trial:
    return _trial(readers.load(folder).batches(batch_size).to_tensorflow(), source, nulls=True)


def _trial(dataset: tf.data.Dataset, source: str, *, nulls: bool) -> Trial:
    def check() -> None:
        wanted = values.expected(source, float32=True, nulls=nulls)
        values.compare(values.with_scalars(values.from_batches(dataset), wanted), wanted)

    return Trial(stock_records.consumer(dataset), check)

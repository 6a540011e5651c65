"""Batches of serialized records from stock tf.data, tuned for speed. The import limits TensorFlow to one thread."""

from collections.abc import Callable

import tensorflow as tf

from benchmarks.contenders.tuning import fastest

# Thread pools cost CPU seconds as they wake and spin.
tf.config.set_visible_devices([], "GPU")
tf.config.threading.set_inter_op_parallelism_threads(1)
tf.config.threading.set_intra_op_parallelism_threads(1)


def consumer(dataset: tf.data.Dataset) -> Callable[[], object]:
    """Return a function that makes one pass in a graph, as training does. An eager loop would mostly time Python."""
    count = tf.function(lambda: dataset.reduce(0, lambda steps, _: steps + 1))
    return lambda: count().numpy()


def batches(files: list[str], batch_size: int) -> tf.data.Dataset:
    def build(buffer_size: int | None, autotune: bool) -> tuple[tf.data.Dataset, Callable[[], object]]:
        options = tf.data.Options()
        options.autotune.enabled = autotune
        dataset = tf.data.TFRecordDataset(files, buffer_size=buffer_size).batch(batch_size).with_options(options)
        return dataset, consumer(dataset)

    choices = [build(size, autotune) for size in (None, 1 << 20, 16 << 20) for autotune in (False, True)]
    return fastest(choices, lambda choice: choice[1]())[0]

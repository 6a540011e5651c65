"""Epochs with vocabularies and scaling, from seqrecords and from stock tf.data with Keras' layers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import seqcodecs
import seqrecords
from benchmarks.child import Trial
from benchmarks.contenders import tf_data
from benchmarks.contenders.preprocess.checking import check, read_figures
from benchmarks.contenders.tuning import drain

STOCK_TOLERANCE = 1e-5  # Normalization computes in float32.


def ours(source: str, folder: str, batch_size: int, file: str | None, tensorflow: bool, float32: bool) -> Trial:
    """`float32` says whether the doubles of the records were narrowed."""
    preprocessor = seqcodecs.Preprocessor.from_json(Path(file).read_text()) if file else None
    batches = seqrecords.load(folder).batches(batch_size, preprocess=preprocessor)
    dataset = batches.to_tensorflow() if tensorflow else batches
    return Trial(lambda: drain(dataset), lambda: check(dataset, source, file, float32=float32))


def stock(source: str, folder: str, batch_size: int, file: str) -> Trial:
    vocabularies, scalings = read_figures(file)
    layers: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {}
    for vocabulary in vocabularies:
        # With a mask token, the ids are the same as ours. No value of the workloads is a mask or OOV token.
        if vocabulary["kind"] == "string":
            lookup = keras.layers.StringLookup(vocabulary=vocabulary["values"], mask_token="")
        else:
            lookup = keras.layers.IntegerLookup(vocabulary=vocabulary["values"], mask_token=-2)
        layers |= dict.fromkeys(vocabulary["leaves"], lookup)
    for scaling in scalings:
        (mean,), (std,) = scaling["mean"], scaling["std"]
        layers[scaling["leaf"]] = keras.layers.Normalization(axis=None, mean=mean, variance=std**2)
        layers[scaling["leaf"]].build([None])
    parse = tf_data.stock_parser(folder)

    def parse_and_preprocess(records: tf.Tensor) -> dict[str, Any]:
        batch = parse(records)
        return batch | {name: tf.ragged.map_flat_values(layer, batch[name]) for name, layer in layers.items()}

    dataset = tf_data.tuned(tf_data.shards(folder), batch_size, parse_and_preprocess)
    return Trial(lambda: drain(dataset), lambda: check(dataset, source, file, float32=True, tolerance=STOCK_TOLERANCE))

"""Trains a small Keras model on ragged sequences: does a noisy series drift up or down?"""

import tempfile
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa

import seqrecords


def make_table(rows: int) -> pa.Table:
    """Returns series of 5 to 30 time steps with two readings each, sorted by label."""
    random = np.random.default_rng(0)
    labels = np.sort(random.integers(2, size=rows))
    series = [list(random.normal([label - 0.5, 0], 0.7, (random.integers(5, 31), 2))) for label in labels]
    return pa.table({"series": series, "label": labels})


def make_model() -> keras.Model:
    """Keras' recurrent layers take no ragged input, so the batches are padded, and the model gets their mask."""
    inputs = {
        "series": keras.Input((None, 2), name="series"),
        "series.mask": keras.Input((None,), dtype="bool", name="series.mask"),
    }
    # On a GPU, cuDNN would refuse the mask of an empty series, and XLA could not compile the model.
    state = keras.layers.GRU(8, use_cudnn=False)(inputs["series"], mask=inputs["series.mask"])
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(state))
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", jit_compile=True)
    return model


def main() -> None:
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        seqrecords.to_records(make_table(2000), Path(folder) / "records", quiet=True)
        data = seqrecords.load(Path(folder) / "records").shuffle(0)
        pad = seqrecords.Pad(multiple_of=16)  # XLA compiles again for each new length.
        dataset = data.batches(64, pad=pad, floats="float32").to_tensorflow(label="label", device="auto")
        losses = make_model().fit(dataset, epochs=4, shuffle=False, verbose=0).history["loss"]

    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
    assert losses[-1] < losses[0] / 2


if __name__ == "__main__":
    main()

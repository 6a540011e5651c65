"""Checks what a Keras model receives. It runs as a script, because a process can have only one back end."""

import pickle

import keras
import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.training import ids_of

IDS = np.arange(100)
DATA = seqrecords.load(pa.table({"id": IDS.astype(np.float32), "label": IDS % 4 // 3}))
SHUFFLED = DATA.shuffle(0)


def convert(batches, **options):
    return getattr(batches, f"to_{keras.backend.backend()}")(**{"label": "label"} | options)


class Recorder(keras.Model):
    """Predicts 0, and records the ids of each training step."""

    def __init__(self, **options):
        super().__init__()
        self.bias = self.add_weight(shape=(), initializer="zeros")
        seen = []  # As an attribute, Keras would replace it with a list that it tracks.
        self.seen = lambda: seen
        self.compile(keras.optimizers.SGD(0.0), "mae", metrics=["binary_accuracy"], **{"run_eagerly": True} | options)

    def call(self, features, training=False):
        if training and self.run_eagerly:
            self.seen().append(keras.ops.convert_to_numpy(features["id"]).tolist())
        return self.bias * features["id"][:, None]

    def fit_quietly(self, data, **options):
        return self.fit(data, verbose=0, shuffle=False, **options).history


def check_epochs():
    model = Recorder()
    model.fit_quietly(convert(SHUFFLED.batches(25)), validation_data=convert(DATA.batches(25)), epochs=3)
    assert model.seen() == ids_of(SHUFFLED.batches(25, epochs=3))
    assert model.predict(convert(DATA.batches(32)), verbose=0).shape == (100, 1)


def check_resuming():
    expected = ids_of(SHUFFLED.batches(25, epochs=3))
    model = Recorder()
    model.fit_quietly(convert(SHUFFLED.batches(25, start=3)), epochs=2)
    assert model.seen() == expected[3:8]
    model = Recorder()  # For class weights, Keras maps a tf.data.Dataset, and asks the result for its length.
    model.fit_quietly(convert(SHUFFLED.batches(25, start=3)), epochs=3, class_weight={0: 1, 1: 2})
    assert model.seen() == expected[3:]
    model = Recorder()
    rest = SHUFFLED.batches(25, epochs=3, start=SHUFFLED.batches(25).state(4))
    model.fit_quietly(convert(rest), initial_epoch=1, epochs=3, steps_per_epoch=4)
    assert model.seen() == expected[4:]


def check_class_weight():
    model = Recorder(run_eagerly=False, steps_per_execution=2)
    batches = SHUFFLED.batches(25)
    history = model.fit_quietly(convert(batches), validation_data=convert(batches), class_weight={0: 1, 1: 8})
    assert (history["loss"], history["val_loss"]) == (pytest.approx([2]), pytest.approx([0.25]))
    with pytest.raises(ValueError, match="class_weight"):
        model.fit_quietly(convert(batches, weight="id"), class_weight={0: 1, 1: 8})


def check_evaluation():
    model = Recorder()
    assert model.evaluate(convert(DATA.batches(64)), verbose=0) == pytest.approx([0.25, 0.75])
    assert model.evaluate(convert(DATA.batches(50, remainder="pad")), verbose=0) == pytest.approx([0.25, 0.75])
    for device in (None, "cpu:0"):
        padded = convert(DATA.batches(64, remainder="pad"), weight="row.mask", device=device)
        with pytest.raises(Error, match="leave out both"):
            model.evaluate(padded, verbose=0)
        with pytest.raises(Error, match="leave out both"):
            model.fit_quietly(convert(DATA.batches(64)), validation_data=padded)
    if keras.backend.backend() == "tensorflow":
        with pytest.raises(Error, match="leave out both"):
            model.evaluate(padded.map(lambda *batch: batch).cache().prefetch(1), verbose=0)
    assert not model.seen()
    model.fit_quietly(padded)


def check_predictions_line_up():
    model = Recorder()
    model.bias.assign(1)
    shuffled = convert(SHUFFLED.batches(25))
    with pytest.raises(Error, match="would not line up"):
        model.predict(shuffled, verbose=0)
    if keras.backend.backend() == "tensorflow":
        with pytest.raises(Error, match="would not line up"):
            model.predict(shuffled.map(lambda features, _: features), verbose=0)
        assert model.predict(shuffled.take(1), verbose=0).shape == (25, 1)
    fixed = convert(SHUFFLED.batches(25), reshuffle=False)
    assert model.predict(fixed, verbose=0).reshape(4, 25).tolist() == ids_of(features for features, _ in fixed)


CHECKS = [check_epochs, check_resuming, check_class_weight, check_evaluation, check_predictions_line_up]

if __name__ == "__main__":
    for check in CHECKS:
        check()
    assert len(list(pickle.loads(pickle.dumps(convert(DATA.batches(25)))))) == 4

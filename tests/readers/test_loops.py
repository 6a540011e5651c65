"""`reshuffle` and `set_epoch` in each framework, and Keras on Torch and JAX."""

import os
import subprocess
import sys
from itertools import islice

import pyarrow as pa
import pytest

import readers
from seqcodecs import Error
from tests.helpers.training import as_list, ids_of, joined

DATA = readers.load(pa.table({"id": range(80), "items": [[i] * (i % 3) for i in range(80)]})).shuffle(0)
STEPS = 10
ALL = ids_of(DATA.batches(8, epochs=6))
EPOCHS = [ALL[i : i + STEPS] for i in range(0, len(ALL), STEPS)]


def convert(framework, batches, **options):
    pytest.importorskip(framework)
    return getattr(batches, f"to_{framework}")(**options)


frameworks = pytest.mark.parametrize("framework", ["tensorflow", "torch", "jax"])


@frameworks
@pytest.mark.parametrize("pad", [False, True])
def test_the_next_epoch_comes_once_a_loop_has_taken_its_last_batch(framework, pad):
    loops = convert(framework, DATA.batches(8, pad=pad), reshuffle=True)
    assert len(loops) == STEPS
    assert ids_of(islice(loops, STEPS - 1)) == EPOCHS[0][:-1]
    assert ids_of(islice(loops, STEPS)) == EPOCHS[0]
    assert [ids_of(loops), ids_of(loops)] == EPOCHS[1:3]


@frameworks
def test_only_the_first_loop_begins_at_start(framework):
    loops = convert(framework, DATA.batches(8, start=DATA.batches(4).state(14)), reshuffle=True)
    assert [ids_of(loops), ids_of(loops)] == [EPOCHS[0][7:], EPOCHS[1]]
    loops = convert(framework, DATA.batches(8, start=STEPS), reshuffle=True)
    assert [ids_of(loops), ids_of(loops)] == [[], EPOCHS[1]]


@frameworks
def test_an_epoch_of_one_step(framework):
    loops = convert(framework, DATA.batches(80), reshuffle=True)
    assert [ids_of(loops), ids_of(loops)] == [[joined(epoch)] for epoch in EPOCHS[:2]]


@frameworks
def test_reshuffle_needs_one_epoch(framework):
    with pytest.raises(Error, match=r"needs batches\(..., epochs=1\)"):
        convert(framework, DATA.batches(8, epochs=2), reshuffle=True)


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("reshuffle", [False, True])
def test_set_epoch_chooses_the_next_loop(framework, reshuffle):
    loops = convert(framework, DATA.batches(8, start=4), reshuffle=reshuffle)
    loops.set_epoch(3)
    assert (len(loops), ids_of(loops)) == (6, EPOCHS[3][4:])
    assert ids_of(loops) == (EPOCHS[4] if reshuffle else EPOCHS[3][4:])
    loops.set_epoch(1)
    assert ids_of(loops) == EPOCHS[1]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_start_is_for_one_epoch_even_if_its_loop_breaks_off(framework):
    loops = convert(framework, DATA.batches(8, start=4))
    assert ids_of(islice(loops, 1)) == EPOCHS[0][4:5]  # A peek before the epoch is chosen changes nothing.
    loops.set_epoch(3)
    assert ids_of(islice(loops, 2)) == EPOCHS[3][4:6]
    loops.set_epoch(4)
    assert ids_of(loops) == EPOCHS[4]


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"multiprocessing_context": "spawn"}], ids=str)
def test_the_workers_of_a_data_loader_share_the_count(options):
    torch = pytest.importorskip("torch")
    loops = DATA.batches(8).to_torch(reshuffle=True)
    loader = torch.utils.data.DataLoader(loops, batch_size=None, num_workers=2, **options)
    if "multiprocessing_context" in options:  # Starting these workers is slow.
        assert [ids_of(loader), ids_of(loops)] == EPOCHS[:2]
        return
    assert ids_of(islice(loader, 1)) == EPOCHS[0][:1]
    assert [ids_of(loader), ids_of(islice(loader, STEPS)), ids_of(loader)] == EPOCHS[:3]
    loops.set_epoch(5)
    assert ids_of(loader) == EPOCHS[5]


def test_keras_on_tensorflow_gets_a_new_order_in_each_epoch():
    keras = pytest.importorskip("keras")
    seen = []

    class Recorder(keras.Model):
        def train_step(self, batch):
            seen.append(as_list(batch["id"]))
            return {}

    model = Recorder()
    model.compile(run_eagerly=True)
    model.fit(DATA.batches(8, pad=True).to_tensorflow(reshuffle=True), epochs=3, verbose=0, shuffle=False)
    assert seen == ALL[: 3 * STEPS]


FIT = """
import pickle, sys, keras, numpy as np, pyarrow as pa, readers

seen = set()
x = np.linspace(0, 1, 64, dtype=np.float32)
data = readers.load(pa.table({"x": [[value] for value in x], "y": 2 * x})).shuffle(0)
data = data.map(lambda table, seeds: seen.add(int(seeds.min())) or table, seed=0)
convert = getattr(data.batches(8), f"to_{keras.backend.backend()}")
inputs = {"x": keras.Input((1,), name="x")}
model = keras.Model(inputs, keras.layers.Dense(1)(inputs["x"]))
model.compile(keras.optimizers.SGD(0.3), "mse")
model.fit(convert(label="y", reshuffle=True), validation_data=convert(label="y"), epochs=4, verbose=0, shuffle=False)
assert (int(model.optimizer.iterations.numpy()), len(seen)) == (32, 4), (model.optimizer.iterations, seen)
assert model.evaluate(convert(label="y"), verbose=0) < 0.05
assert model.predict(convert(label="y"), verbose=0).shape == (64, 1)
plain = getattr(readers.load(pa.table({"x": x})).batches(8), convert.__name__)()
assert len(list(pickle.loads(pickle.dumps(plain)))) == 8
"""


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_keras_takes_the_batches_of_each_back_end(framework):
    pytest.importorskip(framework)
    variables = os.environ | {"KERAS_BACKEND": framework}
    done = subprocess.run([sys.executable, "-c", FIT], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

"""A training loop whose steps take a fixed time, fed by each framework's adapter, and the adapters' copies alone."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

import seqrecords
from benchmarks.child import Trial

CACHED_BATCHES = 8
COPIED_BATCHES = 64


@dataclass(frozen=True)
class Framework:
    device: Any
    from_host: Callable[[seqrecords.Batches], Any]  # Returns batches that are not yet on the device.
    copy: Callable[[Any], Any]  # Copies one array to the device.
    squares: Callable[[Any], float]  # Returns the sum of an array's squares, and so waits for the device.


def _tensorflow(gpu: bool) -> Framework:
    import tensorflow as tf

    device = "/GPU:0" if gpu else "/CPU:0"

    def copy(array: Any) -> Any:
        with tf.device(device):
            return tf.identity(array)

    return Framework(device, seqrecords.Batches.to_tensorflow, copy, lambda array: 2 * float(tf.nn.l2_loss(array)))


def _torch(gpu: bool) -> Framework:
    device = "cuda" if gpu else "cpu"
    return Framework(
        device, seqrecords.Batches.to_torch, lambda array: array.to(device), lambda array: float(array @ array)
    )


def _jax(gpu: bool) -> Framework:
    import jax

    return Framework("gpu" if gpu else "cpu", iter, jax.device_put, lambda array: float((array * array).sum()))


def steps_of(
    source: str, folder: str, framework: str, gpu: bool, feed: str, batch_size: int, steps: int, seconds: float
) -> Trial:
    using = {"tensorflow": _tensorflow, "torch": _torch, "jax": _jax}[framework](gpu)
    # JAX compiles again for each new shape, so it gets fixed shapes.
    pad = seqrecords.Pad(sizes={"frames": (64, 64)}) if framework == "jax" else False

    def inputs(epochs: int | None) -> Iterator[dict[str, Any]]:
        data = seqrecords.load(folder, columns=["label", "frames"]).shuffle(0)
        batches = data.batches(batch_size, epochs=epochs, pad=pad, remainder="pad" if pad else "keep")
        if feed == "cached":
            return iter(batches.to_tensorflow().take(-1 if epochs else CACHED_BATCHES).cache().repeat(epochs))
        if feed == "prefetched":
            return iter(getattr(batches, f"to_{framework}")(device=using.device))
        if gpu or framework == "jax":
            return ({"arrays": list(map(using.copy, _arrays(batch)))} for batch in using.from_host(batches))
        return iter(using.from_host(batches))

    # All samples share this iterator, so their times do not include filling the first shuffle buffer.
    endless = itertools.repeat(next(inputs(1))) if feed == "resident" else inputs(None)
    totals = {"waiting": 0.0, "next_cpu": 0.0}

    def run() -> None:
        totals.update(waiting=0, next_cpu=0)
        for _ in range(steps):
            cpu_start, start = time.thread_time(), time.perf_counter()
            batch = next(endless)  # This also frees the previous batch.
            totals["waiting"] += time.perf_counter() - start
            totals["next_cpu"] += time.thread_time() - cpu_start
            _hold_the_lock(seconds / 2)
            end = time.perf_counter() + seconds / 2
            using.squares(_arrays(batch)[0])
            time.sleep(max(0.0, end - time.perf_counter()))

    def check() -> None:
        values = pc.list_flatten(pc.list_flatten(pq.read_table(source, columns=["frames"])["frames"])).to_numpy()
        found, wanted = sum(using.squares(_arrays(batch)[0]) for batch in inputs(1)), values @ values
        if not math.isclose(found, wanted, rel_tol=1e-3):
            raise ValueError(f"the squares of an epoch's frames add up to {found}, and those of the source to {wanted}")

    return Trial(run, check, counts=totals.copy)


def copies_of_batches(folder: str, framework: str, gpu: bool, batch_size: int) -> Trial:
    """Time what the prefetching thread does with a batch that is already decoded."""
    batches = _batches_to_copy(folder, batch_size)
    if framework == "torch":
        import torch

        from readers.torch import DeviceCopier

        copier = DeviceCopier(torch.device("cuda" if gpu else "cpu"))

        def copy(batch: dict[str, Any]) -> dict[str, Any]:
            return copier.mark_in_use(copier.copy(batch))
    else:
        loader = seqrecords.load(folder).batches(batch_size).to_jax(device="gpu" if gpu else "cpu")
        copy = partial(loader._copy_batch, False, None, {})

    def run() -> None:
        for batch in batches:
            copy(batch)

    def check() -> None:
        for batch in batches:
            for found, wanted in zip(_arrays(copy(batch)), _arrays(batch), strict=True):
                np.testing.assert_array_equal(found.cpu() if framework == "torch" else found, wanted)

    return Trial(run, check, counts={"bytes": sum(map(_byte_count, batches))}.copy)


def copies_of_one_buffer(folder: str, gpu: bool, batch_size: int, refill: bool) -> Trial:
    """Time the same number of bytes from pinned memory. With `refill`, they first come from ordinary memory."""
    import torch

    sources = [
        np.concatenate([a.ravel().view(np.uint8) for a in _arrays(b)]) for b in _batches_to_copy(folder, batch_size)
    ]
    largest = max(map(len, sources))
    pinned = torch.ones(largest, dtype=torch.uint8, pin_memory=gpu)
    target = torch.zeros(largest, dtype=torch.uint8, device="cuda" if gpu else "cpu")
    views = [
        (source, pinned.numpy()[: len(source)], pinned[: len(source)], target[: len(source)]) for source in sources
    ]

    def run() -> None:
        for source, array, on_host, on_device in views:
            if refill:
                array[:] = source
            on_device.copy_(on_host)  # This returns when the copy is complete.

    def check() -> None:
        np.testing.assert_array_equal(target.cpu(), pinned)

    return Trial(run, check, counts={"bytes": sum(map(len, sources))}.copy)


def _batches_to_copy(folder: str, batch_size: int) -> list[dict[str, Any]]:
    batches = seqrecords.load(folder, columns=["label", "frames"]).batches(batch_size)
    return list(itertools.islice(batches, COPIED_BATCHES))


def _byte_count(batch: dict[str, Any]) -> int:
    return sum(array.nbytes for array in _arrays(batch))


def _hold_the_lock(seconds: float) -> None:
    """Run Python for this much CPU time, as the forward pass of a model does."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500))


def _arrays(batch: dict[str, Any]) -> list[Any]:
    """Return all arrays of a batch, starting with the values of `frames`."""
    if "arrays" in batch:
        return batch["arrays"]
    parts = [batch["frames"], *(value for key, value in batch.items() if key != "frames")]
    return [a for v in parts for a in ((v.flat_values, *v.nested_row_splits) if hasattr(v, "flat_values") else (v,))]

"""The batches of a dataset: how many there are, where a run resumes, and the way to each framework."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from readers.batching import order
from readers.batching.assemble import Batch
from readers.batching.batch_spec import SupervisedKeys, make_batch_spec
from readers.batching.chain import Chain
from readers.batching.iterator import BatchConfig, iterate_batches
from readers.batching.schedule import make_schedule, steps_between
from readers.padding import Pad
from seqcodecs import Error
from seqcodecs.errors import UsageError, needs_extra, require_int

_REMAINDERS = ("keep", "drop", "pad")
_STATE_VERSION = 1


class Batches:
    """From `Dataset.batches`. Iterating gives dicts of NumPy arrays, the same ones each time."""

    def __init__(
        self,
        chain: Chain,
        size: int,
        epochs: int | None,
        start: int | Mapping[str, Any],
        remainder: str,
        pad: bool | Pad,
        bucket_by: str | None,
        floats: str | None,
    ) -> None:
        size = require_int("the batch size", size, 1)
        if remainder not in _REMAINDERS:
            raise UsageError(f'remainder is "keep", "drop" or "pad", not {remainder!r}')
        batch_spec = make_batch_spec(chain.decoder.spec, pad, floats, size if remainder == "pad" else None)
        if bucket_by is not None:
            if not isinstance(bucket_by, str):
                raise UsageError(f"bucket_by is the name of one column or field, not {bucket_by!r}")
            node = batch_spec.spec.plan.named(bucket_by)[-1]
            if not node.depth and node.dtype.kind != "O":
                raise UsageError(f"bucket_by needs a list or a string, and {bucket_by} is neither")
        schedule = make_schedule(*order.count_rows(chain.source.rows, chain.ordering), size, remainder)
        stop = None if epochs is None else require_int("epochs", epochs, 0) * schedule.steps
        stop = stop if schedule.steps else 0  # Endless batches of nothing would hang.
        self._remainder = remainder
        self._config = BatchConfig(chain, schedule, batch_spec, bucket_by, 0, stop)
        first = require_int("start", self._resume(start) if isinstance(start, Mapping) else start, 0)
        if stop is not None and first > stop:
            raise UsageError(f"start is step {first}, and {epochs} epoch(s) have only {stop} steps")
        self._config = replace(self._config, start=first)

    def __iter__(self) -> Iterator[Batch]:
        return iterate_batches(self._config)

    def __len__(self) -> int:
        """How many steps are left from `start`."""
        return steps_between(self._config.start, self._config.stop)

    def __bool__(self) -> bool:
        return self._config.stop != self._config.start

    def state(self, step: int) -> dict[str, Any]:
        """For a checkpoint: as `start`, it resumes after `step` batches, counted from the start of the first epoch.

        All workers have the same state.
        """
        source, steps = self._config.chain.source, self._config.chain.ordering
        shuffles = [step for step in steps if isinstance(step, order.Shuffle)]
        data = hashlib.sha256(source.identity.encode() + source.block_rows.tobytes())
        data.update(source.block_bytes.tobytes() if shuffles else b"")
        return {
            "version": _STATE_VERSION,
            "step": require_int("step", step, 0),
            "data": data.hexdigest()[:32],
            "seed": [shuffle.seed for shuffle in shuffles],
            "buffer_bytes": [shuffle.buffer_bytes for shuffle in shuffles],
            "batch size": self._config.schedule.size,
            "worker count": [step.count for step in steps if isinstance(step, order.WorkerShare)],
            "order of slice, shuffle and shard": " ".join(map(_describe, steps)),
            "remainder": self._remainder,
            "bucket_by": self._config.bucket_by,
        }

    def _resume(self, state: Mapping[str, Any]) -> int:
        if "step" not in state or state.get("version") != _STATE_VERSION:
            raise UsageError("start is a step, or what Batches.state returned")
        now = self.state(state["step"])
        if changes := [
            f"the {name} has changed" + ("" if name == "data" else f" from {state.get(name)} to {value}")
            for name, value in now.items()
            if state.get(name) != value and (name != "data" or state.get("seed") == now["seed"])
        ]:
            raise Error(f"cannot resume from this state: {'; '.join(changes)}. To go on anyway, pass its step as start")
        return now["step"]

    def _supervised_keys(self, label: str | Sequence[str] | None, weight: str | None) -> SupervisedKeys:
        names = [label] if isinstance(label, str) or not isinstance(label, Iterable) else list(label)
        if label is not None and not (names and all(isinstance(name, str) for name in names)):
            raise UsageError(f"label is a key of the batches, or a list of keys, not {label!r}")
        if not isinstance(weight, str | None):
            raise UsageError(f"weight is one key of the batches, not {weight!r}")
        supervised_keys = SupervisedKeys(label if isinstance(label, str | None) else tuple(map(str, names)), weight)
        supervised_keys.check(self._config.batch_spec)
        return supervised_keys

    def to_tensorflow(
        self,
        *,
        label: str | Sequence[str] | None = None,
        weight: str | None = None,
        device: Any = None,
        decoder: str = "native",
    ) -> Any:
        """A `tf.data.Dataset`. With `decoder="graph"` it is made of stock ops alone."""
        with needs_extra("tensorflow"):
            from readers.tensorflow.adapter import to_tensorflow
        return to_tensorflow(self._config, self._supervised_keys(label, weight), device, decoder)

    def to_torch(
        self, *, label: str | Sequence[str] | None = None, weight: str | None = None, device: Any = None
    ) -> Any:
        """A `torch.utils.data.IterableDataset`."""
        with needs_extra("torch"):
            from readers.torch import to_torch
        return to_torch(self._config, self._supervised_keys(label, weight), device)

    def to_jax(self, *, label: str | Sequence[str] | None = None, weight: str | None = None, device: Any = None) -> Any:
        """An iterable of batches of JAX arrays."""
        with needs_extra("jax"):
            from readers.jax import to_jax
        return to_jax(self._config, self._supervised_keys(label, weight), device)


def _describe(step: order.Ordering) -> str:
    if isinstance(step, order.Slice):
        return f"[{step.start}:{step.stop}]"
    return "shuffle" if isinstance(step, order.Shuffle) else "shard"

"""Defines `Batches`, which iterates over a dataset's batches, resumes a run, and converts for each framework."""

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
_STATE_VERSION = 2


class Batches:
    """The batches of a dataset, as `Dataset.batches` returns them.

    Each batch is a dict that has a key for each column, or "column.field" for a struct field. A value is a NumPy
    array, or a `Ragged` for lists of varying length that are not padded. `to_tensorflow`, `to_torch` and `to_jax` give
    the same batches as tensors.

    Every loop over this object yields the same batches. To get a new order in each epoch, pass `epochs` to
    `Dataset.batches` instead of looping again.
    """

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
            node = batch_spec.spec.plan.nodes_named(bucket_by)[-1]
            if not node.depth and node.dtype.kind != "O":
                raise UsageError(f"bucket_by needs a list or a string, and {bucket_by} is neither")
        rows, min_rows, max_rows = order.count_rows(chain.source.rows, chain.ordering)
        schedule = make_schedule(rows, min_rows, max_rows, size, remainder)
        stop = None if epochs is None else require_int("epochs", epochs, 0) * schedule.steps
        if not schedule.steps:
            stop = 0  # Repeating an empty epoch forever would hang.
        self._remainder = remainder
        # Checking a resume state needs the config, so the config gets its real start afterwards.
        self._config = BatchConfig(chain, schedule, batch_spec, bucket_by, start=0, stop=stop)
        if isinstance(start, Mapping):
            start = self._step_from_state(start)
        first_step = require_int("start", start, 0)
        if stop is not None and first_step > stop:
            raise UsageError(f"start is step {first_step}, and {epochs} epoch(s) have only {stop} steps")
        self._config = replace(self._config, start=first_step)

    def __iter__(self) -> Iterator[Batch]:
        return iterate_batches(self._config)

    def __len__(self) -> int:
        """Returns the number of steps from `start` to the end. Raises TypeError if the batches repeat forever."""
        return steps_between(self._config.start, self._config.stop)

    def __bool__(self) -> bool:
        return self._config.stop != self._config.start

    def state(self, step: int) -> dict[str, Any]:
        """Returns a small dict to save in a checkpoint. To resume, pass it as `start` to `Dataset.batches`.

        The state can be stored as JSON, and is the same on all workers. Resuming raises an error if there has been
        a change in the data, or in a setting that determines which rows each batch has.

        Args:
            step: The number of batches that have been used. Count from the start of the first epoch, even in a
                resumed run.
        """
        return self._make_state(step, _STATE_VERSION)

    def _make_state(self, step: int, version: int) -> dict[str, Any]:
        source = self._config.chain.source
        identity = source.identity_v1 if version == 1 else source.identity
        operations = self._config.chain.ordering
        shuffles = [operation for operation in operations if isinstance(operation, order.Shuffle)]
        digest = hashlib.sha256(identity.encode() + source.block_rows.tobytes())
        if shuffles:  # The sizes of the blocks in bytes affect only a shuffled order.
            digest.update(source.block_bytes.tobytes())
        return {
            "version": version,
            "step": require_int("step", step, 0),
            "data": digest.hexdigest()[:32],
            "seed": [shuffle.seed for shuffle in shuffles],
            "buffer_bytes": [shuffle.buffer_bytes for shuffle in shuffles],
            "batch size": self._config.schedule.size,
            "worker count": [operation.count for operation in operations if isinstance(operation, order.WorkerShare)],
            "order of slice, shuffle and shard": " ".join(map(_describe_operation, operations)),
            "remainder": self._remainder,
            "bucket_by": self._config.bucket_by,
        }

    def _step_from_state(self, state: Mapping[str, Any]) -> int:
        """Checks that a saved state matches these batches, and returns its step."""
        if "step" not in state or state.get("version") not in (1, _STATE_VERSION):
            raise UsageError("start is a step, or what Batches.state returned")
        current = self._make_state(state["step"], state["version"])
        changes = []
        for name, value in current.items():
            saved = state.get(name)
            if saved != value:
                if name != "data":
                    changes.append(f"the {name} has changed from {saved} to {value}")
                elif state.get("seed") == current["seed"]:
                    # Adding or removing a shuffle changes the digest too, even if the data is the same.
                    changes.append("the data has changed")
        if changes:
            raise Error(f"cannot resume from this state: {'; '.join(changes)}. To go on anyway, pass its step as start")
        return current["step"]

    def _supervised_keys(self, label: str | Sequence[str] | None, weight: str | None) -> SupervisedKeys:
        """Checks the user's `label` and `weight` against the keys of the batches."""
        label_keys = [label] if isinstance(label, str) or not isinstance(label, Iterable) else list(label)
        if label is not None and not (label_keys and all(isinstance(key, str) for key in label_keys)):
            raise UsageError(f"label is a key of the batches, or a list of keys, not {label!r}")
        if not isinstance(weight, str | None):
            raise UsageError(f"weight is one key of the batches, not {weight!r}")
        if not isinstance(label, str | None):
            label = tuple(map(str, label_keys))
        supervised_keys = SupervisedKeys(label, weight)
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
        """Returns the batches as a `tf.data.Dataset`.

        Args:
            label: A key of the batches. Each element is then `(features, label)`, and the features do not include
                this key. With a list of keys, the label is a dict.
            weight: A key of the batches. Each element is then `(features, label, weight)`. This requires `label`.
            device: A device name, or "auto" for the process's GPU if there is one. The next batches are copied to the
                device while the model computes.
            decoder: "native" decodes with the seqrecords decoder. "graph" builds the dataset from standard
                TensorFlow ops only, and does not support every source and operation.
        """
        with needs_extra("tensorflow"):
            from readers.tensorflow.adapter import to_tensorflow
        return to_tensorflow(self._config, self._supervised_keys(label, weight), device, decoder)

    def to_torch(
        self, *, label: str | Sequence[str] | None = None, weight: str | None = None, device: Any = None
    ) -> Any:
        """Returns the batches as a `torch.utils.data.IterableDataset`.

        You do not need a `DataLoader`. If you use one, pass `batch_size=None` to it. Strings stay NumPy arrays.

        Args:
            label: A key of the batches. Each element is then `(features, label)`, and the features do not include
                this key. With a list of keys, the label is a dict.
            weight: A key of the batches. Each element is then `(features, label, weight)`. This requires `label`.
            device: A Torch device, or "auto" for the process's current GPU if there is one. The next batches are
                copied to a GPU while the model computes. Omit it if a `DataLoader` has workers or pins memory.
        """
        with needs_extra("torch"):
            from readers.torch import to_torch
        return to_torch(self._config, self._supervised_keys(label, weight), device)

    def to_jax(self, *, label: str | Sequence[str] | None = None, weight: str | None = None, device: Any = None) -> Any:
        """Returns an iterable of the batches, with JAX arrays as their values.

        Strings stay NumPy arrays. Unless JAX's x64 mode is on, 64-bit types are converted to 32 bits, and an integer
        that does not fit causes an error.

        Args:
            label: A key of the batches. Each element is then `(features, label)`, and the features do not include
                this key. With a list of keys, the label is a dict.
            weight: A key of the batches. Each element is then `(features, label, weight)`. This requires `label`.
            device: A `jax.Device`, a name such as "gpu:1", or a `Sharding`. The default is JAX's default device. The
                next batches are copied to the device while the model computes. A `Sharding` that spans processes
                needs batches of fixed shapes.
        """
        with needs_extra("jax"):
            from readers.jax import to_jax
        return to_jax(self._config, self._supervised_keys(label, weight), device)


def _describe_operation(operation: order.Ordering) -> str:
    """Returns the text that represents an operation in a resume state."""
    if isinstance(operation, order.Slice):
        return f"[{operation.start}:{operation.stop}]"
    return "shuffle" if isinstance(operation, order.Shuffle) else "shard"

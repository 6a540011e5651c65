"""Defines `Batches`, which iterates over a dataset's batches, resumes a run, and converts for each framework."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from readers.batching import states
from readers.batching.assemble import Batch
from readers.batching.batch_spec import SupervisedKeys, make_batch_spec
from readers.batching.chain import Chain
from readers.batching.iterator import BatchConfig, iterate_batches, iterate_uncounted
from readers.batching.order import Slice
from readers.batching.schedule import REMAINDERS, steps_between
from readers.batching.steps.grouping import require_capacity
from readers.derived.budgets import make_budget
from readers.loops.caller import find_caller
from readers.loops.request import BatchRequest
from readers.padding import Pad
from readers.udf.batch_function import empty_batch, make_batch_function
from seqcodecs.errors import UsageError, needs_extra, require_int
from seqcodecs.preprocess.applying import Applier
from seqcodecs.preprocess.matching import Transform


class Batches:
    """The batches of a dataset, as `Dataset.batches` returns them.

    Each batch is a dict that has a key for each column, or "column.field" for a struct field. A value is a NumPy
    array, or a `Ragged` for lists of varying length that are not padded. `to_tensorflow`, `to_torch` and `to_jax` give
    the same batches as tensors.

    Every loop over this object yields the same batches. To get a new order in each epoch, pass `epochs` to
    `Dataset.batches`, or loop over the result of a framework's method.
    """

    def __init__(self, request: BatchRequest) -> None:
        self._request = request
        # The share of `shard()` is known only later: a trainer may make the group after the batches.
        # The number of rows is too, if a loop can count them as it reads.
        is_known_later = request.chain.has_process_share or request.can_start_uncounted
        self._fixed_config = None if is_known_later else request.config()

    @property
    def _config(self) -> BatchConfig:
        request = self._request
        if request.chain.has_process_share:
            request = find_caller(None, request).share_of(request)
        return self._fixed_config or request.config()

    def __iter__(self) -> Iterator[Batch]:
        caller = find_caller(None, self._request)
        caller.check(self._request, is_resuming=self._request.start != 0)
        if self._request.can_start_uncounted and not caller.prepared:
            request = self._request
            return iterate_uncounted(request.fresh_config(0), lambda step: replace(request, start=step).config())
        return iterate_batches(caller.share_of(self._request).config() if caller.prepared else self._config)

    def __len__(self) -> int:
        """Returns the number of steps from `start` to the end. Raises TypeError if the batches repeat forever."""
        config = self._config
        return steps_between(config.start, config.stop)

    def __bool__(self) -> bool:
        config = self._config
        return config.stop != config.start

    def state(self, step: int) -> dict[str, Any]:
        """Returns a small dict to save in a checkpoint. To resume, pass it as `start` to `Dataset.batches`.

        The state can be stored as JSON, and is the same on all workers. Resuming raises an error if there has been
        a change in the data, or in a setting that determines the order of the rows. The number of workers and the
        batch size may change: the rest of the epoch is then divided anew.

        Args:
            step: The number of batches that have been used. Count from the start of the first epoch, even in a
                resumed run.
        """
        return states.make_state(self._config, require_int("step", step, 0))

    def map(self, function: Callable[[Batch], Mapping[str, Any]]) -> "Batches":
        """Returns the same batches, each replaced by what `function` returns for it.

        The function runs in the background threads, after padding, and before `label` and `device` are applied. It is
        also called immediately on a first batch. All its results must have the keys, types and ranks of that one.

        Args:
            function: Takes a dict of NumPy arrays, and returns another. It may run in several threads at a time.
        """
        if not callable(function):
            raise UsageError(f"map takes a function, not {type(function).__name__}")
        batch_spec = self._request.batch_spec
        made = make_batch_function(function, self._sample(), batch_spec.result_signature())
        functions = (*batch_spec.functions, made)
        return Batches(replace(self._request, batch_spec=replace(batch_spec, functions=functions)))

    def _sample(self) -> Batch:
        """Returns a batch that is cheap to read, and the same on all workers."""
        request = self._request
        chain = request.chain.up_to_last_slice
        request = replace(request, chain=chain, epochs=1, start=0, remainder="keep")
        if not request.budget:
            request = replace(request, chain=chain.then(Slice(0, min(request.size, chain.rows))), bucket_by=None)
        given = replace(request.batch_spec, functions=())
        with closing(iterate_batches(replace(request, batch_spec=given).config())) as batches:
            batch = next(batches, None) or empty_batch(given.signature())
        for function in request.batch_spec.functions:
            batch = function(batch)
        return batch

    def _supervised(
        self, label: str | Sequence[str] | None, weight: str | None, null_label: Any
    ) -> tuple[BatchRequest, SupervisedKeys]:
        """Checks the user's `label`, `weight` and `null_label` against the keys of the batches."""
        label_keys = [label] if isinstance(label, str) or not isinstance(label, Iterable) else list(label)
        if label is not None and not (label_keys and all(isinstance(key, str) for key in label_keys)):
            raise UsageError(f"label is a key of the batches, or a list of keys, not {label!r}")
        if not isinstance(weight, str | None):
            raise UsageError(f"weight is one key of the batches, not {weight!r}")
        if not isinstance(label, str | None):
            label = tuple(map(str, label_keys))
        supervised_keys = SupervisedKeys(label, weight)
        supervised_keys.check(self._request.batch_spec)
        batch_spec = supervised_keys.mark_labels(self._request.batch_spec, null_label)
        return replace(self._request, batch_spec=batch_spec), supervised_keys

    def to_tensorflow(
        self,
        *,
        label: str | Sequence[str] | None = None,
        weight: str | None = None,
        device: Any = None,
        decoder: str = "native",
        reshuffle: bool | None = None,
        null_label: Any = None,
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
            reshuffle: Whether each new loop gets the next epoch. It needs `epochs=1`, and is then the default if the
                epochs differ.
            null_label: The value to put in place of a null in a label. Without it, such a null is an error.
        """
        with needs_extra("tensorflow"):
            from readers.tensorflow.adapter import to_tensorflow
        return to_tensorflow(*self._supervised(label, weight, null_label), reshuffle, device, decoder)

    def to_torch(
        self,
        *,
        label: str | Sequence[str] | None = None,
        weight: str | None = None,
        device: Any = None,
        reshuffle: bool | None = None,
        null_label: Any = None,
    ) -> Any:
        """Returns the batches as a `torch.utils.data.IterableDataset`.

        It has `set_epoch`, `state_dict` and `load_state_dict`, and Lightning takes it as it is.
        You do not need a `DataLoader`. If you use one, pass `batch_size=None` to it. Strings stay NumPy arrays.

        Args:
            label: A key of the batches. Each element is then `(features, label)`, and the features do not include
                this key. With a list of keys, the label is a dict.
            weight: A key of the batches. Each element is then `(features, label, weight)`. This requires `label`.
            device: A Torch device, or "auto" for the process's current GPU if there is one. The next batches are
                copied to a GPU while the model computes. Omit it if a `DataLoader` has workers or pins memory.
            reshuffle: Whether each new loop gets the next epoch. It needs `epochs=1`, and is then the default if the
                epochs differ.
            null_label: The value to put in place of a null in a label. Without it, such a null is an error.
        """
        with needs_extra("torch"):
            from readers.torch import to_torch
        return to_torch(*self._supervised(label, weight, null_label), reshuffle, device)

    def to_jax(
        self,
        *,
        label: str | Sequence[str] | None = None,
        weight: str | None = None,
        device: Any = None,
        reshuffle: bool | None = None,
        null_label: Any = None,
    ) -> Any:
        """Returns an iterable of the batches, with JAX arrays as their values.

        It has `set_epoch`, `state_dict` and `load_state_dict`.
        Strings stay NumPy arrays. Unless JAX's x64 mode is on, 64-bit types are converted to 32 bits, and an integer
        that does not fit causes an error.

        Args:
            label: A key of the batches. Each element is then `(features, label)`, and the features do not include
                this key. With a list of keys, the label is a dict.
            weight: A key of the batches. Each element is then `(features, label, weight)`. This requires `label`.
            device: A `jax.Device`, a name such as "gpu:1", or a `Sharding`. The default is JAX's default device. The
                next batches are copied to the device while the model computes. A `Sharding` that spans processes
                needs batches of fixed shapes.
            reshuffle: Whether each new loop gets the next epoch. It needs `epochs=1`, and is then the default if the
                epochs differ.
            null_label: The value to put in place of a null in a label. Without it, such a null is an error.
        """
        with needs_extra("jax"):
            from readers.jax import to_jax
        return to_jax(*self._supervised(label, weight, null_label), reshuffle, device)


def make_batches(
    chain: Chain,
    size: int,
    epochs: int | None,
    start: int | Mapping[str, Any],
    remainder: str,
    pad: bool | Pad,
    bucket_by: str | None,
    max_elements: int | None,
    floats: str | None,
    transforms: Mapping[str, Transform],
) -> Batches:
    """Checks the arguments of `Dataset.batches`."""
    size = require_int("the batch size", size, 1)
    if remainder not in REMAINDERS:
        raise UsageError(f'remainder is "keep", "drop" or "pad", not {remainder!r}')
    batch_spec = make_batch_spec(chain.decoder.spec, pad, floats, size if remainder == "pad" else None, transforms)
    if bucket_by is not None:
        if not isinstance(bucket_by, str):
            raise UsageError(f"bucket_by is the name of one column or field, not {bucket_by!r}")
        node = batch_spec.spec.plan.nodes_named(bucket_by)[-1]
        if not node.depth and node.dtype.kind != "O":
            raise UsageError(f"bucket_by needs a list or a string, and {bucket_by} is neither")
    epochs = None if epochs is None else require_int("epochs", epochs, 0)
    start = dict(start) if isinstance(start, Mapping) else require_int("start", start, 0)
    budget = None
    if max_elements is not None:
        max_elements = require_capacity("max_elements", max_elements)
        if bucket_by is None:
            raise UsageError("max_elements needs bucket_by, which names the column whose elements are counted")
        if remainder == "pad":
            raise UsageError('remainder="pad" would fill every batch up to its size, beyond max_elements; leave it out')
        chain, budget = make_budget(chain, batch_spec, bucket_by, size, max_elements)
    applier = Applier(transforms) if transforms else None
    return Batches(BatchRequest(chain, size, epochs, start, remainder, batch_spec, bucket_by, applier, budget))

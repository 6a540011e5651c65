"""Parses serialized records with stock ops: as the spec's plain features, or into a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from readers.batching.batch_spec import BatchSpec, make_batch_spec
from readers.padding import Pad
from readers.tensorflow.ops.checks import Checks
from readers.tensorflow.ops.decoding import decode
from readers.tensorflow.ops.shaping import shape_batch
from readers.tensorflow.tensors import specs_of
from seqcodecs import Spec
from seqcodecs.errors import UsageError, as_names
from seqcodecs.features import parse_features


def features(spec: Spec) -> tuple[dict[str, Any], dict[str, Any]]:
    """The context and sequence features for `tf.io.parse_sequence_example`, by the records' own keys.

    For `tf.train.Example` records, the first is for `tf.io.parse_example` and the second is empty.
    """
    _require_spec(spec)
    described = parse_features(spec.plan, spec.profile)
    context, sequence = ({k: _feature(f) for k, f in described[part].items()} for part in ("context", "sequence"))
    return context, sequence


def _feature(described: dict[str, Any]) -> Any:
    arguments = {**described, "dtype": tf.as_dtype(described["dtype"])}
    kind = getattr(tf.io, arguments.pop("class"))
    if kind is tf.io.RaggedFeature:
        partitions = tuple(map(kind.RowLengths, arguments.pop("row_lengths", ())))
        return kind(**arguments, partitions=partitions, row_splits_dtype=tf.int64)
    return kind(**arguments)


@tf.autograph.experimental.do_not_convert
def parse(
    serialized: Any,
    spec: Spec,
    *,
    columns: Sequence[str] | None = None,
    pad: bool | Pad = False,
    floats: str | None = None,
) -> dict[str, Any]:
    """The batch that `Dataset.batches` gives for a vector of records, made with stock ops alone.

    Records need only the keys of the chosen columns. One that does not fit the spec raises `InvalidArgumentError`.
    """
    _require_spec(spec)
    batch_spec = make_batch_spec(spec.view(None if columns is None else as_names(columns)), pad, floats)
    serialized = tf.convert_to_tensor(serialized, tf.string)
    if not serialized.shape.is_compatible_with([None]):
        raise UsageError(f"parse takes a vector of records, not the shape {serialized.shape}; batch or reshape them")
    serialized = tf.ensure_shape(serialized, [None])
    return parse_batch(serialized, batch_spec, serialized.shape[0], lambda row: "record " + tf.strings.as_string(row))


def parse_batch(
    serialized: tf.Tensor, batch_spec: BatchSpec, rows: int | None, place: Callable[[tf.Tensor], tf.Tensor]
) -> dict[str, Any]:
    """`rows` is the batch's static size. `place` words, for errors, where some of its rows came from."""
    with Checks(place) as checks:
        decoded = decode(serialized, batch_spec.spec, checks)
        return shape_batch(decoded, tf.size(serialized, tf.int64), batch_spec, specs_of(batch_spec, rows), checks)


def _require_spec(spec: Any) -> None:
    if not isinstance(spec, Spec):
        raise UsageError(f"spec is a seqcodecs.Spec, such as readers.load(path).spec, not a {type(spec).__name__}")

"""Parses serialized records with stock ops, either as the features that are stored, or into a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import tensorflow as tf

from readers.batching.batch_spec import BatchSpec, make_batch_spec
from readers.padding import Pad
from readers.tensorflow.ops.checks import Checks
from readers.tensorflow.ops.decoding import decode
from readers.tensorflow.ops.preprocessing import preprocess_entries
from readers.tensorflow.ops.shaping import shape_batch
from readers.tensorflow.tensors import specs_of, without_autograph
from seqcodecs import Preprocessor, Spec
from seqcodecs.errors import UsageError, as_names
from seqcodecs.features import parse_features
from seqcodecs.preprocess.matching import match
from seqcodecs.schema.arrow_types import is_bytes


def features(spec: Spec) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the context and sequence features for `tf.io.parse_sequence_example`, under the keys that are stored.

    For `tf.train.Example` records, the first dict is for `tf.io.parse_example`, and the second dict is empty.
    """
    _require_spec(spec)
    stored = spec.as_stored()
    descriptions = parse_features(stored.plan, stored.profile)
    context, sequence = (
        {key: _make_feature(description) for key, description in descriptions[section].items()}
        for section in ("context", "sequence")
    )
    return context, sequence


def _make_feature(description: dict[str, Any]) -> Any:
    arguments = {**description, "dtype": tf.as_dtype(description["dtype"])}
    feature_class = getattr(tf.io, arguments.pop("class"))
    if feature_class is tf.io.RaggedFeature:
        partitions = tuple(map(feature_class.RowLengths, arguments.pop("row_lengths", ())))
        return feature_class(**arguments, partitions=partitions, row_splits_dtype=tf.int64)
    return feature_class(**arguments)


@without_autograph
def parse(
    serialized: Any,
    spec: Spec,
    *,
    columns: Sequence[str] | None = None,
    pad: bool | Pad = False,
    floats: str | None = None,
    preprocess: Preprocessor | None = None,
) -> dict[str, Any]:
    """Parses a vector of records into the batch that `Dataset.batches` would give, with only stock ops.

    Records need only the keys of the chosen columns. A record that does not match the spec raises
    `InvalidArgumentError`. The tables of `preprocess` are part of the graph, so they are saved with a model.
    """
    _require_spec(spec)
    columns = None if columns is None else as_names(columns)
    spec = spec.without_folder_columns().view(columns)
    batch_spec = make_batch_spec(spec, pad, floats, transforms=match(preprocess, spec, columns))
    refuse_random_crops(batch_spec, "parse")
    _refuse_casts(batch_spec.spec)
    serialized = tf.convert_to_tensor(serialized, tf.string)
    if not serialized.shape.is_compatible_with([None]):
        raise UsageError(f"parse takes a vector of records, not the shape {serialized.shape}; batch or reshape them")
    serialized = tf.ensure_shape(serialized, [None])
    return parse_batch(serialized, batch_spec, serialized.shape[0], lambda row: "record " + tf.strings.as_string(row))


def parse_batch(
    serialized: tf.Tensor, batch_spec: BatchSpec, rows: int | None, locate_row: Callable[[tf.Tensor], tf.Tensor]
) -> dict[str, Any]:
    """Decodes records and shapes them into a batch.

    `rows` is the static size of the batch, or None. `locate_row` returns, for error messages, the text that says where
    a row came from.
    """
    with Checks(tf.size(serialized, tf.int64), locate_row) as checks:
        decoded = preprocess_entries(decode(serialized, batch_spec, checks), batch_spec, checks)
        return shape_batch(decoded, batch_spec, specs_of(batch_spec, rows), checks)


def refuse_random_crops(batch_spec: BatchSpec, decoder: str) -> None:
    if batch_spec.pad and batch_spec.pad.truncate == "random":
        raise UsageError(
            f'{decoder} cannot crop at random, which needs the epoch and the position of each row; use "keep_first" or'
            ' "keep_last" with it'
        )


def _refuse_casts(spec: Spec) -> None:
    """Refuses the casts of `types`, except those for which decoding the new type gives the same values."""

    def is_signed_or_small(type_: pa.DataType) -> bool:
        return (pa.types.is_integer(type_) and type_ != pa.uint64()) or type_ == pa.bool_()

    for cast in spec.casts:
        is_same_in_records = any(test(cast.stored) and test(cast.chosen) for test in (is_signed_or_small, is_bytes))
        if cast.name in spec.plan.by_name and not is_same_in_records:
            raise UsageError(
                f"parse cannot cast {cast.name} from {cast.stored} to {cast.chosen}; load the records without"
                " that entry of types, or convert them with it"
            )


def _require_spec(spec: Any) -> None:
    if not isinstance(spec, Spec):
        raise UsageError(f"spec is a seqrecords.Spec, such as seqrecords.load(path).spec, not a {type(spec).__name__}")

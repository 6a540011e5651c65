"""Parquet files as a tf.data.Dataset of declared fields, whose file names may be a tensor."""

import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from readers.batching.batch_spec import make_batch_spec
from readers.batching.chain import Chain
from readers.batching.iterator import BatchConfig, iterate_batches
from readers.batching.order import Slice
from readers.batching.schedule import make_schedule
from readers.ragged import Ragged
from readers.sources.base import Source
from readers.sources.factory import LoadOptions, open_source
from readers.tensorflow.bridge import (
    ComponentGroups,
    Components,
    component_dtypes,
    dataset_from_arrays,
    from_components,
    to_components,
)
from readers.tensorflow.fields import Field, Nested, apply_field, default_row, describe
from readers.tensorflow.tensors import Specs, dtype_of, spec_of, specs_of
from seqcodecs import Error
from seqcodecs.columns import Array
from seqcodecs.errors import RowError, UsageError, require_int
from seqcodecs.plan import Node, Plan, make_plan
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import no_such_column


@dataclass(frozen=True)
class _Reading:
    """Opened files, and what to take from them."""

    source: Source
    fields: list[Field]  # Each has its dtype.
    inferred: Specs  # The keys that were only named, which come as `readers.load` gives them.


@tf.autograph.experimental.do_not_convert
def parquet_dataset(
    filenames: Any,
    batch_size: int,
    fields: Sequence[str | Field] | None = None,
    *,
    drop_remainder: bool = False,
    num_parallel_reads: int | None = None,
) -> tf.data.Dataset:
    """Batches of the rows of Parquet files, as dicts of tensors.

    filenames: what `readers.load` takes, or a string tensor. With a tensor, each field is a Field with a dtype.
    fields: names, whose types and shapes are inferred, or Fields. None stands for all columns.
    num_parallel_reads: reads that many stretches of the rows at once, and takes their batches in turn.
    """
    size = require_int("batch_size", batch_size, 1)
    automatic = num_parallel_reads is None or num_parallel_reads == tf.data.AUTOTUNE
    reads = 1 if automatic else require_int("num_parallel_reads", num_parallel_reads, 1)
    wanted = None if fields is None else _as_fields(fields)
    rows = size if drop_remainder else None
    start = partial(_start, size=size, drop_remainder=drop_remainder, reads=reads)
    if not any(tf.is_tensor(name) for name in (filenames if isinstance(filenames, list | tuple) else [filenames])):
        reading = _open(filenames, wanted, rows)
        specs = reading.inferred | _specs(reading.fields, rows)
        steps = _steps(reading, size, drop_remainder)
        return dataset_from_arrays(
            lambda: start(reading, specs), steps, component_dtypes(specs), partial(from_components, specs=specs)
        )
    if lacking := ["fields"] if wanted is None else [field.name for field in wanted if field.dtype is None]:
        raise UsageError(
            f"the files of a tensor cannot be read ahead, so each field needs a dtype, and there is none for"
            f' {", ".join(lacking)}; pass fields such as Field("id", tf.int64)'
        )
    specs = _specs(wanted or [], rows)
    return dataset_from_arrays(
        lambda names: start(_open([os.fsdecode(name) for name in names], wanted, rows), specs),
        None,
        component_dtypes(specs),
        partial(from_components, specs=specs),
        [tf.reshape(tf.convert_to_tensor(filenames, tf.string), [-1])],
    )


def _as_fields(fields: Sequence[str | Field]) -> list[Field]:
    given = [fields] if isinstance(fields, str | Field) else fields
    wanted = [field if isinstance(field, Field) else Field(field) for field in given]
    if not wanted or len({field.name for field in wanted}) < len(wanted):
        raise UsageError("fields names at least one column, and none twice")
    for field in wanted:
        if field.dtype is not None:
            default_row(field)  # Refuses a wrong one now, not in the first step.
    return wanted


def _specs(fields: list[Field], rows: int | None) -> Specs:
    return {f.name: spec_of(f.dtype, [rows, *[None] * f.ragged_rank, *(f.shape or ())], f.ragged_rank) for f in fields}


def _open(files: Any, wanted: list[Field] | None, rows: int | None) -> _Reading:
    whole = open_source(files, LoadOptions())
    if wanted is None:
        return _Reading(whole, [], specs_of(make_batch_spec(whole.spec, False, None), rows))
    plan = make_plan(whole.schema)
    origin = whole.locate_row(0).rpartition(", ")[0] if whole.rows else "the files"
    named = [field.name for field in wanted if field == Field(field.name)]
    fields = [_completed(field, files, plan, origin) for field in wanted if field.name not in named]
    leaves = [plan.named(field.name)[-1] for field in fields if field.name in plan.by_name]
    # Declared fields are read with any lengths and nulls, so that they are held to their Field alone.
    request = LoadOptions(
        columns=[*named, *(leaf.name for leaf in leaves)] or whole.schema.names[:1],
        shapes={leaf.name: (None,) * leaf.depth for leaf in leaves},
        nullable=[leaf.column for leaf in leaves],
    )
    source = open_source(files, request)
    inferred = specs_of(make_batch_spec(source.spec.view(named), False, None), rows) if named else {}
    return _Reading(source, fields, inferred)


def _completed(field: Field, files: Any, plan: Plan, origin: str) -> Field:
    if field.name not in plan.by_name:
        if field.default is None or field.dtype is None:
            raise Error(f"{origin}: {no_such_column(field.name, plan.schema)}; or give its Field a dtype and a default")
        return field
    leaf = plan.named(field.name)[-1]
    if field.dtype is None:
        if leaf.depth and not field.ragged_rank and field.shape is None:
            spec = open_source(files, LoadOptions(columns=[field.name])).spec
            shape = spec.shape(spec.plan.named(field.name)[-1])
            rank = max((at + 1 for at, length in enumerate(shape) if length is None), default=0)
            field = replace(field, ragged_rank=rank, shape=[length for length in shape[rank:] if length])
        field = replace(field, dtype=dtype_of(leaf.dtype))
    same_type = leaf.is_leaf and (field.dtype == dtype_of(leaf.dtype) or leaf.arrow == pa.null())
    if not _is_blank(leaf) and (not same_type or field.ragged_rank + len(field.shape or ()) != leaf.depth):
        found = "list<" * leaf.depth + arrow_types.format_type(leaf.arrow) + ">" * leaf.depth
        fitting = f"{dtype_of(leaf.dtype).name} with ragged_rank={leaf.depth}" if leaf.is_leaf else "each of its fields"
        raise Error(
            f"{origin}, column {field.name}: its Field is {describe(field)}, and the file has {found};"
            f" declare {fitting}"
        )
    return field


def _is_blank(leaf: Node) -> bool:
    """Whether the writer saw only nulls, and so could give no type."""
    return leaf.arrow == pa.null() and not leaf.depth


def _steps(reading: _Reading, size: int, drop_remainder: bool) -> int:
    return reading.source.rows // size if drop_remainder else -(-reading.source.rows // size)


def _start(reading: _Reading, specs: Specs, size: int, drop_remainder: bool, reads: int) -> ComponentGroups:
    steps = _steps(reading, size, drop_remainder)
    each = max(-(-steps // reads), 1)
    stretches = [range(first * size, min(first + each, steps) * size, size) for first in range(0, steps, each)]
    return _in_turn([_batches(reading, specs, firsts) for firsts in stretches])


def _in_turn(stretches: list[Generator[Components, None, None]]) -> ComponentGroups:
    with ExitStack() as stack:
        for turn in zip_longest(*(stack.enter_context(closing(stretch)) for stretch in stretches)):
            yield [parts for parts in turn if parts is not None]


def _batches(reading: _Reading, specs: Specs, firsts: range) -> Generator[Components, None, None]:
    source = reading.source
    defaults = [default_row(field) for field in reading.fields]
    count = min(firsts.stop, source.rows) - firsts.start
    chain = Chain(source, (Slice(firsts.start, firsts.start + count),))
    schedule = make_schedule(count, count, count, firsts.step, "keep")
    batch_spec = make_batch_spec(source.spec, False, None)
    batches = iterate_batches(BatchConfig(chain, schedule, batch_spec, bucket_by=None, start=0, stop=schedule.steps))
    with closing(batches):
        for first, batch in zip(firsts, batches, strict=True):
            rows = min(firsts.step, source.rows - first)
            try:
                declared = {
                    field.name: apply_field(_nested(batch, field, source.spec.plan, rows), field, default)
                    for field, default in zip(reading.fields, defaults, strict=True)
                }
            except RowError as error:
                raise error.at(source.locate_row(first + error.row)) from None
            yield to_components(batch | declared, specs)


def _nested(batch: Mapping[str, Any], field: Field, plan: Plan, rows: int) -> Nested:
    dtype, depth = field.dtype.as_numpy_dtype, field.ragged_rank + len(field.shape or ())
    if field.name not in plan.by_name or _is_blank(leaf := plan.named(field.name)[-1]):
        counts = [rows, *[0] * depth]
        lengths = [np.zeros(count, np.int64) for count in counts[:-1]]
        return Nested(np.zeros(counts[-1], dtype), lengths, [np.ones(rows, np.bool_), *[None] * depth])
    value, nodes = batch[field.name], [*(plan.nodes[index] for index in leaf.lists), leaf]
    masks = [batch.get(f"{node.name}.null{node.depth}") for node in nodes]
    lengths = [np.diff(splits) for splits in value.nested_row_splits] if depth else []
    return Nested(_flat(value).astype(dtype, copy=False), lengths, [None if m is None else _flat(m) for m in masks])


def _flat(value: Array | Ragged) -> Array:
    return value.flat_values if isinstance(value, Ragged) else value

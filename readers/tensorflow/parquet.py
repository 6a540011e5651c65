"""Reads declared fields of Parquet files as a tf.data.Dataset. The file names may be a tensor."""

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

from readers.batching.assemble import Batch
from readers.batching.batch_spec import SupervisedKeys, make_batch_spec
from readers.batching.chain import Chain
from readers.batching.iterator import BatchConfig, iterate_batches
from readers.batching.order import Slice
from readers.batching.schedule import make_schedule
from readers.batching.timeline import Timeline
from readers.sources.base import Source
from readers.sources.factory import LoadOptions, open_source
from readers.tensorflow.bridge import pass_batches
from readers.tensorflow.fields import Field, LeafRows, apply_field, default_row, describe_field
from readers.tensorflow.tensors import ElementLayout, Specs, dtype_of, spec_of, specs_of, without_autograph
from readers.udf.batch_function import flat_values_of
from seqcodecs import Error
from seqcodecs.errors import RowError, UsageError, require_int
from seqcodecs.plan import Node, Plan, make_plan
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import no_such_column

_Batches = Generator[Batch, None, None]
_ONLY_FEATURES = SupervisedKeys(None, None)


@dataclass(frozen=True)
class _OpenedFiles:
    """Opened Parquet files, and the keys to read from them."""

    source: Source
    fields: list[Field]  # The declared fields. Each one has a dtype.
    inferred_specs: Specs  # For the keys that were given only by name. They are read as `seqrecords.load` reads them.


@without_autograph
def parquet_dataset(
    filenames: Any,
    batch_size: int,
    fields: Sequence[str | Field] | None = None,
    *,
    drop_remainder: bool = False,
    num_parallel_reads: int | None = None,
) -> tf.data.Dataset:
    """Returns a dataset of batches of the rows of Parquet files. Each batch is a dict of tensors.

    filenames: anything that `seqrecords.load` accepts, or a string tensor. With a tensor, each field must be a Field
        with a dtype.
    fields: names, whose types and shapes are inferred, or Fields. None means all columns.
    num_parallel_reads: reads that many ranges of rows at the same time, and interleaves their batches.
    """
    size = require_int("batch_size", batch_size, 1)
    automatic = num_parallel_reads is None or num_parallel_reads == tf.data.AUTOTUNE
    reads = 1 if automatic else require_int("num_parallel_reads", num_parallel_reads, 1)
    wanted = None if fields is None else _as_fields(fields)
    rows = size if drop_remainder else None
    open_pass = partial(_open_pass, size=size, drop_remainder=drop_remainder, reads=reads)
    filename_list = filenames if isinstance(filenames, list | tuple) else [filenames]
    if not any(tf.is_tensor(name) for name in filename_list):
        opened = _open_files(filenames, wanted, rows)
        layout = ElementLayout(opened.inferred_specs | _field_specs(opened.fields, rows), _ONLY_FEATURES)
        return pass_batches(partial(open_pass, opened), _count_steps(opened, size, drop_remainder), layout)
    without_dtype = ["fields"] if wanted is None else [field.name for field in wanted if field.dtype is None]
    if without_dtype:
        raise UsageError(
            f"the files of a tensor cannot be read ahead, so each field needs a dtype, and there is none for"
            f' {", ".join(without_dtype)}; pass fields such as Field("id", tf.int64)'
        )
    return pass_batches(
        lambda names: open_pass(_open_files([os.fsdecode(name) for name in names], wanted, rows)),
        None,
        ElementLayout(_field_specs(wanted or [], rows), _ONLY_FEATURES),
        [tf.reshape(tf.convert_to_tensor(filenames, tf.string), [-1])],
    )


def _as_fields(fields: Sequence[str | Field]) -> list[Field]:
    items = [fields] if isinstance(fields, str | Field) else fields
    wanted = [field if isinstance(field, Field) else Field(field) for field in items]
    if not wanted or len({field.name for field in wanted}) < len(wanted):
        raise UsageError("fields names at least one column, and none twice")
    for field in wanted:
        if field.dtype is not None:
            default_row(field)  # Rejects an invalid default now, instead of in the first step.
    return wanted


def _field_specs(fields: list[Field], rows: int | None) -> Specs:
    specs = {}
    for field in fields:
        ragged_dimensions = [None] * field.ragged_rank
        specs[field.name] = spec_of(field.dtype, [rows, *ragged_dimensions, *(field.shape or ())], field.ragged_rank)
    return specs


def _open_files(files: Any, wanted: list[Field] | None, rows: int | None) -> _OpenedFiles:
    opened = open_source(files, LoadOptions())
    opened.require_one_split()
    full_source = opened.source
    if wanted is None:
        return _OpenedFiles(full_source, [], specs_of(make_batch_spec(full_source.decoder.spec, False, None), rows))
    plan = make_plan(full_source.decoder.schema)
    origin = full_source.locate_row(0).rpartition(", ")[0] if full_source.rows else "the files"  # For error messages.
    name_only = [field.name for field in wanted if field == Field(field.name)]
    fields = [_resolve_field(field, files, plan, origin) for field in wanted if field.name not in name_only]
    leaves = [plan.nodes_named(field.name)[-1] for field in fields if field.name in plan.by_name]
    # The source accepts any lengths and nulls in declared fields, so that they are checked only against their Field.
    options = LoadOptions(
        columns=[*name_only, *(leaf.name for leaf in leaves)] or full_source.decoder.schema.names[:1],
        shapes={leaf.name: (None,) * leaf.depth for leaf in leaves},
        nullable=[leaf.column for leaf in leaves],
    )
    source = open_source(files, options).source
    inferred_specs = (
        specs_of(make_batch_spec(source.decoder.spec.view(name_only), False, None), rows) if name_only else {}
    )
    return _OpenedFiles(source, fields, inferred_specs)


def _resolve_field(field: Field, files: Any, plan: Plan, origin: str) -> Field:
    """Infers what the field does not declare, and checks the field against the schema of the files."""
    if field.name not in plan.by_name:
        if field.default is None or field.dtype is None:
            raise Error(f"{origin}: {no_such_column(field.name, plan.schema)}; or give its Field a dtype and a default")
        return field
    leaf = plan.nodes_named(field.name)[-1]
    if field.dtype is None:
        if leaf.depth and not field.ragged_rank and field.shape is None:
            spec = open_source(files, LoadOptions(columns=[field.name])).source.decoder.spec
            shape = spec.shape(spec.plan.nodes_named(field.name)[-1])
            # Every level down to the innermost one of varying length is ragged.
            rank = max((level + 1 for level, length in enumerate(shape) if length is None), default=0)
            field = replace(field, ragged_rank=rank, shape=[length for length in shape[rank:] if length])
        field = replace(field, dtype=dtype_of(leaf.batch_dtype))
    same_type = leaf.is_leaf and (field.dtype == dtype_of(leaf.batch_dtype) or leaf.arrow == pa.null())
    if not _is_untyped(leaf) and (not same_type or field.ragged_rank + len(field.shape or ()) != leaf.depth):
        file_type = "list<" * leaf.depth + arrow_types.format_type(leaf.arrow) + ">" * leaf.depth
        suggestion = (
            f"{dtype_of(leaf.batch_dtype).name} with ragged_rank={leaf.depth}" if leaf.is_leaf else "each of its fields"
        )
        raise Error(
            f"{origin}, column {field.name}: its Field is {describe_field(field)}, and the file has {file_type};"
            f" declare {suggestion}"
        )
    return field


def _is_untyped(leaf: Node) -> bool:
    """Returns whether the column has no type, because the writer of the file saw only nulls."""
    return leaf.arrow == pa.null() and not leaf.depth


def _count_steps(opened: _OpenedFiles, size: int, drop_remainder: bool) -> int:
    return opened.source.rows // size if drop_remainder else -(-opened.source.rows // size)


def _open_pass(opened: _OpenedFiles, size: int, drop_remainder: bool, reads: int) -> _Batches:
    """Divides the steps into at most `reads` consecutive ranges, and interleaves the batches of those ranges."""
    batch_starts = range(0, _count_steps(opened, size, drop_remainder) * size, size)
    steps_per_read = max(-(-len(batch_starts) // reads), 1)
    with ExitStack() as stack:
        streams = [
            stack.enter_context(closing(_read_batches(opened, batch_starts[first : first + steps_per_read])))
            for first in range(0, len(batch_starts), steps_per_read)
        ]
        for group in zip_longest(*streams):
            yield from filter(None, group)


def _read_batches(opened: _OpenedFiles, batch_starts: range) -> _Batches:
    """Yields consecutive batches. `batch_starts` has their first rows, and its step is their size."""
    source = opened.source
    defaults = [default_row(field) for field in opened.fields]
    row_count = min(batch_starts.stop, source.rows) - batch_starts.start
    chain = Chain(source, (Slice(batch_starts.start, batch_starts.start + row_count),))
    schedule = make_schedule(row_count, row_count, row_count, batch_starts.step, "keep")
    batch_spec = make_batch_spec(source.decoder.spec, False, None)
    batches = iterate_batches(BatchConfig(chain, Timeline(schedule), batch_spec))
    with closing(batches):
        for first_row, batch in zip(batch_starts, batches, strict=True):
            rows = min(batch_starts.step, source.rows - first_row)
            try:
                declared = {
                    field.name: apply_field(_leaf_rows(batch, field, source.decoder.spec.plan, rows), field, default)
                    for field, default in zip(opened.fields, defaults, strict=True)
                }
            except RowError as error:
                raise error.with_location(source.locate_row(first_row + error.row)) from None
            yield batch | declared


def _leaf_rows(batch: Mapping[str, Any], field: Field, plan: Plan, rows: int) -> LeafRows:
    """Returns the field's rows in a batch. If the column is missing or has no type, every row is null."""
    dtype = field.dtype.as_numpy_dtype
    depth = field.ragged_rank + len(field.shape or ())
    leaf = plan.nodes_named(field.name)[-1] if field.name in plan.by_name else None
    if leaf is None or _is_untyped(leaf):
        entry_counts = [rows, *[0] * depth]  # Null rows are empty, so the inner levels have no entries.
        lengths = [np.zeros(count, np.int64) for count in entry_counts[:-1]]
        return LeafRows(np.zeros(entry_counts[-1], dtype), lengths, [np.ones(rows, np.bool_), *[None] * depth])
    value = batch[field.name]
    nodes = [*(plan.nodes[index] for index in leaf.lists), leaf]
    masks = [batch.get(f"{node.name}.null{node.depth}") for node in nodes]
    lengths = [np.diff(splits) for splits in value.nested_row_splits] if depth else []
    nulls = [None if mask is None else flat_values_of(mask) for mask in masks]
    return LeafRows(flat_values_of(value).astype(dtype, copy=False), lengths, nulls)

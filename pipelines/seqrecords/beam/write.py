"""WriteRecords: finds the schema, begins a transaction, writes the shards and commits them."""

import secrets
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.transforms import trigger, window
from apache_beam.transforms.window import GlobalWindows

from readers.storage import committed, layout
from readers.storage.locations import Location, PathLike, locate
from seqcodecs import Error
from seqcodecs.errors import UsageError
from seqcodecs.schema import schemas
from seqcodecs.schema.leaf_types import with_types
from seqrecords.beam.counters import count_written
from seqrecords.beam.rows import ToFragments
from seqrecords.beam.runners import is_build_only, is_local, stage_package
from seqrecords.beam.schema import check_batch, complete_schema, declared_schema, unify_schemas
from seqrecords.beam.shuffle import WriteShuffled
from seqrecords.beam.steps import add_commit, job_of
from seqrecords.beam.transport import Payload
from seqrecords.commit.state import read_snapshot
from seqrecords.job import transforms
from seqrecords.job.job import Job, Receipt
from seqrecords.job.misfits import cast_sample
from seqrecords.job.options import Options, make_options
from seqrecords.modes.bad_rows import find_folder
from seqrecords.modes.transaction import Transaction, begin_without_driver, prepare
from seqrecords.remote import package
from seqrecords.shuffle.encoding import RunEncoder, in_pieces
from seqrecords.shuffle.order import Positions
from seqrecords.tasks.inputs import TableFragment, select_schema
from seqrecords.tasks.run import PartWriter, make_table_adder, write_tables

# A transform is tried on the first rows of a few fragments, to find the schema of its result.
_SAMPLE_FRAGMENTS = 16
_SAMPLE_ROWS = 1024
_ORIGIN = "a bundle of the PCollection"  # What an error calls the place of a row.


class WriteRecords(beam.PTransform):
    """Writes a bounded PCollection of Arrow tables, dicts or rows with a Beam schema, and outputs the dataset's Spec.

    Without `schema`, the rows' Beam schema is used, or else a schema is inferred from all elements. The options are
    those of `seqrecords.to_records`, except `engine` and `workers`.
    """

    def __init__(self, output: PathLike, schema: pa.Schema | None = None, **options: Any) -> None:
        super().__init__()
        if unsupported := {"engine", "workers"} & set(options):
            raise UsageError(f"WriteRecords has no option {min(unsupported)}: the pipeline's own options decide that")
        if schema is not None and not isinstance(schema, pa.Schema):
            raise UsageError(f"schema is a pyarrow Schema, not {type(schema).__name__}")
        self._schema = schema
        self._options = make_options(options)
        (self._output,) = locate([output], retry_seconds=self._options.retry_seconds)

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        if not elements.is_bounded:
            raise UsageError("WriteRecords commits once all rows are written, so it takes no unbounded PCollection")
        pipeline = elements.pipeline
        options = self._options
        folder = find_folder(self._output, options, ())
        stage_package(pipeline.runner, pipeline.options, [self._output, *([folder] if folder else [])])
        declared = declared_schema(elements.element_type) if self._schema is None else self._schema
        is_schema_known = self._schema is not None or (len(declared) > 0 and pa.null() not in declared.types)
        if isinstance(options.like, str):
            like = locate([options.like])[0]
            if like.is_local:  # Remote workers cannot read this path, so they get the spec itself.
                options = replace(options, like=like.path if is_local(pipeline.runner) else committed.find_spec(like))
            else:
                stage_package(pipeline.runner, pipeline.options, [like])
        function = transforms.load_transform(options)
        options = replace(options, transform=function.call if function else None)
        if not is_build_only(pipeline.options):
            _check_output(self._output, declared if is_schema_known and not function else None, options)

        global_window = beam.WindowInto(
            window.GlobalWindows(), trigger.DefaultTrigger(), trigger.AccumulationMode.DISCARDING
        )
        fragments = (
            elements | "OneWindow" >> global_window | "Gather" >> beam.ParDo(ToFragments(declared, options.columns))
        )
        side_inputs: dict[str, Any] = {}
        if not is_schema_known:
            batch_schemas = fragments | "Schemas" >> beam.Map(_schema_of, options)
            side_inputs["inferred"] = beam.pvalue.AsSingleton(
                batch_schemas | "Widest" >> beam.CombineGlobally(unify_schemas, tuple(options.types))
            )
        if function:
            heads = fragments | "Heads" >> beam.FlatMap(_first_rows)
            sample = heads | beam.combiners.Sample.FixedSizeGlobally(_SAMPLE_FRAGMENTS)
            side_inputs["sample"] = beam.pvalue.AsSingleton(sample)
        request = Payload.of((self._output, declared, options, uuid.uuid4().hex), package.user_sources([function]))
        transaction = pipeline | "Request" >> beam.Create([request]) | "Begin" >> beam.Map(_begin, **side_inputs)
        transaction_input = beam.pvalue.AsSingleton(transaction)
        if options.shuffle is not None:
            encoded = fragments | "Encode" >> beam.ParDo(_EncodeBundle(), transaction_input)
            receipts = encoded | WriteShuffled(job_of(transaction)) | "Each" >> beam.FlatMap()
        elif options.shards:
            shards = fragments | AssignShards(options.shards)
            receipts = shards | "Write" >> beam.FlatMap(_write_shard, transaction_input)
        else:
            receipts = fragments | "Write" >> beam.ParDo(_WriteBundle(), transaction_input)
        return add_commit(transaction, receipts)


def _check_output(output: Location, schema: pa.Schema | None, options: Options) -> None:
    """Checks the output and the options now, so that the user does not run a pipeline that must fail at its end."""
    if schema is not None:
        prepare(output, select_schema(schema, options), options, all_columns=schema.names)
    elif options.mode in ("error", "overwrite") and not (output / layout.WORK).exists():
        # In these modes, whether the folder can be written does not depend on the schema.
        prepare(output, pa.schema({"any": pa.int64()}), Options(mode=options.mode))


def _schema_of(fragment: TableFragment, options: Options) -> pa.Schema:
    schema = fragment.batch.schema
    if options.columns is not None:
        names = options.columns
        schema = pa.schema([field for field in schema if any(schemas.may_refer_to(name, field.name) for name in names)])
    return with_types(schemas.normalize(schema), options.types)


def _first_rows(fragment: TableFragment) -> list[TableFragment]:
    return [TableFragment(fragment.batch[:_SAMPLE_ROWS])] if len(fragment.batch) else []


def _begin(
    request: Payload[tuple[Location, pa.Schema, Options, str]], inferred: Any = None, sample: Any = ()
) -> Payload[Transaction]:
    """Determines the schema, and begins the transaction.

    `inferred` is a schema, and `sample` is a list of fragments. They are annotated as Any, because older versions of
    Beam fail when they check the default values against those types.
    """
    output, declared, options, step_id = request.value
    schema = complete_schema(declared, inferred)
    all_columns = schema.names
    if len(schema) or inferred is not None:
        schema = select_schema(schema, options)
    else:
        schema = _existing_schema(output, options)
        options = replace(options, transform=None, rename={})  # That schema already describes their result.
    batches = cast_sample((fragment.batch for fragment in sample), schema, options)
    transaction = prepare(
        output, schema, options, sources=["a Beam PCollection"], all_columns=all_columns, sample=batches
    )
    # If the runner repeats this step, the new attempt shuts out the earlier one, whose lease would last for days.
    write = replace(transaction.write, lease=replace(transaction.write.lease, fingerprint=step_id), takes_over=True)
    return Payload.of(begin_without_driver(replace(transaction, write=write)), request.sources)


def _existing_schema(output: Location, options: Options) -> pa.Schema:
    """Returns the schema of `like` or of the output's dataset, for a PCollection that has no elements."""
    if options.like is not None:
        like = locate([options.like])[0] if isinstance(options.like, str) else options.like
        return committed.find_spec(like).schema
    if options.mode not in ("error", "overwrite"):
        for spec in read_snapshot(output).parse_specs(output).values():
            return spec.schema
    raise Error(f"the PCollection for {output} is empty, so there is no schema to infer; give WriteRecords schema=")


def _checked_rows(job: Job, fragment: TableFragment) -> pa.RecordBatch:
    if len(fragment.batch):
        columns_selected = job.options.columns is not None
        check_batch(fragment.batch, job.source_schema, columns_selected=columns_selected, cast=job.options.types)
    return fragment.batch


class _EncodeBundle(beam.DoFn):
    """Outputs the runs and the summary of each bundle."""

    _encoder: RunEncoder | None = None

    def start_bundle(self) -> None:
        self._encoder = None

    def process(self, fragment: TableFragment, transaction: Payload[Transaction]) -> Iterator[Any]:
        if not transaction.value.needs_writing:
            return
        job = transaction.value.job
        if self._encoder is None:
            self._encoder = RunEncoder(job, 0, Positions(secrets.randbits(64)))  # A bundle has no position of its own.
            self._add = make_table_adder(job, self._encoder.rows.add, _ORIGIN)
        self._add(_checked_rows(job, fragment))
        yield from in_pieces(self._encoder.full_runs())

    def finish_bundle(self) -> Iterator[Any]:
        if self._encoder:
            yield from map(GlobalWindows.windowed_value, in_pieces(self._encoder.close()))


class _WriteBundle(beam.DoFn):
    """Writes each bundle to its own shards, and outputs its receipt."""

    _writer: PartWriter | None = None

    def start_bundle(self) -> None:
        self.teardown()

    def process(self, fragment: TableFragment, transaction: Payload[Transaction]) -> None:
        if not transaction.value.needs_writing:
            return
        job = transaction.value.job
        if self._writer is None:
            self._writer = PartWriter(job, 0, uuid.uuid4().bytes)  # So bundles with equal rows get different names.
            self._add = make_table_adder(job, self._writer.add, _ORIGIN)
        self._add(_checked_rows(job, fragment))

    def finish_bundle(self) -> Iterator[Any]:
        if self._writer:
            yield GlobalWindows.windowed_value(count_written(self._writer.close()))
        self._writer = None

    def teardown(self) -> None:
        """Discards the files that a failed bundle left open."""
        if self._writer:
            self._writer.discard()
        self._writer = None


def _write_shard(shard: tuple[int, Iterable[TableFragment]], transaction: Payload[Transaction]) -> Iterator[Receipt]:
    number, fragments = shard
    if transaction.value.needs_writing:
        job = transaction.value.job
        yield count_written(write_tables(job, number, map(partial(_checked_rows, job), fragments), _ORIGIN))


class AssignShards(beam.PTransform):
    """Divides the rows evenly among the shards, and outputs each shard's number with its fragments.

    The rows of all fragments are counted first, which gives each fragment an offset in the whole dataset.
    """

    def __init__(self, shards: int) -> None:
        super().__init__()
        self._shards = shards

    def expand(self, fragments: beam.PCollection) -> beam.PCollection:
        keyed = fragments | beam.Map(_add_unique_key)
        offsets = keyed | beam.Map(_count_rows) | beam.combiners.ToList() | beam.Map(_compute_offsets)
        return keyed | beam.FlatMap(_split_by_shard, beam.pvalue.AsSingleton(offsets), self._shards) | beam.GroupByKey()


def _add_unique_key(fragment: TableFragment) -> tuple[bytes, TableFragment]:
    return uuid.uuid4().bytes, fragment


def _count_rows(keyed: tuple[bytes, TableFragment]) -> tuple[bytes, int]:
    key, fragment = keyed
    return key, len(fragment.batch)


def _compute_offsets(lengths: Iterable[tuple[bytes, int]]) -> tuple[dict[bytes, int], int]:
    """Returns the offset of each fragment's first row, by key, and the total number of rows."""
    rows_by_key = dict(lengths)
    *offsets, total_rows = accumulate(rows_by_key.values(), initial=0)
    return dict(zip(rows_by_key, offsets, strict=True)), total_rows


def _split_by_shard(
    keyed: tuple[bytes, TableFragment], offsets_and_total: tuple[dict[bytes, int], int], shards: int
) -> Iterator[tuple[int, TableFragment]]:
    """Splits a fragment at the boundaries between shards, and yields each slice with the number of its shard."""
    key, fragment = keyed
    offsets, total_rows = offsets_and_total
    shards = min(shards, total_rows)
    offset = offsets[key]
    start = 0
    while start < len(fragment.batch):
        shard = (offset + start) * shards // total_rows
        next_shard_offset = -(-total_rows * (shard + 1) // shards)  # The division rounds up.
        end = next_shard_offset - offset
        yield shard, TableFragment(fragment.batch[start:end])
        start = end

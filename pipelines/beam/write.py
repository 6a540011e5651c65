"""WriteRecords: find the schema, open the output, write each bundle, commit."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.transforms import trigger, window
from apache_beam.transforms.window import GlobalWindows

from readers.storage import layout
from readers.storage.locations import Location, PathLike, locate
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import UsageError
from seqcodecs.plan import make_plan
from seqcodecs.schema import schemas

from ..commit.contents import list_contents
from ..commit.transaction import Transaction, begin, prepare
from ..job import transforms
from ..job.job import Job, Receipt
from ..job.options import Options, make_options
from ..remote import package
from ..tasks.inputs import TableFragment, selected_schema
from ..tasks.run import PartWriter, table_adder
from .rows import ToFragments
from .runners import is_local, only_builds, stage
from .schema import completed, declared_schema, require_fit, widest
from .steps import commit_step, count_written
from .transport import Payload

_SAMPLE_FRAGMENTS, _SAMPLE_ROWS = 16, 1024


class WriteRecords(beam.PTransform):
    """Writes a bounded PCollection of Arrow tables, dicts or schema'd rows as one dataset, and gives its Spec.

    Without `schema`, it is that of the rows' Beam schema, or is inferred from all elements. The options are those of
    `pipelines.to_records`, but for `engine` and `workers`.
    """

    def __init__(self, output: PathLike, schema: pa.Schema | None = None, **options: Any) -> None:
        super().__init__()
        if misplaced := {"engine", "workers"} & set(options):
            raise UsageError(f"WriteRecords has no option {min(misplaced)}: the pipeline's own options decide that")
        if schema is not None and not isinstance(schema, pa.Schema):
            raise UsageError(f"schema is a pyarrow Schema, not {type(schema).__name__}")
        (self._output,) = locate([output])
        self._schema, self._options = schema, make_options(options)

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        if not elements.is_bounded:
            raise UsageError("WriteRecords commits once all rows are written, so it takes no unbounded PCollection")
        pipeline, options = elements.pipeline, self._options
        stage(pipeline.runner, pipeline.options, [self._output])
        declared = declared_schema(elements.element_type) if self._schema is None else self._schema
        known = self._schema is not None or (len(declared) and pa.null() not in declared.types)
        if isinstance(options.like, str) and (like := locate([options.like])[0]).is_local:
            options = replace(options, like=like.path if is_local(pipeline.runner) else layout.find_spec(like))
        function = transforms.find(options)
        options = replace(options, transform=function and function.call)
        if not only_builds(pipeline.options):
            _refuse_early(self._output, declared if known and not function else None, options)

        at_the_end = beam.WindowInto(
            window.GlobalWindows(), trigger.DefaultTrigger(), trigger.AccumulationMode.DISCARDING
        )
        fragments = (
            elements | "OneWindow" >> at_the_end | "Gather" >> beam.ParDo(ToFragments(declared, options.columns))
        )
        found: dict[str, Any] = {}
        if not known:
            each = fragments | "Schemas" >> beam.Map(_schema_of, options)
            found["seen"] = beam.pvalue.AsSingleton(each | "Widest" >> beam.CombineGlobally(widest))
        if function:
            some = (
                fragments | "Heads" >> beam.FlatMap(_head) | beam.combiners.Sample.FixedSizeGlobally(_SAMPLE_FRAGMENTS)
            )
            found["sample"] = beam.pvalue.AsSingleton(some)
        request = Payload.of((self._output, declared, options), package.user_sources(function.call) if function else {})
        transaction = pipeline | "Request" >> beam.Create([request]) | "Begin" >> beam.Map(_begin, **found)
        opened = beam.pvalue.AsSingleton(transaction)
        if options.shards:
            receipts = fragments | AssignShards(options.shards) | "Write" >> beam.FlatMap(write_shard, opened)
        else:
            receipts = fragments | "Write" >> beam.ParDo(WriteBundle(), opened)
        return commit_step(transaction, receipts)


def _refuse_early(output: Location, schema: pa.Schema | None, options: Options) -> None:
    """Spares the user a pipeline whose end is bound to fail."""
    if schema is not None:
        prepare(output, selected_schema(schema, options), options)
    elif options.mode in ("error", "overwrite") and not (output / layout.WORK).exists():
        prepare(output, pa.schema({"any": pa.int64()}), Options(mode=options.mode))


def _schema_of(fragment: TableFragment, options: Options) -> pa.Schema:
    schema = fragment.batch.schema
    if options.columns is not None:
        schema = pa.schema([f for f in schema if any(schemas.may_name(name, f.name) for name in options.columns)])
    return schemas.normalize(schema)


def _head(fragment: TableFragment) -> list[TableFragment]:
    return [TableFragment(fragment.batch[:_SAMPLE_ROWS])] if len(fragment.batch) else []


def _begin(
    request: Payload[tuple[Location, pa.Schema, Options]], seen: Any = None, sample: Any = ()
) -> Payload[Transaction]:
    """`seen` is a schema and `sample` some Chunks. Older Beams fail on checking the defaults against such types."""
    output, declared, options = request.open()
    schema = completed(declared, seen)
    if len(schema) or seen is not None:
        schema = selected_schema(schema, options)
    else:
        schema, options = _borrowed_schema(output, options), replace(options, transform=None)
    plan = make_plan(schema)
    transaction = prepare(output, schema, options, sample=(cast_batch(fragment.batch, plan) for fragment in sample))
    begin(transaction)
    return Payload.of(transaction, request.sources)


def _borrowed_schema(output: Location, options: Options) -> pa.Schema:
    """For a PCollection with no elements."""
    if options.like is not None:
        return layout.find_spec(locate([options.like])[0] if isinstance(options.like, str) else options.like).schema
    if options.mode not in ("error", "overwrite") and (texts := list_contents(output).specs):
        return layout.parse_spec(next(iter(texts.values())), output).schema
    raise Error(f"the PCollection for {output} is empty, so there is no schema to infer; give WriteRecords schema=")


class _Attempt:
    def __init__(self, job: Job, number: int) -> None:
        # Bundles with equal rows, and attempts at one bundle, must not share a file.
        self._job, self.writer = job, PartWriter(job, number, uuid.uuid4().bytes)
        self._add = table_adder(job, self.writer, "a bundle of the PCollection")

    def add(self, fragment: TableFragment) -> None:
        if len(fragment.batch):
            require_fit(fragment.batch, self._job.source_schema, chosen=self._job.options.columns is not None)
            self._add(fragment.batch)

    def close(self) -> Receipt:
        receipt = self.writer.close()
        count_written(receipt)
        return receipt


class WriteBundle(beam.DoFn):
    _attempt: _Attempt | None = None

    def start_bundle(self) -> None:
        self.teardown()

    def process(self, fragment: TableFragment, payload: Payload[Transaction]) -> None:
        if self._attempt is None:
            if not (transaction := payload.open()).needed:
                return
            self._attempt = _Attempt(transaction.job, 0)
        self._attempt.add(fragment)

    def finish_bundle(self) -> Iterator[Any]:
        if self._attempt:
            yield GlobalWindows.windowed_value(self._attempt.close())
        self._attempt = None

    def teardown(self) -> None:
        """Drops what a failed bundle left open."""
        if self._attempt:
            self._attempt.writer.discard()
        self._attempt = None


def write_shard(shard: tuple[int, Iterable[TableFragment]], payload: Payload[Transaction]) -> Iterator[Receipt]:
    if (transaction := payload.open()).needed:
        attempt = _Attempt(transaction.job, shard[0])
        with attempt.writer:
            for fragment in shard[1]:
                attempt.add(fragment)
            yield attempt.close()


class AssignShards(beam.PTransform):
    """Gives each shard's number with its chunks. The chunks are counted first, so that each knows its place."""

    def __init__(self, shards: int) -> None:
        super().__init__()
        self._shards = shards

    def expand(self, fragments: beam.PCollection) -> beam.PCollection:
        named = fragments | beam.Map(_name)
        places = named | beam.Map(_length) | beam.combiners.ToList() | beam.Map(_places)
        return named | beam.FlatMap(_cut, beam.pvalue.AsSingleton(places), self._shards) | beam.GroupByKey()


def _name(fragment: TableFragment) -> tuple[bytes, TableFragment]:
    return uuid.uuid4().bytes, fragment


def _length(named: tuple[bytes, TableFragment]) -> tuple[bytes, int]:
    return named[0], len(named[1].batch)


def _places(lengths: Iterable[tuple[bytes, int]]) -> tuple[dict[bytes, int], int]:
    """Each chunk's first row, and the rows of all."""
    rows = dict(lengths)
    *firsts, total = accumulate(rows.values(), initial=0)
    return dict(zip(rows, firsts, strict=True)), total


def _cut(
    named: tuple[bytes, TableFragment], places: tuple[dict[bytes, int], int], shards: int
) -> Iterator[tuple[int, TableFragment]]:
    (name, fragment), (firsts, total) = named, places
    shards, first, done = min(shards, total), firsts[name], 0
    while done < len(fragment.batch):
        shard = (first + done) * shards // total
        end = -(-total * (shard + 1) // shards) - first
        yield shard, TableFragment(fragment.batch[done:end])
        done = end

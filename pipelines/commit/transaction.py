"""The stages in which every engine writes to an output folder: prepare, begin, and then commit or abort."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from readers.sources.discovery import split_needs_folder
from readers.storage import layout
from readers.storage.locations import Location, locate
from readers.storage.partitions import PartitionValues
from readers.storage.upload import require_bucket
from readers.threads import parallel_map
from seqcodecs import Error, Spec
from seqcodecs.errors import TransientError
from seqcodecs.plan import Plan, make_plan
from seqcodecs.schema.schemas import may_refer_to

from ..job import transforms
from ..job.contract import make_contract
from ..job.job import Job, Receipt, sum_receipts
from ..job.options import Options, format_flags
from . import modes
from .contents import list_contents, parse_specs
from .fingerprints import Fingerprints, InputFile, take_fingerprints
from .history import Origin
from .protocol import (
    Change,
    CommitError,
    Write,
    combine_splits,
    commit_change,
    committed_error,
    mark_unfinished,
    not_committed,
    roll_back,
)
from .widening import find_former_schemas


@dataclass(frozen=True)
class Transaction:
    """The state that `prepare` passes to the later stages. It can be pickled, so a pipeline can commit by itself."""

    job: Job
    write: Write
    fingerprints: Fingerprints
    # If an earlier run of this command committed, but was stopped before its clean-up ended: the digest of its records.
    committed_records: str | None
    needs_writing: bool  # False if there is nothing to write. Then `commit` only cleans up and reports.
    input_partitions: frozenset[PartitionValues]  # The key=value folders of the input files.
    # The schemas with which an append before a --widen would have encoded this input differently.
    former_schemas: tuple[pa.Schema, ...] = ()
    is_known_repeat: bool = False  # `check_former_appends` found that this input was appended before.


def prepare(
    output: Location,
    schema: pa.Schema,
    options: Options,
    *,
    sources: Sequence[str] = (),
    sample: Iterable[pa.RecordBatch] = (),
    files: Sequence[InputFile] | None = None,
    all_columns: Sequence[str] = (),
    input_spec: Spec | None = None,
    always_appends: bool = False,
) -> Transaction:
    """Checks everything that can be checked before any work is done, and changes nothing.

    `sources` name the input in the history. A transform is called on `sample`, to infer the schema of its results.
    `all_columns` includes those that `schema` leaves out.
    `input_spec` is the spec of the input, if that is a converted dataset.
    With `always_appends`, an append adds its records even if they were appended before.
    """
    if options.input_split is not None and files is None:
        raise split_needs_folder(", ".join(sources) or "the input")
    options = _without_unselected(options, schema.names, all_columns)
    transform = transforms.load_transform(options)
    like_name, like_spec = _find_like(options)
    fingerprints = take_fingerprints(files, schema, options, like_spec or input_spec)
    contents = list_contents(output)
    already_committed = contents.was_committed_by(fingerprints.command)
    modes.check_writable(output, contents, options, already_committed=already_committed)
    kept_specs = modes.kept_specs(contents.specs, options)
    stored = parse_specs(output, kept_specs)
    modes.require_same_splits(output, stored, options)

    written_schema = transforms.infer_schema(transform, schema, sample) if transform else schema
    stored_by_folder = {str(output / split): spec for split, spec in stored.items()}
    like_by_name = {like_name: like_spec} if like_spec else {}
    job = Job(
        output=output,
        options=replace(options, like=None, transform=None),
        contract=make_contract(written_schema, options, stored_by_folder, like_by_name, input_spec),
        source_schema=schema,
        transform=transform,
        written_schema=written_schema,
        fingerprint=fingerprints.job_fingerprint(kept_specs),
        first_shard_number=modes.next_shard_number(stored),
    )
    if not contents.exists:
        require_bucket(output)
    origin = Origin(
        f"convert {format_flags(options)}", tuple(sources), options.note, options.keep, fingerprints.command
    )
    may_be_repeated = not (always_appends and options.mode == "append")
    nothing_to_write = (already_committed and fingerprints.version is not None) or (
        options.mode == "ignore" and bool(contents.specs)
    )
    former_schemas = []
    if options.mode == "append" and any(spec.appends for spec in stored.values()) and not nothing_to_write:
        former_schemas = find_former_schemas(contents.history, job.contract.spec, written_schema)
    return Transaction(
        job,
        Write(output, job.work, contents.specs, options.splits, origin, not contents.exists, may_be_repeated),
        fingerprints,
        committed_records=contents.history.records if already_committed else None,
        needs_writing=not nothing_to_write,
        input_partitions=frozenset(file.partition for file in files or ()),
        former_schemas=tuple(former_schemas),
    )


def _without_unselected(options: Options, selected: Sequence[str], all_columns: Sequence[str]) -> Options:
    """Drops the names in --shape and --nullable that belong to a column that --columns leaves out."""
    if options.transform:  # The names then refer to its results.
        return options

    def is_in(name: str, columns: Sequence[str]) -> bool:
        return any(may_refer_to(name, column) for column in columns)

    dropped = {
        name for name in (*options.shape, *options.nullable) if is_in(name, all_columns) and not is_in(name, selected)
    }
    shape = {name: lengths for name, lengths in options.shape.items() if name not in dropped}
    return replace(options, shape=shape, nullable=tuple(name for name in options.nullable if name not in dropped))


def check_former_appends(transaction: Transaction, encode_input: Callable[[Plan], Receipt]) -> Transaction:
    """Returns a transaction that writes nothing, if this input was appended before the dataset's numbers were widened.

    `encode_input` returns the number and the digest of the records that the input gives with a plan.
    """
    job = transaction.job
    for schema in transaction.former_schemas:
        total = encode_input(make_plan(schema, job.contract.spec.layout))
        stored = parse_specs(job.output, transaction.write.specs_before)
        if modes.is_repeated_append(stored, transaction.fingerprints.records(total)):
            return replace(transaction, needs_writing=False, is_known_repeat=True)
    return transaction


@contextmanager
def before_writing() -> Iterator[None]:
    """Adds to a failure of a store that nothing is committed. It is for the steps before `execute`."""
    try:
        yield
    except TransientError as error:
        raise not_committed(error) from error.__cause__


def execute(
    transaction: Transaction,
    write: Callable[[list[Receipt]], list[Receipt]],
    *,
    rows: int | None = None,
    resumable: bool = True,
) -> tuple[Spec, Receipt, Receipt]:
    """Begins, calls `write` with the receipts of an earlier run, and commits those together with the new receipts.

    Returns the spec, the sum of all receipts, and the sum of the earlier receipts. If the stages of a transaction run
    in different processes, call `begin`, `commit` and `abort` instead.

    If `resumable` is False, the work is removed after every kind of failure.
    """
    with abort_on_failure(transaction, resumable=resumable):
        earlier_receipts = begin(transaction)
        receipts = earlier_receipts + write(earlier_receipts)
        spec = commit(transaction, receipts, rows=rows)
        return spec, sum_receipts(receipts), sum_receipts(earlier_receipts)


@contextmanager
def abort_on_failure(transaction: Transaction, *, resumable: bool) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        better_error = abort(transaction, error, resumable=resumable)
        if better_error:
            raise better_error from error.__cause__
        raise


def begin(transaction: Transaction) -> list[Receipt]:
    """Marks the folder as being written. Returns the receipts of the parts that an earlier run finished."""
    job = transaction.job
    if not transaction.needs_writing:
        return []
    if not transaction.fingerprints.version:  # The input may have changed since an earlier run.
        mark_unfinished(transaction.write)
        return []
    _, receipts = job.output.run_together(partial(mark_unfinished, transaction.write), partial(_read_receipts, job))
    return receipts


def commit(transaction: Transaction, receipts: Iterable[Receipt], *, rows: int | None = None) -> Spec:
    """Commits the shards of a conversion. `rows` is the number of input rows, if it is known."""
    job, write = transaction.job, transaction.write
    if not transaction.needs_writing:
        return combine_splits(_finish_without_writing(transaction))
    total = sum_receipts(receipts)
    _check_counts(total, rows)
    records = transaction.fingerprints.records(total)
    stored = parse_specs(job.output, modes.kept_specs(write.specs_before, job.options))
    detects_repeats = job.options.mode == "append" and write.may_be_repeated

    if job.options.mode == "error" and write.specs_before:
        # The dataset is from an earlier run of this command. But a table in memory may have had other rows then.
        if records != transaction.committed_records:
            raise modes.dataset_exists_error(job.output)
        specs = commit_change(write, Change())
    elif detects_repeats and modes.is_repeated_append(stored, records):
        specs = commit_change(write, Change())
        _warn_of_repeat(job)
    else:
        change = modes.plan_change(job, stored, total, (records,) if detects_repeats else ())
        specs = commit_change(write, replace(change, records=records))
        if job.options.mode == "overwrite-partitions":
            modes.warn_of_empty_partitions(job, stored, total, transaction.input_partitions)
    for split, spec in specs.items():
        if not spec.rows:
            warnings.warn(f"{job.folder_of(split)} is an empty dataset: there were no rows to write", stacklevel=2)
    return combine_splits(specs)


def abort(transaction: Transaction, error: BaseException | None = None, *, resumable: bool = True) -> Error | None:
    """Removes the work of a failed run, unless the next run can reuse it. May return a better error to raise.

    Without `resumable`, the work is removed after any failure. Use that if the input may give other rows next time.
    """
    # Ctrl-C must not wait for a remote store.
    is_urgent = isinstance(error, KeyboardInterrupt) and not transaction.job.output.is_local
    if not resumable and not isinstance(error, Error) and not is_urgent:
        error = None
    return roll_back(transaction.write, error, resumable=resumable and transaction.fingerprints.version is not None)


def _finish_without_writing(transaction: Transaction) -> dict[str, Spec]:
    """Cleans up after an earlier run of the command, if there was one. Returns the spec of each split."""
    write = transaction.write
    if transaction.is_known_repeat:
        _warn_of_repeat(transaction.job)
    elif transaction.committed_records is None:
        return parse_specs(write.output, write.specs_before)
    try:
        return commit_change(write, Change())
    except CommitError:
        raise
    except TransientError as error:
        raise committed_error(write, error, is_visible=False) from None


def _warn_of_repeat(job: Job) -> None:
    warnings.warn(f"this input was already appended to {job.output}; nothing was added", stacklevel=3)


def _find_like(options: Options) -> tuple[str, Spec | None]:
    """Returns what error messages call the dataset of --like, and its spec."""
    if options.like is None or isinstance(options.like, Spec):
        return "--like", options.like
    (location,) = locate([options.like], retry_seconds=options.retry_seconds)
    return str(location), layout.find_spec(location)


def _read_receipts(job: Job) -> list[Receipt]:
    """Returns the receipts in the work folder whose shards are all still there."""
    if not any(name.endswith(".json") for name in job.work.list()):
        return []
    contents = list_contents(job.output, job.options.split)

    def read_receipt(name: str) -> Receipt | None:
        with suppress(ValueError, KeyError, TypeError):  # If a receipt is unreadable, its part is converted again.
            receipt = Receipt.from_json((job.work / name).read() or b"", job.contract.spec.plan)
            if contents.first_missing_shard(receipt.shards):
                return None
            # A local shard was not synced, so after a power cut it may have its size but not its bytes.
            return receipt if not job.output.is_local or modes.are_intact(job, receipt.shards) else None
        return None

    return [receipt for receipt in parallel_map(read_receipt, contents.receipt_names(job.work)) if receipt]


def _check_counts(total: Receipt, input_rows: int | None) -> None:
    """Checks that the engine did not lose or repeat any rows."""
    rows_written = sum(shard.rows for _, shard in total.shards)
    if len(set(total.shards)) < len(total.shards):
        raise Error("a shard was reported twice; nothing is committed")
    if input_rows not in (None, total.rows_read):
        raise Error(f"the input has {input_rows} rows, but {total.rows_read} were read; nothing is committed")
    if rows_written != total.rows_kept:
        raise Error(f"{total.rows_kept} rows were encoded, but {rows_written} written; nothing is committed")

"""The stages in which every engine writes to an output folder: prepare, begin, and then commit or abort."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from readers.storage import layout
from readers.storage.delete import remove, remove_if_empty
from readers.storage.listing import File
from readers.storage.locations import Location, locate
from readers.storage.upload import commit_lock, has_atomic_replace, make_folder, publish_bytes, require_bucket
from readers.threads import parallel_map
from seqcodecs import Error, Spec
from seqcodecs.errors import TransientError

from ..job import transforms
from ..job.contract import make_contract
from ..job.job import Job, Receipt, sum_receipts
from ..job.options import Options
from . import modes
from .cleanup import clean_up, publish_specs
from .contents import CLAIM_SUFFIX, Contents, list_contents, parse_specs, path_in_split
from .fingerprints import Fingerprints, take_fingerprints


@dataclass(frozen=True)
class Transaction:
    """The state that `prepare` passes to the later stages. It can be pickled, so a pipeline can commit by itself."""

    job: Job
    specs_before: dict[str, bytes]  # The text of each spec that `prepare` found, by split.
    fingerprints: Fingerprints
    creates_output: bool  # The output folder did not exist.
    already_committed: bool  # An earlier run of this command committed, but was stopped before its clean-up ended.
    needs_writing: bool  # False if there is nothing to write. Then `commit` only cleans up and reports.


def prepare(
    output: Location,
    schema: pa.Schema,
    options: Options,
    *,
    sample: Iterable[pa.RecordBatch] = (),
    files: Sequence[File] | None = None,
) -> Transaction:
    """Checks everything that can be checked before any work is done, and changes nothing.

    A transform is called on `sample`, to infer the schema of its results.
    """
    transform = transforms.load_transform(options)
    like_name, like_spec = _find_like(options.like)
    fingerprints = take_fingerprints(files, schema, options, like_spec)
    contents = list_contents(output)
    already_committed = fingerprints.commit_marker(contents.specs) in contents.work_files
    modes.check_writable(output, contents, options, already_committed=already_committed)
    kept_specs = modes.kept_specs(contents.specs, options)
    stored = parse_specs(output, kept_specs)
    modes.require_same_splits(output, stored, options)

    written_schema = transforms.infer_schema(transform, schema, sample) if transform else schema
    stored_by_folder = {str(output / split if split else output): spec for split, spec in stored.items()}
    like_by_name = {like_name: like_spec} if like_spec else {}
    job = Job(
        output=output,
        options=replace(options, like=None, transform=None),
        contract=make_contract(written_schema, options, stored_by_folder, like_by_name),
        source_schema=schema,
        transform=transform,
        written_schema=written_schema,
        fingerprint=fingerprints.job_fingerprint(kept_specs),
        first_shard_number=modes.next_shard_number(stored),
    )
    nothing_to_write = (
        (already_committed and fingerprints.version is not None)
        or (options.mode == "ignore" and bool(contents.specs))
        or (options.mode == "append" and modes.is_repeated_append(stored, [fingerprints.version]))
    )
    creates_output = not output.exists()
    if creates_output:
        require_bucket(output)
    return Transaction(
        job, contents.specs, fingerprints, creates_output, already_committed, needs_writing=not nothing_to_write
    )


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
    try:
        earlier_receipts = begin(transaction)
        receipts = earlier_receipts + write(earlier_receipts)
        spec = commit(transaction, receipts, rows=rows)
        return spec, sum_receipts(receipts), sum_receipts(earlier_receipts)
    except BaseException as error:
        better_error = abort(transaction, error if resumable else None)
        if better_error:
            raise better_error from error.__cause__
        raise


def begin(transaction: Transaction) -> list[Receipt]:
    """Marks the folder as being written. Returns the receipts of the parts that an earlier run finished."""
    job = transaction.job
    if not transaction.needs_writing:
        return []
    with job.output.translate_errors("write to"):
        make_folder(job.work)
    for split in sorted({*transaction.specs_before, *job.options.splits}):
        publish_bytes(b"", job.work / f"{split}{CLAIM_SUFFIX}", job.work)
    # _SUCCESS promises that a glob for shards finds only committed ones, which is not true until the clean-up.
    remove(job.output, [layout.SUCCESS])
    remove(job.output, [path_in_split(split, layout.SUCCESS) for split in transaction.specs_before if split])
    if not transaction.fingerprints.version:  # The input may have changed since the earlier run.
        return []
    return _read_receipts(job)


def commit(
    transaction: Transaction, receipts: Iterable[Receipt], *, rows: int | None = None, skip_repeated_append: bool = True
) -> Spec:
    """Commits the shards of a conversion. `rows` is the number of input rows, if it is known.

    If `skip_repeated_append` is True, an append of records that were appended before adds nothing.
    """
    job = transaction.job
    total = sum_receipts(receipts)
    if not transaction.needs_writing:
        return _finish_without_writing(transaction)
    _check_counts(total, rows)
    stored = parse_specs(job.output, modes.kept_specs(transaction.specs_before, job.options))
    append_digests = (
        transaction.fingerprints.append_digests(total) if job.options.mode == "append" and skip_repeated_append else ()
    )
    if modes.is_repeated_append(stored, append_digests):
        specs = commit_change(transaction, modes.Change(stored, changes_nothing=True))
        _warn_of_repeated_append(job)
    else:
        specs = commit_change(transaction, modes.plan_change(job, stored, total, append_digests))
    for split, spec in specs.items():
        if not spec.rows:
            warnings.warn(f"{job.folder_of(split)} is an empty dataset: there were no rows to write", stacklevel=2)
    return _combine_splits(specs)


def commit_change(transaction: Transaction, change: modes.Change) -> dict[str, Spec]:
    """Publishes and returns the new spec of each split. Removes every file of seqrecords that they do not list."""
    job = transaction.job
    specs = {split: change.new_spec(split) for split in change.specs}
    if change.changes_nothing:
        spec_texts = transaction.specs_before
    else:
        spec_texts = {split: spec.to_json().encode() for split, spec in specs.items()}

    with commit_lock(job.output):
        contents = _list_contents(job)
        # A commit that is retried may find its own new specs.
        if contents.specs not in (transaction.specs_before, spec_texts):
            raise _other_writer_error(job)
        if missing_shard := contents.first_missing_shard(change.added):
            raise TransientError(
                f"{job.output / missing_shard} was written, but is not there. Do all workers see the same"
                f" {job.output}, and is this its only writer? Nothing is committed"
            )
        if contents.published_specs != contents.specs:
            # Finish publishing the previous commit before overwriting its journal.
            publish_specs(job.output, contents, contents.specs, job.work)
            contents = _list_contents(job)
        _write_marker_and_journal(transaction, contents, spec_texts)
        clean_up(job.output, contents, spec_texts, job.work)
    return specs


def abort(transaction: Transaction, error: BaseException | None = None) -> Error | None:
    """Removes the work of a failed run, unless the next run can reuse it. May return a better error to raise.

    Without `error`, the work is always removed. Use that if the input may give different rows next time.
    """
    if error is not None and not isinstance(error, Error):
        return None  # After an exception such as Ctrl-C, workers may still be writing.
    better_error = None
    with suppress(Error):
        if isinstance(error, TransientError):
            better_error = _explain_failure(transaction, error)
        if not isinstance(better_error, TransientError):
            _remove_uncommitted(transaction)
    return better_error


def _find_like(like: Spec | str | None) -> tuple[str, Spec | None]:
    """Returns what error messages call the dataset of --like, and its spec."""
    if like is None or isinstance(like, Spec):
        return "--like", like
    (location,) = locate([like])
    return str(like), layout.find_spec(location)


def _list_contents(job: Job) -> Contents:
    return list_contents(job.output, job.options.split)


def _read_receipts(job: Job) -> list[Receipt]:
    """Returns the receipts in the work folder whose shards all still exist."""
    names = [name for name in job.work.list() if name.endswith(".json")]
    if not names:
        return []
    contents = _list_contents(job)

    def read_receipt(name: str) -> Receipt | None:
        with suppress(ValueError, KeyError, TypeError):  # If a receipt is unreadable, its part is converted again.
            receipt = Receipt.from_json((job.work / name).read() or b"", job.contract.spec.plan)
            return None if contents.first_missing_shard(receipt.shards) else receipt
        return None

    return [receipt for receipt in parallel_map(read_receipt, names) if receipt]


def _finish_without_writing(transaction: Transaction) -> Spec:
    """Ends a transaction that has nothing to write, and returns the spec of the existing data."""
    job = transaction.job
    if transaction.already_committed:
        _remove_uncommitted(transaction)
    elif job.options.mode == "append":
        _warn_of_repeated_append(job)
    return _combine_splits(parse_specs(job.output, transaction.specs_before))


def _check_counts(total: Receipt, input_rows: int | None) -> None:
    """Checks that the engine did not lose or repeat any rows."""
    rows_written = sum(shard.rows for _, shard in total.shards)
    if len(set(total.shards)) < len(total.shards):
        raise Error("a shard was reported twice; nothing is committed")
    if input_rows not in (None, total.rows_read):
        raise Error(f"the input has {input_rows} rows, but {total.rows_read} were read; nothing is committed")
    if rows_written != total.rows_kept:
        raise Error(f"{total.rows_kept} rows were encoded, but {rows_written} written; nothing is committed")


def _write_marker_and_journal(transaction: Transaction, contents: Contents, spec_texts: dict[str, bytes]) -> None:
    """Writes the files that a later run needs in order to finish this commit.

    If the commit takes more than the atomic replacement of one spec file, then writing the journal is the commit.
    """
    job = transaction.job
    with job.output.translate_errors("write to"):
        make_folder(job.work)
    publish_bytes(b"", job.output / transaction.fingerprints.commit_marker(spec_texts), job.work)
    has_splits = any(split != "" for split in (*spec_texts, *contents.published_specs))
    has_old_journal = layout.JOURNAL in contents.work_files
    if has_splits or has_old_journal or not has_atomic_replace(job.output):
        publish_bytes(layout.encode_journal(spec_texts), job.output / layout.JOURNAL, job.work, durable=True)


def _combine_splits(specs: Mapping[str, Spec]) -> Spec:
    """Returns one spec for all splits, which share their parse spec. The shards are in the order that `load` uses."""
    splits = sorted(specs, key=lambda split: f"{split}/")
    shards = tuple(
        replace(shard, path=path_in_split(split, shard.path)) for split in splits for shard in specs[split].shards
    )
    rows = sum(shard.rows for shard in shards)
    return replace(specs[splits[0]], rows=rows, shards=shards, split=None, split_rule=None)


def _remove_uncommitted(transaction: Transaction) -> None:
    """Removes everything that is not committed, which restores the folder to the state of its last commit."""
    job = transaction.job
    with commit_lock(job.output):
        contents = _list_contents(job)
        clean_up(job.output, contents, contents.specs, job.work)
        if transaction.creates_output:
            remove_if_empty(job.output)


def _explain_failure(transaction: Transaction, error: TransientError) -> Error | None:
    """Returns an error that tells the user what to do next, or None if there is nothing to add to `error`.

    The result is a TransientError only if the next run will reuse the work of this run.
    """
    job = transaction.job
    fingerprints = transaction.fingerprints
    contents = _list_contents(job)
    if fingerprints.commit_marker(contents.specs) in contents.work_files:
        return TransientError(f"{error}. The new data is committed; run this again to clean up")
    if contents.specs != transaction.specs_before:  # The clean-up of another writer removed the files of this run.
        return _other_writer_error(job)
    work_prefix = f"{layout.WORK}/{job.fingerprint}/"
    has_receipts = any(path.startswith(work_prefix) and path.endswith(".json") for path in contents.work_files)
    if fingerprints.version and has_receipts:
        return TransientError(f"{error}. Run this again to go on from the finished shards")
    return None


def _other_writer_error(job: Job) -> Error:
    return Error(f"{job.output} was changed by another writer meanwhile, so nothing is committed; run this again")


def _warn_of_repeated_append(job: Job) -> None:
    warnings.warn(f"this input was already appended to {job.output}; nothing was added", stacklevel=3)

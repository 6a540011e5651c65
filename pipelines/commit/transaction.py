"""The steps of writing to an output folder, which every engine takes: prepare, begin, and commit or abort."""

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
from .contents import CLAIM, Contents, list_contents, parse_specs, path_in_split
from .fingerprints import Fingerprints, take_fingerprints


@dataclass(frozen=True)
class Transaction:
    """Picklable, so that a pipeline can commit by itself."""

    job: Job
    before: dict[str, bytes]  # The text of the specs that were there, by split.
    fingerprints: Fingerprints
    created: bool  # The folder was not there.
    committed: bool  # An earlier run of this command was stopped between its commit and the end of its clean-up.
    needed: bool  # False if there is nothing to write, and `commit` will only clean up and report.


def prepare(
    output: Location,
    schema: pa.Schema,
    options: Options,
    *,
    sample: Iterable[pa.RecordBatch] = (),
    files: Sequence[File] | None = None,
) -> Transaction:
    """Checks all that can be checked before any work, and changes nothing. A transform is tried on `sample`."""
    function = transforms.find(options)
    named = options.like
    like = named if named is None or isinstance(named, Spec) else layout.find_spec(locate([named])[0])
    fingerprints = take_fingerprints(files, schema, options, like)
    contents = list_contents(output)
    committed = fingerprints.commit_mark(contents.specs) in contents.work
    modes.check_writable(output, contents, options, own=committed)
    kept = modes.kept(contents.specs, options)
    stored = parse_specs(output, kept)
    modes.require_same_splits(output, stored, options)

    written = transforms.result_schema(function, schema, sample) if function else schema
    holders = {str(output / split if split else output): spec for split, spec in stored.items()}
    likes = {"--like" if named is like else str(named): like} if like else {}
    job = Job(
        output,
        replace(options, like=None, transform=None),
        make_contract(written, options, holders, likes),
        schema,
        function,
        written,
        fingerprints.work(kept),
        modes.first_number(stored),
    )
    done = (
        (committed and fingerprints.version is not None)
        or (options.mode == "ignore" and bool(contents.specs))
        or (options.mode == "append" and modes.is_repeated(stored, [fingerprints.version]))
    )
    if created := not output.exists():
        require_bucket(output)
    return Transaction(job, contents.specs, fingerprints, created, committed, not done)


def begin(transaction: Transaction) -> list[Receipt]:
    """Marks the folder as being written. Returns the receipts of the parts that an earlier run finished."""
    job = transaction.job
    if not transaction.needed:
        return []
    with job.output.translate_errors("write to"):
        make_folder(job.work)
    for split in sorted({*transaction.before, *job.options.splits}):
        publish_bytes(b"", job.work / f"{split}{CLAIM}", job.work)
    # Until the clean-up, a glob for shards may find more than the spec lists.
    remove(job.output, [layout.SUCCESS])
    remove(job.output, [path_in_split(split, layout.SUCCESS) for split in transaction.before if split])
    names = [name for name in job.work.list() if name.endswith(".json")] if transaction.fingerprints.version else []
    if not names:
        return []
    contents = _list_contents(job)

    def read(name: str) -> Receipt | None:
        with suppress(ValueError, KeyError, TypeError):  # Unreadable, so that part is done again.
            receipt = Receipt.from_json((job.work / name).read() or b"", job.contract.spec.plan)
            return None if contents.first_absent(receipt.shards) else receipt
        return None

    return [receipt for receipt in parallel_map(read, names) if receipt]


def commit(
    transaction: Transaction, receipts: Iterable[Receipt], *, rows: int | None = None, once: bool = True
) -> Spec:
    """Commits the shards of a conversion. `rows` is how many rows the input has, if that is known.

    With `once`, an append of records that were appended before adds nothing.
    """
    job, done = transaction.job, sum_receipts(receipts)
    if not transaction.needed:
        return _leave(transaction)
    _check_counts(done, rows)
    stored = parse_specs(job.output, modes.kept(transaction.before, job.options))
    marks = transaction.fingerprints.append_marks(done) if job.options.mode == "append" and once else ()
    if not modes.is_repeated(stored, marks):
        return commit_change(transaction, modes.plan_change(job, stored, done, marks))
    spec = commit_change(transaction, modes.Change(stored, is_empty=True))
    _say_repeated(job)
    return spec


def commit_change(transaction: Transaction, change: modes.Change) -> Spec:
    """Publishes the new specs, and then removes every file of seqrecords that they do not list."""
    job, specs = transaction.job, {split: change.new_spec(split) for split in change.specs}
    texts = transaction.before if change.is_empty else {split: spec.to_json().encode() for split, spec in specs.items()}
    with commit_lock(job.output):
        contents = _list_contents(job)
        if contents.specs not in (transaction.before, texts):  # A commit that is retried finds its own specs there.
            raise _other_writer(job)
        if absent := contents.first_absent(change.added):
            raise TransientError(
                f"{job.output / absent} was written, but is not there. Do all workers see the same {job.output}, and"
                " is this its only writer? Nothing is committed"
            )
        if contents.published != contents.specs:  # The last commit must do without its journal, which ours replaces.
            publish_specs(job.output, contents, contents.specs, job.work)
            contents = _list_contents(job)
        _announce(transaction, contents, texts)
        clean_up(job.output, contents, texts, job.work)
    for split, spec in specs.items():
        if not spec.rows:
            warnings.warn(f"{job.folder_of(split)} is an empty dataset: there were no rows to write", stacklevel=2)
    return _as_one(specs)


def _list_contents(job: Job) -> Contents:
    return list_contents(job.output, job.options.split)


def _check_counts(done: Receipt, rows: int | None) -> None:
    written = sum(shard.rows for _, shard in done.shards)
    if len(set(done.shards)) < len(done.shards):
        raise Error("a shard was reported twice; nothing is committed")
    if rows not in (None, done.rows_read):
        raise Error(f"the input has {rows} rows, but {done.rows_read} were read; nothing is committed")
    if written != done.rows_kept:
        raise Error(f"{done.rows_kept} rows were encoded, but {written} written; nothing is committed")


def _announce(transaction: Transaction, contents: Contents, texts: dict[str, bytes]) -> None:
    """Leaves what a later run needs to finish the commit. Unless one rename can make it, a journal does."""
    job = transaction.job
    with job.output.translate_errors("write to"):
        make_folder(job.work)
    publish_bytes(b"", job.output / transaction.fingerprints.commit_mark(texts), job.work)
    if any(texts) or any(contents.published) or layout.JOURNAL in contents.work or not has_atomic_replace(job.output):
        publish_bytes(layout.write_journal(texts), job.output / layout.JOURNAL, job.work, durable=True)


def _other_writer(job: Job) -> Error:
    return Error(f"{job.output} was changed by another writer meanwhile, so nothing is committed; run this again")


def _say_repeated(job: Job) -> None:
    warnings.warn(f"this input was already appended to {job.output}; nothing was added", stacklevel=3)


def _leave(transaction: Transaction) -> Spec:
    job = transaction.job
    if transaction.committed:
        _remove_uncommitted(transaction)
    elif job.options.mode == "append":
        _say_repeated(job)
    return _as_one(parse_specs(job.output, transaction.before))


def _as_one(specs: Mapping[str, Spec]) -> Spec:
    """Splits share their parse spec, and are returned as one dataset, in the order in which `load` finds them."""
    splits = sorted(specs, key=lambda split: f"{split}/")
    shards = tuple(replace(s, path=path_in_split(split, s.path)) for split in splits for s in specs[split].shards)
    return replace(
        specs[splits[0]], rows=sum(shard.rows for shard in shards), shards=shards, split=None, split_rule=None
    )


def _remove_uncommitted(transaction: Transaction) -> None:
    """Removes all that is not committed, and leaves the folder as the last commit had it."""
    job = transaction.job
    with commit_lock(job.output):
        contents = _list_contents(job)
        clean_up(job.output, contents, contents.specs, job.work)
        if transaction.created:
            remove_if_empty(job.output)


def execute(
    transaction: Transaction,
    write: Callable[[list[Receipt]], list[Receipt]],
    *,
    rows: int | None = None,
    resumable: bool = True,
) -> tuple[Spec, Receipt, Receipt]:
    """Begins, calls `write` with the receipts of an earlier run, and commits those together with the new ones.

    Returns the spec, the sum of all receipts, and the sum of the earlier ones. A transaction whose steps run in
    different processes calls `begin`, `commit` and `abort` itself.
    """
    try:
        earlier = begin(transaction)
        receipts = earlier + write(earlier)
        return commit(transaction, receipts, rows=rows), sum_receipts(receipts), sum_receipts(earlier)
    except BaseException as error:
        if explained := abort(transaction, error if resumable else None):
            raise explained from error.__cause__
        raise


def abort(transaction: Transaction, error: BaseException | None = None) -> Error | None:
    """Removes the work of a failed run, unless the next run can use it. May return a better error to raise.

    `error` is None if the input may give other rows next time, so that no work is worth keeping.
    """
    if error is not None and not isinstance(error, Error):  # Such as Ctrl-C. Workers may still be writing.
        return None
    explained = None
    with suppress(Error):
        explained = _explain(transaction, error) if isinstance(error, TransientError) else None
        if not isinstance(explained, TransientError):
            _remove_uncommitted(transaction)
    return explained


def _explain(transaction: Transaction, error: TransientError) -> Error | None:
    """Returns a TransientError if running again will use the work, and None if there is nothing to add."""
    job, fingerprints = transaction.job, transaction.fingerprints
    contents = _list_contents(job)
    if fingerprints.commit_mark(contents.specs) in contents.work:
        return TransientError(f"{error}. The new data is committed; run this again to clean up")
    if contents.specs != transaction.before:  # Its clean-up took our files away.
        return _other_writer(job)
    receipts = f"{layout.WORK}/{job.fingerprint}/"
    if fingerprints.version and any(path.startswith(receipts) and path.endswith(".json") for path in contents.work):
        return TransientError(f"{error}. Run this again to go on from the finished shards")
    return None

"""The stages in which every engine converts: prepare, begin, and then commit or give up."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from posixpath import basename

import pyarrow as pa

from readers.discovery.splits import split_needs_folder
from readers.storage import committed, layout, log
from readers.storage.delete import is_behind_link
from readers.storage.locations import Location, locate, suppress_damage
from readers.storage.snapshot import FileId, Snapshot, number_after, shards_by_path
from readers.storage.upload import require_bucket
from readers.tfrecord.shards import DamagePolicy, ShardFile, read_shard
from readers.threads import Scope, parallel_map, wait_for_any
from seqcodecs import Error, Spec
from seqcodecs.spec import Shard
from seqrecords.commit import protocol
from seqrecords.commit.changes import Change, End, Lease, Origin, OutdatedError, is_sealed
from seqrecords.commit.cleanup import find_own, find_unknown
from seqrecords.commit.protocol import Committed, Write
from seqrecords.commit.state import State, read_state
from seqrecords.job import code, contract, splits, transforms
from seqrecords.job.job import Job, Receipt, sum_receipts
from seqrecords.job.options import Options, format_flags, without_unselected
from seqrecords.job.renaming import rename_schema
from seqrecords.modes import bad_rows, repeats, rules
from seqrecords.modes.fingerprints import InputFile, command_digest, digest, identify
from seqrecords.modes.rules import APPENDING_MODES, Intent


@dataclass(frozen=True)
class Transaction:
    """The state that each stage passes to the next. It can be pickled, so a pipeline can commit by itself."""

    job: Job
    write: Write
    intent: Intent
    like: Mapping[str, Spec]  # The spec of --like, by what errors call it.
    stored: Mapping[str, str]  # The text of the specs from which the contract was made, by split.
    needs_writing: bool = True  # If False, `commit` only cleans up.
    bad_rows_folder: Location | None = None
    finished: Sequence[Receipt] = ()  # The parts that an earlier run has converted.
    checksums: "Future[dict[InputFile, FileId]] | None" = None  # A driver takes them while the tasks run.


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
    input_shards: Collection[str] | None = None,
    input_splits: Iterable[tuple[str, str]] = (),
) -> Transaction:
    """Checks everything that can be checked before any work is done, and changes nothing.

    `sources` name the input in the history. A transform is called on `sample`, to infer the schema of its results.
    `all_columns` includes those that `schema` leaves out. `input_spec` is the spec of a converted input.
    `input_shards` has the names of its shards. If they are those of the output, it is converted in place.
    `input_splits` has the rule and the name of each split that the input is read from.
    """
    if options.input_split is not None and files is None:
        raise split_needs_folder(", ".join(sources) or "the input")
    options = without_unselected(options, schema.names, all_columns)
    command = f"convert {format_flags(options)}"
    transform = transforms.load_transform(options)
    like = _find_like(options)
    bad_rows_folder = bad_rows.find_folder(output, options, sources)
    state = read_state(output)
    snapshot = state.snapshot
    _check_folder(output, state, options)
    transformed = schema
    if transform:
        transformed = transforms.infer_schema(transform, schema, sample, per_batch=options.per_batch)
    written_schema = rename_schema(transformed, options.rename)
    if options.split:
        added_to = snapshot.parse_specs(output) if options.mode in APPENDING_MODES else {}
        options = splits.with_seed(options, added_to.values(), like.values(), input_splits)

    columns = None if set(options.columns or all_columns) >= set(all_columns) else sorted(options.columns or ())
    recipe = digest(columns, transform and code.identify(transform.call), *sorted(options.rename.items()))
    left_out: set[InputFile] = set()
    if options.mode == "append" and options.append_id is None:
        left_out = set(repeats.find_known(snapshot.ledger, {file: identify(file) for file in files or ()}, recipe))
    new_files = [file for file in files or () if file not in left_out]
    code_version = code.version(options.transform) if files is not None else None
    references = [spec.to_json() for spec in (*like.values(), input_spec) if spec]
    fingerprint = command_digest(files or (), options, code_version, str(schema), *references)
    stopped = _find_stopped_committer(state)
    # A run that was stopped at the very end has left only the empty folder.
    is_last_step_left = output.is_local and state.has_work and not state.leases
    follows_commit = snapshot.fingerprint == fingerprint and bool(stopped or is_last_step_left)
    if snapshot.specs and options.mode == "error" and not follows_commit:
        raise rules.dataset_exists_error(output)
    is_done = (
        (follows_commit and code_version is not None)
        or (options.mode == "ignore" and bool(snapshot.specs))
        or options.append_id in snapshot.ledger.append_ids
        or (bool(left_out) and not new_files)
    )

    # An append that was done is no error, even if its rows would not fit the spec any more.
    stored = {} if is_done and options.mode == "append" else _stored_specs(output, snapshot, options)
    own_specs = snapshot.parse_specs(output) if input_shards and options.mode == "overwrite" else {}
    is_in_place = bool(own_specs) and set(input_shards or ()) == set(map(basename, shards_by_path(own_specs)))
    if not is_in_place and any(file.location.relative_to(output) for file in new_files):
        raise OutdatedError(f"another write has changed {output} meanwhile; run this again")
    changes_own_rows = is_in_place and (transform is not None or files is None or bool(options.rename))
    if changes_own_rows and stopped and stopped.command == command:
        raise Error(
            f"an earlier run has committed this conversion of {output} in place, and a second would change the rows"
            " again. To finish the first, run `seqrecords clean`"
        )
    if is_in_place:
        options = contract.inherit_layout(options, next(iter(own_specs.values())), written_schema)
    options = contract.inherit_compression(options, (own_specs if is_in_place else stored).values())
    job_contract = contract.make_contract(written_schema, options, stored, like, input_spec)

    contract_digest = digest(
        job_contract.spec.to_json(), options.compression, [file.location.path for file in new_files]
    )
    lease = protocol.new_lease(command, fingerprint, options.splits, contract_digest)
    has_id = options.append_id is not None
    write = Write(
        output,
        lease,
        Origin(tuple(sources), options.note, options.keep),
        state,
        takes_over=code_version is not None,
        is_idempotent=has_id,
        may_be_repeated=(options.mode != "append" or files is not None or has_id) and not changes_own_rows,
        creates_output=output.is_local and not output.exists(),
    )
    job_options = replace(options, like=None, transform=None)
    job = Job(output, job_options, job_contract, schema, transform, transformed, written_schema, lease.id)
    file_ids = {} if is_done or is_in_place else {file: identify(file) for file in new_files}
    intent = Intent(file_ids, left_out, sources, recipe, snapshot.version if is_in_place else None, follows_commit)
    return Transaction(job, write, intent, like, snapshot.specs, not is_done, bad_rows_folder)


@contextmanager
def begun(transaction: Transaction) -> Iterator[Transaction]:
    """Begins the transaction, and gives up if the block fails."""
    scope = Scope()
    checksums = scope.submit(partial(repeats.add_checksums, transaction.intent.files))
    try:
        with protocol.under_lease(transaction.write, resumable=transaction.write.takes_over) as write:
            job = replace(transaction.job, bad_row_counts=[] if transaction.job.options.engine == "local" else None)
            yield _name_shards(replace(transaction, job=job, write=write, checksums=checksums))
    finally:
        scope.cancelled = True


def begin_without_driver(transaction: Transaction) -> Transaction:
    """Begins a transaction whose stages run in different processes, so that nobody can renew its lease."""
    lease = transaction.write.lease
    lease = protocol.new_lease(lease.command, lease.fingerprint, lease.splits, lease.contract)  # It may be a retry.
    write = replace(transaction.write, lease=lease, has_driver=False)
    with protocol.under_lease(write, resumable=False) as write:
        return _name_shards(replace(transaction, write=write, job=replace(transaction.job, write_id=lease.id)))


def commit(transaction: Transaction, receipts: Iterable[Receipt], *, rows: int | None = None) -> Committed:
    """Commits the shards of a conversion. `rows` is the number of input rows, if it is known."""
    job, write = transaction.job, transaction.write
    if not transaction.needs_writing:
        return protocol.commit(write, None, {})
    total = sum_receipts(receipts)
    _check_counts(total, rows)
    if not (job.options.mode in APPENDING_MODES and transaction.stored):  # A dataset that exists keeps its seed.
        splits.require_shares(job.options, total.key_bins)
    if transaction.checksums:
        wait_for_any([transaction.checksums])
    files = transaction.checksums.result() if transaction.checksums else repeats.add_checksums(transaction.intent.files)
    intent = replace(transaction.intent, files=files)
    are_intact = cache(partial(_are_intact, job))

    def plan(snapshot: Snapshot) -> Change:
        spec = job.contract.final_spec(total.profile)
        if job.options.mode in APPENDING_MODES and snapshot.specs not in ({}, transaction.stored):
            stored = _stored_specs(job.output, snapshot, job.options)
            options = replace(job.options, transform=job.transform)
            spec = contract.rebase(spec, total.profile, job.written_schema, options, stored, transaction.like)
        change = rules.plan_change(snapshot, job, intent, total, spec, lambda old: are_intact(tuple(old)))
        return replace(change, bad_rows=total.bad_rows)

    written = {layout.path_in_split(split, shard.path): shard for split, shard in total.shards}
    has_strays = job.options.engine != "local" or not write.has_driver  # Tasks are retried.
    replaces_all = job.options.mode in ("error", "overwrite") and intent.read_version is None
    with bad_rows.published(job, transaction.bad_rows_folder, total, replaces_all=replaces_all):
        result = protocol.commit(write, plan, written, has_strays=has_strays)
    for split, spec in result.specs.items():
        if not spec.rows:
            cause = "there were no rows to write"
            if split and total.rows_kept:
                cause = "none of the keys went to it. Another --split-seed divides them differently"
            warnings.warn(f"{job.folder_of(split)} is an empty dataset: {cause}", stacklevel=2)
    return result


def finish_without_writing(transaction: Transaction) -> Committed:
    """Cleans up for a transaction that needs no writing. --mode ignore does that only after its own commit."""
    if transaction.job.options.mode == "ignore" and not transaction.intent.follows_commit:
        return Committed(transaction.write.state.snapshot.parse_specs(transaction.job.output))
    return protocol.keep_house(transaction.write)


def _find_stopped_committer(state: State) -> Lease | None:
    """Returns the lease of the command that made the newest version, if that has not finished its clean-up."""
    snapshot = state.snapshot
    leases = (lease for lease in state.leases if snapshot.ended.get(lease.id) == End.COMMITTED)
    return next((lease for lease in leases if lease.fingerprint == snapshot.fingerprint), None)


def _check_folder(output: Location, state: State, options: Options) -> None:
    """Checks that the folder holds nothing that the write could harm."""
    specs = state.snapshot.specs
    if "" in specs and not state.snapshot.number:
        parent = None
        with suppress(Error):  # An overwrite may replace a damaged spec.
            parent = committed.find_split_parent(output, Spec.from_json(specs[""]))
        if parent and log.read_newest(parent):
            raise Error(f"{output} is one split, and all splits change together; name {parent} instead")
    if specs and options.mode != "overwrite":
        return
    listing = output.list()
    if listing:
        state = read_state(output, state.snapshot)  # It must know each write whose files are in the listing.
    elif output.info().is_file:
        raise Error(f"the output {output} is a file, not a folder")
    else:
        require_bucket(output)
    if unknown := find_unknown(state, listing):
        raise Error(f"{output} holds files that seqrecords did not write, such as {unknown[0]}; choose another folder")
    for split in sorted(specs.keys() - {"", *options.splits}):
        if is_behind_link(output, f"{split}/{layout.SPEC}"):  # Its old rows would load with the new ones.
            raise Error(
                f"the split {output / split} is a link, so an overwrite cannot remove it; remove the link first"
            )
    shards = sorted(path for path in find_own(state, listing) if layout.SHARD.fullmatch(basename(path)))
    if shards and state.snapshot == Snapshot() and not state.has_work and options.mode != "overwrite":
        raise Error(
            f"{output} holds shards, such as {shards[0]}, but no {layout.SPEC}; choose another folder, or --mode"
            " overwrite to remove them"
        )


def _stored_specs(output: Location, snapshot: Snapshot, options: Options) -> dict[str, Spec]:
    """Returns the specs that the conversion adds to, by folder, if it divides its rows into splits as they did."""
    stored = snapshot.parse_specs(output) if options.mode in APPENDING_MODES else {}
    if stored and set(stored) != set(options.splits):
        if "" in stored:
            raise Error(f"{output} has no splits; leave out --split to add to it")
        raise Error(f"{output} has the splits {', '.join(stored)}; give the same --split to add to it")
    for spec in stored.values():
        if spec.split_rule not in (None, options.split_rule):
            raise Error(f"{output} was written with {spec.split_rule}; give the same to add to it")
    return {str(output / split): spec for split, spec in stored.items()}


def _find_like(options: Options) -> dict[str, Spec]:
    if options.like is None or isinstance(options.like, Spec):
        return {"--like": options.like} if options.like else {}
    (location,) = locate([options.like], retry_seconds=options.retry_seconds)
    return {str(location): committed.find_spec(location)}


def _name_shards(transaction: Transaction) -> Transaction:
    """Finds the finished parts, and chooses names for the new shards that no other write has used or will use."""
    job, write = transaction.job, transaction.write
    snapshot = write.state.snapshot
    first = snapshot.next_shard
    with suppress(Error):  # An overwrite may replace a damaged spec.
        first = max(first, number_after(shards_by_path(snapshot.parse_specs(job.output))))
    receipts = parallel_map(
        partial(_read_receipt, job, snapshot), protocol.find_receipts(write) if write.taken_over else []
    )
    finished = list({receipt.number: receipt for receipt in receipts if receipt}.values())
    is_aligned = all(number_after([shard.path]) == first + r.number + 1 for r in finished for _, shard in r.shards)
    job = replace(job, first_shard_number=first, shard_suffix="" if write.is_alone and is_aligned else write.lease.id)
    return replace(transaction, job=job, finished=finished)


def _read_receipt(job: Job, snapshot: Snapshot, file: Location) -> Receipt | None:
    """Returns None if the receipt or one of its shards is damaged or gone. That part is then converted again."""
    with suppress(ValueError, KeyError, TypeError):
        receipt = Receipt.from_json(file.read() or b"", job.contract.spec.plan)
        for split, shard in receipt.shards:
            if is_sealed(snapshot, shard.path) or (job.folder_of(split) / shard.path).info().size != shard.bytes:
                return None
        if not bad_rows.are_stored(job, receipt):
            return None
        # A local shard was not synced, so after a power cut it may have its size but not its bytes.
        return receipt if not job.output.is_local or _are_intact(job, receipt.shards) else None
    return None


def _are_intact(job: Job, shards: Iterable[tuple[str, Shard]]) -> bool:
    """Reads the shards, which are given with their splits. Returns False if one is missing or damaged."""
    with suppress_damage():
        for split, shard in shards:
            for _ in read_shard(ShardFile(job.folder_of(split) / shard.path, shard.bytes, shard.rows), DamagePolicy()):
                pass
        return True
    return False


def _check_counts(total: Receipt, input_rows: int | None) -> None:
    """Checks that the engine did not lose or repeat any rows."""
    rows_written = sum(shard.rows for _, shard in total.shards)
    if len(set(total.shards)) < len(total.shards):
        raise Error("a shard was reported twice; nothing is committed")
    if input_rows not in (None, total.rows_read):
        raise Error(f"the input has {input_rows} rows, but {total.rows_read} were read; nothing is committed")
    if rows_written != total.rows_kept:
        raise Error(f"{total.rows_kept} rows were encoded, but {rows_written} written; nothing is committed")

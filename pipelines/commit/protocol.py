"""The steps by which every command changes an output folder: mark it as unfinished, and then commit or roll back.

A commit is the writing of one file: the spec, or the journal if that cannot be replaced atomically or there are several
specs. Nothing is deleted until that file has been read back, and every message about the commit says what was read.
"""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from readers.storage import layout
from readers.storage.delete import remove, remove_if_empty
from readers.storage.locations import Location
from readers.storage.upload import commit_lock, make_folder, publish_bytes, sync
from seqcodecs import Error, Spec
from seqcodecs.errors import TransientError
from seqcodecs.spec import Shard

from .cleanup import clean_up, index_path, publish_history, publish_specs
from .contents import CLAIM_SUFFIX, Contents, list_contents, parse_specs, path_in_split, shard_paths
from .history import History, Origin, digest_specs
from .widening import remember_widening

NOTHING_COMMITTED = "Nothing is committed"


class CommitError(TransientError):
    """A failure during or after a commit. Its message already says what is known about the commit."""


@dataclass(frozen=True)
class Write:
    """One command's change of an output folder. It can be pickled, so its steps may run in different processes."""

    output: Location
    work: Location
    specs_before: Mapping[str, bytes]  # The text of each spec that the command found, by split.
    splits: Sequence[str]  # The splits that it writes. Without splits, the only name is "".
    origin: Origin
    creates_output: bool = False  # The output folder did not exist.
    may_be_repeated: bool = True  # Running the command again after its commit changes nothing.
    # Two runs of one command have the same work folder, so only this tells whose commit the history describes.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Change:
    """What a commit does to the datasets in a folder. A dataset that is not in `specs` is removed completely."""

    specs: Mapping[str, Spec] | None = None  # The new spec of each split. With None, the spec files stay as they are.
    added: Sequence[tuple[str, Shard]] = ()  # Pairs of split and shard.
    rows_added: int = 0
    records: str = ""  # A digest of the added records.


def mark_unfinished(write: Write) -> None:
    """Claims the folders of the splits, and removes the _SUCCESS files. Call it before the first shard is written."""
    make_folder(write.work, write.output)
    claims = [f"{split}{CLAIM_SUFFIX}" for split in sorted({*write.specs_before, *write.splits})]
    # _SUCCESS promises that a glob for shards finds only committed ones, which is not true until the clean-up.
    success_paths = {path_in_split(split, layout.SUCCESS) for split in ("", *write.specs_before)}
    write.output.run_together(
        *(partial(publish_bytes, b"", write.work / claim, write.work) for claim in claims),
        partial(remove, write.output, success_paths),
    )


def commit_change(write: Write, change: Change) -> dict[str, Spec]:
    """Commits the change, and cleans up. Returns the spec of each split."""
    output = write.output
    if change.specs is None:
        spec_texts = dict(write.specs_before)
    else:
        spec_texts = {split: spec.to_json().encode() for split, spec in change.specs.items()}
    specs = dict(change.specs or parse_specs(output, spec_texts))

    with commit_lock(output):
        contents = list_contents(output, write.splits)
        # A commit that is retried may find its own new specs.
        if contents.specs not in (write.specs_before, spec_texts):
            raise _other_writer_error(output)
        if missing_shard := contents.first_missing_shard(change.added):
            raise TransientError(
                f"{output / missing_shard} was written, but is not there. Do all workers see the same {output}, and is"
                " this its only writer?"
            )
        history = _next_history(write, change, contents, specs, spec_texts)
        contents = _publish_previous_commit(write, contents)
        if history != contents.history:
            publish_bytes(history.to_json(), output / layout.PENDING_HISTORY, write.work, durable=True)
        # Readers ignore a journal if the output itself has a spec file, and find splits only by their spec files.
        old_splits = contents.published_specs.keys()
        needs_spec_files = "" in old_splits or old_splits != spec_texts.keys()
        needs_removals = bool(old_splits - spec_texts.keys())
        if contents.specs != spec_texts:
            if contents.specs:  # Otherwise a power cut could take the new shards after the old ones were removed.
                added_paths = [path_in_split(split, shard.path) for split, shard in change.added]
                sync(output, [*added_paths, *map(index_path, added_paths), layout.PENDING_HISTORY])
            contents = _commit(write, contents, spec_texts)
        try:
            contents = _publish_specs(write, contents)
        except TransientError as error:
            raise committed_error(write, error, is_visible=not needs_spec_files) from None
        try:
            clean_up(output, replace(contents, history=history), write.work)
        except TransientError as error:
            raise committed_error(write, error, is_visible=not needs_removals) from None
    return specs


def roll_back(write: Write, error: BaseException | None, *, resumable: bool) -> Error | None:
    """Removes the work of a failed run, unless the next run can reuse it. May return a better error to raise.

    `resumable` says that the next run can reuse the receipts in the work folder.
    """
    if isinstance(error, CommitError) or (error is not None and not isinstance(error, Error)):
        return None  # After an exception such as Ctrl-C, workers may still be writing.
    output = write.output.with_brief_retries()  # The store may be the reason for the failure.
    is_transient = isinstance(error, TransientError)
    better_error: Error | None = not_committed(error) if is_transient else None
    with suppress(Error), commit_lock(output):
        contents = list_contents(output, write.splits)
        if is_transient and contents.specs != write.specs_before:
            # Our own commit may have arrived late. Otherwise another writer's clean-up removed the files of this run.
            if contents.history.write_id == write.id:
                better_error = committed_error(write, error, is_visible=contents.specs == contents.published_specs)
            else:
                better_error = _other_writer_error(output)
        elif is_transient and resumable and contents.receipt_names(write.work):
            return not_committed(error, "; run this again to go on from the finished shards")
        if output.is_local or not contents.has_unconfirmed_commit:  # That commit may still arrive, and need its shards.
            clean_up(output, contents, replace(write.work, store=output.store))
            if write.creates_output:
                remove_if_empty(output)
    return better_error


def not_committed(error: BaseException | None, advice: str = "") -> TransientError:
    """Returns the error for a failure of the store before a commit."""
    return TransientError(f"{_as_sentence(error)} {NOTHING_COMMITTED}{advice}")


def combine_splits(specs: Mapping[str, Spec]) -> Spec:
    """Returns one spec for all splits, which share their parse spec. The shards are in the order that `load` uses."""
    splits = sorted(specs, key=lambda split: f"{split}/")
    shards = tuple(
        replace(shard, path=path_in_split(split, shard.path)) for split in splits for shard in specs[split].shards
    )
    return replace(with_shards(specs[splits[0]], shards), split=None, split_rule=None)


def with_shards(spec: Spec, shards: Sequence[Shard]) -> Spec:
    return replace(spec, rows=sum(shard.rows for shard in shards), shards=tuple(shards))


def _next_history(
    write: Write, change: Change, contents: Contents, specs: Mapping[str, Spec], spec_texts: Mapping[str, bytes]
) -> History:
    """Returns the history as it is after the commit. A commit that changes no spec adds no entry."""
    old_specs = {}
    with suppress(Error):  # An overwrite may replace a damaged spec.
        old_specs = parse_specs(write.output, contents.specs)
    old_paths = shard_paths(old_specs) & contents.own_files.keys()
    history = contents.history.with_kept(write.origin, old_paths, shard_paths(specs))
    if contents.specs != spec_texts:
        rows_before, rows = (sum(spec.rows or 0 for spec in by_split.values()) for by_split in (old_specs, specs))
        rows_removed = rows_before + change.rows_added - rows
        history = history.with_entry(write.origin, spec_texts, change.rows_added, rows_removed, rows)
        history = replace(
            remember_widening(history, old_specs, specs),
            fingerprint=write.origin.fingerprint,
            work=write.work.name,
            write_id=write.id,
            records=change.records,
        )
    elif history != contents.history and history.specs != digest_specs(spec_texts):
        history = replace(history, fingerprint="")  # Its last commit is not the one that wrote these specs.
    return history if history == contents.history else replace(history, specs=digest_specs(spec_texts))


def _publish_previous_commit(write: Write, contents: Contents) -> Contents:
    """Publishes what a stopped run left in its journal and its pending history, because this commit replaces both."""
    make_folder(write.work, write.output)
    contents = _publish_specs(write, contents)
    publish_history(write.output, contents, write.work)
    return replace(contents, published_history=contents.history)


def _publish_specs(write: Write, contents: Contents) -> Contents:
    publish_specs(write.output, contents, write.work)
    new_spec_files = {path_in_split(split, layout.SPEC): len(text) for split, text in contents.specs.items()}
    published_specs = contents.published_specs | contents.specs
    return replace(contents, published_specs=published_specs, own_files=contents.own_files | new_spec_files)


def _commit(write: Write, contents: Contents, spec_texts: dict[str, bytes]) -> Contents:
    """Writes the file that is the commit, and reads it back. Returns the contents as they are afterwards."""
    output = write.output
    has_splits = any(split != "" for split in (*spec_texts, *contents.published_specs))
    if has_splits or layout.JOURNAL in contents.work_files or not output.store.replaces_atomically:
        file, text = output / layout.JOURNAL, layout.encode_journal(spec_texts)
        committed = replace(contents, specs=spec_texts)
    else:
        file, text = output / layout.SPEC, spec_texts[""]
        committed = replace(contents, specs=spec_texts, published_specs=spec_texts)

    failure = None
    try:
        publish_bytes(text, file, write.work, durable=True)
    except TransientError as error:  # The store may have written the file, and then lost its reply.
        failure = error
    try:
        stored = (file.with_brief_retries() if failure else file).read()
    except TransientError as error:
        raise CommitError(
            f"{_as_sentence(failure or error)} The commit could not be read back, so {output} has either the old data"
            f" or the new; {'run this again' if write.may_be_repeated else 'see `seqrecords describe --history`'}"
        ) from None
    if stored == text:
        if failure and output.is_local:  # It is written, but may not be on the disk.
            raise committed_error(write, failure, is_visible=file.name == layout.SPEC)
        return committed
    raise failure or TransientError(f"{file} was written, but the store returns other content for it")


def committed_error(write: Write, error: BaseException | None, *, is_visible: bool) -> CommitError:
    """Returns the error for a failure of the store after a commit. `is_visible` says that readers get the new data."""
    advice = "run this again to clean up" if write.may_be_repeated else "the next write cleans up"
    caveat = "" if is_visible else ", but readers may not see it before the clean-up"
    return CommitError(f"{_as_sentence(error)} The new data is committed{caveat}; {advice}")


def _other_writer_error(output: Location) -> Error:
    return Error(f"{output} was changed by another writer meanwhile, so nothing is committed; run this again")


def _as_sentence(error: BaseException | None) -> str:
    text = str(error)
    return text if text.endswith((".", "?")) else f"{text}."

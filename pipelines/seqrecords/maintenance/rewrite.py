"""Opens a stored dataset for a command that changes its shards."""

from readers.storage import committed
from readers.storage.locations import PathLike, locate
from readers.storage.snapshot import short_digest
from seqcodecs import Error, Spec
from seqcodecs.errors import UsageError
from seqrecords.commit.changes import Origin
from seqrecords.commit.protocol import Write, before_writing, new_lease
from seqrecords.commit.state import read_state
from seqrecords.job.conditions import Conditions, parse_conditions
from seqrecords.job.options import Options


def parse_where(where: object) -> Conditions:
    try:
        return parse_conditions(where)
    except ValueError as error:
        raise UsageError(f"where: {error}") from None


def open_write(path: PathLike, command: str, options: Options) -> tuple[Write, dict[str, Spec]]:
    """Returns a write that has not begun, and the spec of each split. The folder may hold only unfinished writes."""
    with before_writing():
        (output,) = locate([path], retry_seconds=options.retry_seconds)
        state = read_state(output)
    specs = state.snapshot.parse_specs(output)
    if not specs and not (command == "clean" and (state.has_work or state.snapshot.number)):
        raise committed.not_a_dataset(output)
    if "" in specs and (parent := committed.find_split_parent(output, specs[""])):
        raise Error(f"{output} is one split, and all splits change together; name {parent} instead")
    origin = Origin(note=options.note, keep_seconds=options.keep)
    lease = new_lease(command, short_digest(command.encode()), list(specs))  # Later snapshots repeat the fingerprint.
    return Write(output, lease, origin, state, is_idempotent=True), specs

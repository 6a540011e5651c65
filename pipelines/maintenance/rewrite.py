"""Opens a stored dataset, and commits a change of its shards."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace

from readers.storage import layout
from readers.storage.locations import PathLike, locate
from seqcodecs import Error, Spec

from ..commit.contents import find_split_parent, list_contents, parse_specs
from ..commit.history import Origin
from ..commit.protocol import Change, Write, commit_change, mark_unfinished, roll_back
from ..commit.transaction import before_writing
from ..job.options import Options


@dataclass(frozen=True)
class Rewrite:
    """A dataset, or a folder of splits, that is about to change."""

    write: Write
    specs: dict[str, Spec]  # By split.
    is_clean: bool  # No earlier run has left work to finish.

    def commit(self, command: str, make_change: Callable[[], Change] | None) -> dict[str, Spec]:
        """Commits the result of `make_change`, which may write shards. With None, only cleans up if that is needed."""
        write = replace(self.write, origin=replace(self.write.origin, command=command))
        if make_change is None and self.is_clean:
            return self.specs
        try:
            mark_unfinished(write)
            return commit_change(write, make_change() if make_change else Change())
        except BaseException as error:
            if better_error := roll_back(write, error, resumable=False):
                raise better_error from None
            raise


def open_rewrite(path: PathLike, options: Options) -> Rewrite:
    with before_writing():
        (output,) = locate([path], retry_seconds=options.retry_seconds)
        contents = list_contents(output)
    specs = parse_specs(output, contents.specs)
    if not specs:
        raise Error(f"{output} is not the folder of a converted dataset: it has no {layout.SPEC}, and no splits")
    if "" in specs and (parent := find_split_parent(output, specs[""])):
        raise Error(f"{output} is one split, and all splits change together; name {parent} instead")
    origin = Origin("", note=options.note, keep_seconds=options.keep)
    work = output / layout.WORK / uuid.uuid4().hex[:24]
    is_clean = (
        contents.work_folders is None
        and layout.SUCCESS in contents.own_files
        and contents.history.with_kept(origin, (), ()) == contents.history
    )
    return Rewrite(Write(output, work, contents.specs, list(specs), origin), specs, is_clean)

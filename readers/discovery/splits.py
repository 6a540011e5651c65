"""Recognizes splits by the names of folders and files, and chooses among them.

Splits count only below a folder that the user named. Several that are named in a list or a glob are the user's choice.
"""

import operator
import re
from collections import Counter
from collections.abc import Container, Iterable
from functools import reduce
from posixpath import splitext
from typing import NamedTuple

from readers.discovery.commits import CHOOSE_FILES
from readers.discovery.datasets import StoredDataset
from readers.storage import layout
from readers.storage.listing import File
from readers.storage.locations import Location
from seqcodecs import Error
from seqcodecs.errors import UsageError

# The usual names of splits, each with its purpose.
PURPOSES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation", "holdout"), "eval"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(PURPOSES)})(?:set|data)?(?![a-z])", re.IGNORECASE)
_HUB_FILE = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")
_TFX_FOLDER = re.compile(r"Split-(.+)")


class _Split(NamedTuple):
    name: str
    purpose: str | None  # None if the name does not say that it is a split.
    folder: Location  # The folder that has the splits.
    is_plain_folder: bool = False


class _Clues(NamedTuple):
    """All that the path of a file says about its split."""

    folder: str
    depth: int  # The number of folders between the file and the one that the user named.
    words: tuple[str, ...]  # The usual names of splits in the file's name.
    hub_name: str | None  # The x of x-00000-of-00001.


class MixedSplits(NamedTuple):
    """The splits of a source, if the user did not ask for several. Their rows may be looked at, but not trained on."""

    folder: Location
    names: list[str]
    key: str = ""  # If the splits are folders such as split=train, the column that tells their rows apart.

    def refuse(self, kept_columns: Container[str] | None = ()) -> None:
        """Raises, unless the caller is a conversion that keeps the key. None stands for all columns."""
        if not self.key or (kept_columns is not None and self.key not in kept_columns):
            raise UsageError(layout.ask_for_split(self.folder, self.names))

    def is_chosen_by(self, expression: object) -> bool:
        """Returns whether a pyarrow expression names the key. Its user has then chosen among the splits."""
        if not self.key or expression is None:
            return False
        without_strings = re.sub(r'"(?:\\.|[^"\\])*"', "", str(expression))
        return bool(re.search(rf"(?<!\w){re.escape(self.key)}(?!\w)", without_strings))


def split_needs_folder(source: object) -> Error:
    return UsageError(f"{source} has no splits; split= and --input-split need a folder that has some")


def select_datasets(datasets: list[StoredDataset], split: str | None) -> tuple[list[StoredDataset], MixedSplits | None]:
    """Returns the datasets of `split`, and without one the splits that are mixed."""
    if split is None:
        splits = (_split_of_dataset(dataset) for dataset in datasets if dataset.shards)
        return datasets, _find_mixed(splits)
    by_parent: dict[Location, list[str]] = {}
    for dataset in datasets:
        by_parent.setdefault(dataset.folder.parent, []).append(dataset.folder.name)
    chosen = set()
    for parent, names in by_parent.items():
        if len(names) == 1 and split not in (*names, layout.ALL_SPLITS):
            raise UsageError(f"{parent / names[0]} is one dataset, and not the split {split!r}")
        chosen |= {parent / name for name in layout.choose_splits(parent, names, split)}
    return [dataset for dataset in datasets if dataset.folder in chosen], None


def select_files(files: list[File], split: str | None) -> tuple[list[File], MixedSplits | None]:
    """Returns the files of `split`, and without one the splits that are mixed. Some kinds are refused at once."""
    by_file = list(zip(files, _split_files(files), strict=True))
    if split is None:
        splits = [found for file, found in by_file if found and file.path_in_folder and file.size]
        mixed = _find_mixed(splits)
        # Like converted splits, folders such as train/ and eval/ may be looked at together.
        if mixed and not all(found.is_plain_folder for found in splits if found.purpose):
            mixed.refuse()
        return files, mixed
    splits = [found for _, found in by_file if found]
    names = list(dict.fromkeys(found.name for found in splits))
    if split == layout.ALL_SPLITS and split not in names:
        return files, None
    if not names:
        raise split_needs_folder(files[0].location)
    layout.choose_splits(splits[0].folder, names, split)
    chosen = [file for file, found in by_file if found and found.name == split]
    extensions = {splitext(file.location.name)[1] for file in chosen}
    for file, found in by_file:
        if file.size and not found and splitext(file.location.name)[1] in extensions:
            raise Error(f"the name of {file.location} does not say whether it is in the split {split}; {CHOOSE_FILES}")
    return chosen, None


def _find_mixed(candidates: Iterable[_Split | None]) -> MixedSplits | None:
    splits = {found.name: found for found in candidates if found}
    certain = [found for found in splits.values() if found.purpose]
    # train_2025 and train_2026 are not held out from each other.
    if not certain or len({found.purpose or found.name for found in splits.values()}) < 2:
        return None
    return MixedSplits(certain[0].folder, list(splits))


def _split_of_dataset(dataset: StoredDataset) -> _Split | None:
    if not dataset.is_below_source:
        return None
    if dataset.spec.split:
        return _Split(dataset.folder.name, dataset.spec.split, dataset.folder.parent)
    return _split_of_folder(dataset.folder)


def _split_files(files: list[File]) -> list[_Split | None]:
    """Returns the split of each file. Thousands of files have only a few different clues."""
    clues = list(map(_read_clues, files))
    locations = {clue: file.location for clue, file in zip(clues, files, strict=True)}
    # In ab_test_train beside ab_test_eval, the word that all names have says nothing.
    words = (Counter(clue.words) for clue in locations if clue.words)
    common = reduce(operator.and_, words, next(words, Counter()))
    splits = {clue: _split_of_file(location.parent, clue, common) for clue, location in locations.items()}
    if len({found.name for found in splits.values() if found}) == 1:  # Nor does the folder of dev/train and dev/test.
        by_name = {clue: _split_of_file(locations[clue].parent, clue._replace(depth=0), common) for clue in splits}
        splits = by_name if _find_mixed(by_name.values()) else splits
    return [splits[clue] for clue in clues]


def _read_clues(file: File) -> _Clues:
    folder, _, name = file.location.path.rpartition("/")
    hub_file = _HUB_FILE.fullmatch(name)
    return _Clues(folder, file.path_in_folder.count("/"), _words_of(name), hub_file[1] if hub_file else None)


def _words_of(name: str) -> tuple[str, ...]:
    return tuple(map(str.lower, _WORD.findall(name)))


def _split_of_file(parent: Location, clues: _Clues, common_words: Counter[str]) -> _Split | None:
    """A folder such as train/ goes before the name of the file, and that before a folder such as test_run/."""
    folder, of_folders = parent, []
    for _ in range(clues.depth):
        if found := _split_of_folder(folder):
            if not found.is_plain_folder or found.name.lower() in PURPOSES:
                return found
            of_folders.append(found)
        folder = folder.parent
    if clues.words:
        word = next(iter(Counter(clues.words) - common_words), clues.words[0])
        return _Split(clues.hub_name or word, PURPOSES[word], parent)
    if of_folders:
        return of_folders[0]
    return _Split(clues.hub_name, None, parent) if clues.hub_name else None


def _split_of_folder(folder: Location) -> _Split | None:
    if match := _TFX_FOLDER.fullmatch(folder.name):
        return _Split(match[1], match[1], folder.parent)
    purposes = set() if "=" in folder.name else {PURPOSES[word] for word in _words_of(folder.name)}
    return _Split(folder.name, " ".join(sorted(purposes)), folder.parent, is_plain_folder=True) if purposes else None

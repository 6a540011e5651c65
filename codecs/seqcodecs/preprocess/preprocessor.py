"""The preprocessor: vocabularies and scaling figures, which are the same in training and in serving."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from seqcodecs.errors import Error
from seqcodecs.preprocess import file
from seqcodecs.preprocess.figures import FIRST_ID, Scaling, Vocabulary


@dataclass(frozen=True, repr=False)
class Preprocessor:
    """Vocabularies and scaling figures. `seqrecords.fit_preprocessor` and `from_json` make one.

    Its public parts are `vocabulary`, `size`, `mean`, `std`, `to_json` and `from_json`.
    """

    # A leaf is in at most one vocabulary or scaling.
    vocabularies: tuple[Vocabulary, ...] = ()
    scalings: tuple[Scaling, ...] = ()

    def __repr__(self) -> str:
        parts = [f"{','.join(each.leaves)}: {len(each.values):,} values" for each in self.vocabularies]
        parts += [f"{each.leaf}: standardized" for each in self.scalings]
        return f"<Preprocessor of {'; '.join(parts) or 'nothing'}>"

    def vocabulary(self, name: str) -> list[str] | list[bytes] | list[int]:
        """Returns a new list of the values that have the ids 2, 3, and so on."""
        vocabulary = self._vocabulary_of(name)
        values = vocabulary.values.to_numpy(zero_copy_only=False).tolist()
        if vocabulary.kind == "string":
            return [value.decode(errors="surrogateescape") for value in values]
        return values

    def size(self, name: str) -> int:
        """Returns the number of ids, including 0 and 1. An embedding needs that many rows."""
        return FIRST_ID + len(self._vocabulary_of(name).values)

    def mean(self, name: str) -> float | npt.NDArray[np.float64]:
        """Returns the mean. If the innermost lists have a fixed length, it is an array with one for each position."""
        scaling = self._scaling_of(name)
        return scaling.means[0] if scaling.width is None else np.array(scaling.means)

    def std(self, name: str) -> float | npt.NDArray[np.float64]:
        """Returns the population's standard deviation, or 1 where that is 0. It has the same shape as the mean."""
        scaling = self._scaling_of(name)
        return scaling.deviations[0] if scaling.width is None else np.array(scaling.deviations)

    def to_json(self) -> str:
        """Returns the text of the preprocessor's file."""
        return file.write(self.vocabularies, self.scalings)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Preprocessor":
        """Parses the text that `to_json` wrote. Nothing in the text is executed."""
        return cls(*file.read(text))

    def _vocabulary_of(self, name: str) -> Vocabulary:
        for vocabulary in self.vocabularies:
            if name in vocabulary.leaves:
                return vocabulary
        names = ", ".join(leaf for vocabulary in self.vocabularies for leaf in vocabulary.leaves)
        raise Error(f"the preprocessor has no vocabulary for {name!r}; it has one for: {names or 'no column'}")

    def _scaling_of(self, name: str) -> Scaling:
        for scaling in self.scalings:
            if name == scaling.leaf:
                return scaling
        names = ", ".join(scaling.leaf for scaling in self.scalings)
        raise Error(f"the preprocessor does not standardize {name!r}; it standardizes: {names or 'no column'}")

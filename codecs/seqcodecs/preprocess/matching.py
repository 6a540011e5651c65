"""Checks a preprocessor against a spec, and finds what it does to each leaf."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from seqcodecs.errors import Error, UsageError
from seqcodecs.plan import Node, Type
from seqcodecs.preprocess.figures import Scaling, Vocabulary
from seqcodecs.preprocess.preprocessor import Preprocessor
from seqcodecs.schema.arrow_types import format_type, no_such_column
from seqcodecs.schema.schemas import may_refer_to
from seqcodecs.spec import Spec

Transform = Vocabulary | Scaling

RESULT_DTYPES: dict[type[Transform], np.dtype[Any]] = {Vocabulary: np.dtype(np.int64), Scaling: np.dtype(np.float32)}


def match(preprocessor: Preprocessor | None, spec: Spec, chosen: Sequence[str] | None) -> dict[str, Transform]:
    """Returns the transform of each leaf that has one, by the leaf's name.

    `chosen` is the user's `columns`. A leaf that these leave out may be missing from the spec.
    """
    if preprocessor is None:
        return {}
    if not isinstance(preprocessor, Preprocessor):
        raise UsageError(
            f"preprocess is a seqrecords.Preprocessor, not a {type(preprocessor).__name__}; Preprocessor.from_json"
            " makes one from the text of its file"
        )
    transforms: dict[str, Transform] = {leaf: each for each in preprocessor.vocabularies for leaf in each.leaves}
    transforms |= {scaling.leaf: scaling for scaling in preprocessor.scalings}
    present = {name: transform for name, transform in transforms.items() if name in spec.plan.by_name}
    for name in transforms:
        if name in present:
            _check(spec, spec.plan.nodes_named(name)[-1], present[name])
        elif not present:
            raise Error(f"the data has none of the preprocessor's columns: {no_such_column(name, spec.schema)}")
        elif chosen is None or any(may_refer_to(name, column) for column in chosen):
            raise Error(
                f"the preprocessor needs a column that the data lacks: {no_such_column(name, spec.schema)}. To do"
                " without it, choose the other columns with columns="
            )
    return present


def has_other_sign(vocabulary: Vocabulary, leaf: Node) -> bool:
    """Returns whether only one of the two is uint64. Then an integer whose top bit is set cannot be in both."""
    return (vocabulary.kind == "uint64") != (leaf.dtype == np.uint64)


def means_of(scaling: Scaling) -> list[float]:
    """Returns the means with 0 in place of a denormal. TensorFlow takes those for 0, so every decoder must."""
    return [mean if abs(mean) >= np.finfo(np.float64).tiny else 0.0 for mean in scaling.means]


def wrong_width(width: int) -> str:
    return f"a list does not have the {width} elements for which the preprocessor has figures"


def _check(spec: Spec, node: Node, transform: Transform) -> None:
    if isinstance(transform, Vocabulary):
        is_text = transform.kind in ("string", "binary")
        fitted = f"a vocabulary of {'strings' if is_text else 'integers'}"
        fits = node.type is Type.BYTES if is_text else pa.types.is_integer(node.arrow)
    else:
        fitted = f"figures for {transform.type}"
        fits = _family(transform.type) == _family(str(node.arrow))
    if not fits:
        raise Error(
            f"column {node.name} has the type {format_type(node.arrow)}, and the preprocessor has {fitted} there;"
            " cast the column, or analyze this data"
        )
    width = spec.shape(node)[-1] if node.depth else None
    if node.depth and spec.plan.nodes[node.lists[-1]].id in spec.profile.nulls:
        return  # The spec cannot give the length of lists that may be null, so each batch is checked.
    if isinstance(transform, Scaling) and transform.width not in (None, width):
        found = f"lists of length {width}" if width else "lists of varying length" if node.depth else "no lists"
        raise Error(
            f"column {node.name} has {found}, and the preprocessor has figures for the width {transform.width} there;"
            " give the innermost lists that length, or analyze this data"
        )


def _family(type_name: str) -> str:
    """Returns one name for types that differ only in their size, as they do after `--doubles float32` or an append."""
    if type_name.startswith(("int", "uint")):
        return "integer"
    return "float" if type_name.startswith(("halffloat", "float", "double", "decimal")) else type_name

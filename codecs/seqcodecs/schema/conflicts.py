"""Finds schemas whose types could be merged, but whose columns would then mean something else."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations

import pyarrow as pa

from seqcodecs.errors import Error
from seqcodecs.schema.arrow_types import children, is_list, named_children, plain
from seqcodecs.schema.schemas import is_selected


class NameCaseError(Error):
    """Two sources spell a name in different case. As two columns, each would be null in the other's rows."""

    names: tuple[str, ...] = ()


def refuse_conflicts(schemas: Iterable[tuple[str, pa.Schema]], columns: Sequence[str] | None = None) -> None:
    """Checks the schemas of sources that are read as one table. Each comes after the name of its source.

    With `columns`, only those are checked. The schemas must still have the other columns too.
    """
    sources = list(schemas)
    if len(sources) < 2:
        return
    names: dict[str, set[str]] = {}
    tensors: dict[str, tuple[str, str]] = {}  # The first shape that was seen for each name, and its source.
    for source, schema in sources:
        for name, field in chain.from_iterable(map(_walk, schema)):
            names.setdefault(source, set()).add(name)
            if (shape := _tensor_shape(field)) and is_selected(name, columns):
                first_shape, first_source = tensors.setdefault(name, (shape, source))
                if shape != first_shape:
                    raise Error(
                        f"column {name} has tensors of {first_shape} in {first_source}, and of {shape} in {source};"
                        " read them separately, or leave the column out"
                    )
    refuse_case_conflicts(names, columns)


def refuse_case_conflicts(names_by_source: Mapping[str, Iterable[str]], columns: Sequence[str] | None = None) -> None:
    """Refuses two names that differ only in case, unless one source has both. Then they are two columns."""
    spellings: dict[str, dict[str, list[str]]] = {}  # For each name without its case: the sources of each spelling.
    for source, names in names_by_source.items():
        for name in names:
            spellings.setdefault(name.casefold(), {}).setdefault(name, []).append(source)
    for key in sorted(key for key, sources in spellings.items() if len(sources) > 1):
        sources = spellings[key]
        for first, second in combinations(sources, 2):
            is_read = is_selected(first, columns) or is_selected(second, columns)
            if is_read and set(sources[first]).isdisjoint(sources[second]):
                error = NameCaseError(
                    f"{sources[first][0]} has {first}, and {sources[second][0]} has {second}; these names differ only"
                    " in case, so give them one spelling, or leave both out"
                )
                error.names = first, second
                raise error


def _walk(field: pa.Field) -> Iterator[tuple[str, pa.Field]]:
    """Yields a column and all its descendants, each after its dotted name."""
    pending = [(field, field.name)]
    while pending:
        field, name = pending.pop()
        yield name, field
        pending += named_children(field, name)


def _tensor_shape(field: pa.Field) -> str | None:
    """Describes the shape that an extension type, such as Ray's, gives to a flat list. It is None for other fields."""
    type_ = field.type
    if not is_list(plain(type_)) or children(children(type_)[0].type):
        return None
    if isinstance(type_, pa.FixedShapeTensorType):
        is_permuted = type_.permutation and type_.permutation != sorted(type_.permutation)
        return f"{type_.shape} with the axes {type_.permutation}" if is_permuted else str(type_.shape)
    if isinstance(type_, pa.ExtensionType):
        parameters = type_.__arrow_ext_serialize__()
    else:  # The library that defines the type is not imported.
        parameters = (field.metadata or {}).get(b"ARROW:extension:metadata", b"")
    return parameters.decode("ascii", "backslashreplace") or None

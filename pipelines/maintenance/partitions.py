"""Drops the partitions of a dataset for which a condition is true."""

import operator
import re
import shlex
import warnings
from collections.abc import Sequence
from datetime import timedelta
from functools import reduce
from posixpath import dirname
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from readers.storage import partitions
from readers.storage.locations import PathLike
from seqcodecs import Error, Spec
from seqcodecs.errors import UsageError
from seqcodecs.schema import arrow_types

from ..commit.protocol import Change, combine_splits, with_shards
from ..job.options import Options, make_options
from ..reporting import pluralize
from .rewrite import open_rewrite

_OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}


def drop_partitions(
    path: PathLike, *, where: Any, keep: timedelta | str | int | None = None, note: str | None = None
) -> Spec:
    """Removes partitions from a dataset, or from all splits in a folder, in one commit. Returns the new spec.

    Args:
        path: The dataset's folder or URL.
        where: A pyarrow expression on the partition keys, or conditions such as "day<2026-01-01" that must all hold.
        keep: From now on, replaced shards stay readable for this long, such as "7d". 0 removes those that are kept.
        note: A text for the dataset's history.
    """
    return drop(path, where, make_options({"keep": keep, "note": note, "quiet": True}))


def drop(path: PathLike, where: Any, options: Options) -> Spec:
    conditions = [where] if isinstance(where, str) else where
    is_text = isinstance(conditions, list | tuple) and conditions and all(isinstance(text, str) for text in conditions)
    if not is_text and not isinstance(where, pc.Expression):
        raise UsageError(f'where is a pyarrow expression, or conditions such as "day<2026-01-01", not {where!r}')
    rewrite = open_rewrite(path, options)
    output = rewrite.write.output
    before = combine_splits(rewrite.specs)
    if not before.partition_by:
        raise Error(f"{output} has no partitions to drop; it was written without --partition-by")
    keys = pa.schema([before.schema.field(name) for name in before.partition_by])
    description = shlex.join(conditions) if is_text else str(where)
    expression = _parse_conditions(conditions, keys) if is_text else where

    folders = sorted({dirname(shard.path) for spec in rewrite.specs.values() for shard in spec.shards})
    values = [partitions.parse(f"{folder}/") for folder in folders]
    dropped = {folders[i] for i in partitions.matching(values, keys, expression)}
    specs = {
        split: with_shards(spec, [shard for shard in spec.shards if dirname(shard.path) not in dropped])
        for split, spec in rewrite.specs.items()
    }
    after = combine_splits(rewrite.commit(f"drop {description}", (lambda: Change(specs)) if dropped else None))
    if not dropped:
        warnings.warn(f"no partition of {output} matches {description}; nothing was dropped", stacklevel=3)
    elif not options.quiet:
        rows = pluralize((before.rows or 0) - (after.rows or 0), "row")
        print(f"Dropped {pluralize(len(dropped), 'partition')} with {rows} from {output}; {after.rows:,} remain.")
    return after


def _parse_conditions(conditions: Sequence[str], keys: pa.Schema) -> pc.Expression:
    return reduce(operator.and_, (_parse_condition(condition, keys) for condition in conditions))


def _parse_condition(condition: str, keys: pa.Schema) -> pc.Expression:
    """Parses a key, an operator and a value. A key and a value may contain any character."""
    names = "|".join(map(re.escape, sorted(keys.names, key=len, reverse=True)))
    match = re.fullmatch(f"({names})({'|'.join(_OPERATORS)})(.*)", condition, re.S)
    if not match:
        raise UsageError(
            f"{condition!r} is not a condition such as {keys.names[0]}=VALUE, without spaces around the operator. The"
            f" partition keys are {', '.join(keys.names)}, and the operators are = != < <= > >="
        )
    name, symbol, text = match.groups()
    compare = _OPERATORS[symbol]
    if text == partitions.NULL and compare in (operator.eq, operator.ne):
        return pc.field(name).is_null() if compare is operator.eq else pc.field(name).is_valid()
    if text == partitions.NULL or _looks_like_a_mistake(symbol, text):
        raise UsageError(
            f"{condition!r} has no valid value after {symbol}. Write each condition as an argument of its own, with no"
            f" quotes around the value. {name}==VALUE takes any value as it is"
        )
    type_ = arrow_types.plain(keys.field(name).type)
    try:
        (value,) = partitions.cast_values([text], pa.string() if type_ == pa.string_view() else type_)
    except pa.ArrowException:
        raise UsageError(
            f"in {condition!r}, {text!r} is not a value of type {arrow_types.format_type(type_)}"
        ) from None
    return compare(pc.field(name), value)


def _looks_like_a_mistake(symbol: str, text: str) -> bool:
    """Detects an empty shell variable, a typo such as =< or !==, quotes, and two conditions in one argument.

    Each would otherwise be compared as text, and could match every partition.
    """
    if symbol == "==":
        return False
    if text.startswith(("<", ">", " ", "'", '"')):
        return True
    return symbol != "=" and (not text or text.endswith(" ") or any(character in text for character in "<>="))

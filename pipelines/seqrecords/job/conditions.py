"""Finds the partitions for which conditions such as day<2026-01-01 hold. `drop` and --replace take them."""

import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from readers.storage import partitions
from readers.storage.partitions import PartitionValues
from seqcodecs.errors import UsageError
from seqcodecs.schema import arrow_types

Conditions: TypeAlias = tuple[str, ...] | pc.Expression

OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_DATE = re.compile(r"[0-9]{4}([-/._T :][0-9]{1,2}){1,5}Z?")  # It may be only a month, or have a time.
_YEAR_LAST = re.compile(r"[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{2,4}")


def parse_conditions(value: Any) -> Conditions:
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        return tuple(texts)
    if not isinstance(value, pc.Expression):
        raise ValueError(f'it is a pyarrow expression, or conditions such as "day<2026-01-01", not {value!r}')
    return value


def select_partitions(where: Conditions, keys: pa.Schema, among: Iterable[PartitionValues]) -> set[PartitionValues]:
    """Returns the partitions for which the expression, or all conditions, hold."""
    among = list(dict.fromkeys(among))
    if isinstance(where, pc.Expression):
        return {among[i] for i in partitions.matching(among, keys, where)}
    return set(among).intersection(*(_select(condition, keys, among) for condition in where))


def format_partition(values: PartitionValues) -> list[str]:
    """Returns the conditions that select one partition. After ==, any text is taken as it is."""
    return [
        f"{key}={partitions.NULL}" if text is None else f"{key}{'=' if text[:1].isalnum() else '=='}{text}"
        for key, text in values
    ]


def _select(condition: str, keys: pa.Schema, among: list[PartitionValues]) -> set[PartitionValues]:
    def matching(expression: pc.Expression) -> set[PartitionValues]:
        return select_partitions(expression, keys, among)

    name, symbol, text = split_condition(condition, keys.names, "partition keys")
    compare, column = OPERATORS[symbol], pc.field(name)
    type_ = arrow_types.plain(keys.field(name).type)
    if text == partitions.NULL:
        equal, selected = column.is_null(), column.is_valid() if symbol == "!=" else column.is_null()
    elif type_ in arrow_types.STRINGS and compare not in (operator.eq, operator.ne):
        texts = {dict(values).get(name) for values in among}
        chosen = compare_texts(condition, compare, [key for key in texts if key is not None], text)
        return {values for values in among if dict(values).get(name) in chosen}
    else:
        value = parse_value(condition, text, pa.string() if type_ == pa.string_view() else type_)
        equal, selected = column == value, compare(column, value)
    if symbol == "!=" and among and not matching(equal):
        raise UsageError(f"{condition!r} would hold for every partition, because none has the {name} {text!r}")
    return matching(selected)


def parse_value(condition: str, text: str, type_: pa.DataType) -> pa.Scalar:
    zone = getattr(type_, "tz", None)
    # A time without an offset is clear only if the column is in UTC.
    for candidate in (type_, pa.timestamp(type_.unit)) if zone in ("UTC", "Etc/UTC", "+00:00") else (type_,):
        with suppress(pa.ArrowException):
            return partitions.cast_values([text], candidate)[0].cast(arrow_types.plain(type_))
    advice = "; give a time with its offset, as in 2025-01-01T00:00+01:00" if zone else ""
    raise UsageError(f"in {condition!r}, {text!r} is not a value of type {arrow_types.format_type(type_)}{advice}")


def split_condition(condition: str, keys: Sequence[str], kind: str) -> tuple[str, str, str]:
    """Returns the key, the operator and the value. A key and a value may contain any character.

    `kind` is what an error calls the keys.
    """
    names = "|".join(map(re.escape, sorted(keys, key=len, reverse=True)))
    match = re.fullmatch(f"({names})({'|'.join(OPERATORS)})(.*)", condition, re.S)
    if not match:
        raise UsageError(
            f"{condition!r} is not a condition such as {keys[0]}=VALUE, without spaces around the operator. The"
            f" {kind} are {', '.join(keys[:30])}, and the operators are = != < <= > >="
        )
    name, symbol, text = match.groups()
    if (text == partitions.NULL and symbol[0] in "<>") or _looks_like_a_mistake(symbol, text):
        raise UsageError(
            f"{condition!r} has no valid value after {symbol}. Write each condition as an argument of its own, with no"
            f" quotes around the value. {name}==VALUE takes any value as it is"
        )
    return name, symbol, text


def _looks_like_a_mistake(symbol: str, text: str) -> bool:
    """Detects an empty shell variable, a typo such as =< or !==, quotes, and two conditions in one argument."""
    if symbol == "==":
        return False
    if text.startswith(("<", ">", " ", "'", '"')):
        return True
    return symbol != "=" and (not text or text.endswith(" ") or any(character in text for character in "<>="))


def compare_texts(condition: str, compare: Callable[[Any, Any], bool], texts: Collection[str], value: str) -> set[str]:
    """Returns the values of a string key for which `<` or its kin holds. Dates and numbers are compared as such."""
    by_kind = {_parse(text)[0]: text for text in sorted(texts, reverse=True)}
    kind, parsed = _parse(value)
    if len(by_kind) > 1 or any(_YEAR_LAST.match(text) for text in texts):
        examples = " and ".join(map(repr, by_kind.values()))
        raise UsageError(f"{condition!r} cannot order keys such as {examples}; name each value with =")
    if by_kind and kind not in by_kind:
        ((other_kind, example),) = by_kind.items()
        raise UsageError(f"in {condition!r}, {value!r} is not {other_kind}, as {example!r} and the other keys are")
    for text in texts if isinstance(parsed, list) else ():
        if compare(text, value) != compare(_parse(text)[1], parsed):
            raise UsageError(
                f"whether {condition!r} holds for {text!r} depends on the case of letters or on the length of numbers;"
                " name each value with ="
            )
    return {text for text in texts if compare(_parse(text)[1], parsed)}


def _parse(text: str) -> tuple[str, Any]:
    """Returns the kind of a text, and a value that sorts as a person would sort that kind."""
    if _NUMBER.fullmatch(text):
        return "a number", Decimal(text)
    pieces = re.split("([0-9]+)", text.casefold())
    if _DATE.fullmatch(text):
        year, month, *rest = map(int, pieces[1::2])
        day, *clock = rest or [1]
        with suppress(ValueError):
            return "a date", (date(year, month, day), [*clock, 0, 0, 0][:3])
    kind = "a code that starts with a digit" if text[:1].isdecimal() else "a text"
    return kind, [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]

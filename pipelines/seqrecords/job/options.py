"""The options of a conversion. Each is declared once here, for the command line, Python, Spark and Beam."""

import argparse
import dataclasses
import difflib
import math
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from readers.storage.locations import parse_retry_seconds
from readers.storage.stores import retry
from readers.udf.function import FORMATS
from seqcodecs import Spec
from seqcodecs.errors import UsageError, as_names, require_int
from seqcodecs.schema.leaf_types import LeafTypes, format_types, parse_types
from seqcodecs.schema.schemas import may_refer_to
from seqrecords.job.conditions import Conditions, parse_conditions

# ruff: noqa: RUF009 (ruff cannot see that `_option` and `_setting` return a dataclass field)

MODES = ("error", "overwrite", "append", "ignore", "overwrite-partitions")

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *([smhdw])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPLIT_NAME = re.compile(r"[^\W_][\w.-]*")

# Each parser accepts the text of a flag or a Python value. `make_options` puts the flag before its error message.


def _parse_strings(value: Any) -> list[str]:
    texts = as_names(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"it takes a string or a list of strings, not {value!r}")
    return texts


def _parse_names(value: Any) -> tuple[str, ...]:
    """Returns the names in their order, without duplicates."""
    return tuple(dict.fromkeys(_parse_strings(value)))


def _parse_count(value: Any, minimum: int = 1) -> int:
    return require_int("it", int(value) if isinstance(value, str) and value.isdecimal() else value, minimum)


def _parse_limit(value: Any) -> int:
    return _parse_count(value, minimum=0)


def _parse_seed(value: Any) -> int:
    if (seed := _parse_limit(value)) >= 2**64:
        raise ValueError("it must be below 2**64")
    return seed


def _parse_bool(value: Any) -> bool:
    text = str(value).lower()
    if text not in ("true", "false"):
        raise ValueError(f"it is true or false, not {value!r}")
    return text == "true"


def _parse_size(value: Any) -> int:
    if not isinstance(value, str):
        return _parse_count(value)
    match = _SIZE.fullmatch(value)
    if not match:
        raise ValueError(f"{value!r} is not a size such as 256MB or 1GiB")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    exponent = "kmgt".index(prefix.lower()) + 1 if prefix else 0  # k is 1, m is 2, and so on.
    return _parse_count(int(float(number) * base**exponent))


def _parse_duration(value: Any) -> float:
    """Returns a number of seconds."""
    if isinstance(value, timedelta) and value >= timedelta(0):
        return min(value, timedelta(timedelta.max.days)).total_seconds()  # A float would round the maximum up.
    if str(value) == "0":
        return 0
    match = _DURATION.fullmatch(value) if isinstance(value, str) else None
    if not match:
        raise ValueError(f"{value!r} is not a duration such as 7d, 12h or 30m, or 0")
    seconds = float(match[1]) * _UNIT_SECONDS[match[2]]
    if seconds >= timedelta.max.total_seconds():
        raise ValueError(f"{value} is too long")
    return seconds


def _parse_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"it takes a string, not {value!r}")
    return value


def _parse_id(value: Any) -> str:
    text = value if isinstance(value, str) else str(require_int("an id that is not a string", value, None))
    if not text:
        raise ValueError("it is empty")
    return text


def _parse_pairs(value: Any, example: str) -> dict[str, Any]:
    """Returns a dict from a mapping, or from strings of the form name=value."""
    if isinstance(value, Mapping):
        return dict(value)
    pairs = {}
    for pair in _parse_strings(value):
        name, separator, text = pair.rpartition("=")
        if not separator or name in pairs:
            raise ValueError(f"write each name once, as in {example}")
        pairs[name] = text
    return pairs


def _parse_shapes(value: Any) -> dict[str, tuple[int | None, ...]]:
    shapes = {}
    for name, shape in _parse_pairs(value, "frames=N,128").items():
        lengths = [length.strip() for length in shape.split(",")] if isinstance(shape, str) else shape
        try:
            shapes[name] = tuple(None if length in (None, "N", "n") else _parse_count(length) for length in lengths)
        except (ValueError, TypeError):
            raise ValueError(f"{name} needs a length of at least 1, or N, for each list, not {shape!r}") from None
    return shapes


def _parse_renames(value: Any) -> dict[str, str]:
    renames = _parse_pairs(value, "rgb=image/encoded")
    if not all(isinstance(name, str) for name in renames) or not all(map(_parse_text, renames.values())):
        raise ValueError("it takes old and new names, as in rgb=image/encoded")
    return renames


def _parse_splits(value: Any) -> dict[str, float]:
    """Returns the fraction of the rows that each split gets."""
    fractions = {name: float(fraction) for name, fraction in _parse_pairs(value, "train=0.9 eval=0.1").items()}
    if not fractions:
        return fractions
    for name in fractions:
        if not _SPLIT_NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} cannot name a folder; start with a letter or digit, and go on with those or _ . -"
            )
    if min(fractions.values()) <= 0 or not math.isclose(sum(fractions.values()), 1, abs_tol=1e-6):
        raise ValueError("the shares must be above 0 and add up to 1")
    return fractions


def _parse_dataset(value: Any) -> Spec | str:
    return value if isinstance(value, Spec) else os.fspath(value)


def _parse_folder(value: Any) -> str:
    """A local path is made absolute, because a worker with another working directory may commit."""
    path = _parse_text(os.fspath(value))
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def _parse_function(value: Any) -> Any:
    if not callable(value) and not re.fullmatch(r"[\w.]+:[\w.]+", str(value)):
        raise ValueError(f"{value!r} is not of the form module:function")
    return value


def _option(
    default: Any,
    parse: Callable[[Any], Any] | tuple[str, ...],
    help: str,
    metavar: str | None = None,
    *,
    shapes_output: bool = True,
) -> Any:
    """Declares a field of Options. `parse` is one of the parsers above, or a tuple of the valid choices.

    The history shows an option that `shapes_output`. Any other may change between a stopped run and its resumption.
    """
    metadata = {"parse": parse, "help": help, "metavar": metavar, "shapes_output": shapes_output}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


_setting = partial(_option, shapes_output=False)  # Declares an option that the history does not show.


@dataclass(frozen=True)
class Options:
    """The validated options of a conversion.

    If `doubles`, `record` or `sequence` is None, an append or `like` uses the value of the existing dataset. An append
    does the same for `partition_by` and `compression`, and a conversion in place for all of these.
    """

    engine: str = _option(
        "local", ("local", "spark", "beam"), "run the tasks on local threads, Spark or Beam (default: local)"
    )
    mode: str = _option(
        "error",
        MODES,
        "what to do if the output has a dataset (default: error). ignore leaves it as it is, append adds the input that"
        " is new, and overwrite-partitions replaces the partitions that get rows",
    )
    append_id: str | None = _option(
        None, _parse_id, "with --mode append: add the rows only if no earlier append had this id", "ID"
    )
    replace: Conditions | None = _option(
        None,
        parse_conditions,
        "with --mode overwrite-partitions: the partitions to replace, as for drop: day=2026-01-05",
        "CONDITION",
    )
    columns: tuple[str, ...] | None = _option(
        None, _parse_names, "convert only these columns or fields: events.kind", "COL"
    )
    doubles: str | None = _option(
        None, ("exact", "float32"), "keep every bit of doubles and decimals, or round them (default: exact)"
    )
    compression: str | None = _option(
        None, ("none", "gzip", "zlib"), "how to compress the shards (default: none, or as the dataset has it)"
    )
    shards: int | None = _option(None, _parse_count, "divide the input rows evenly into this many shards", "N")
    shard_size: int | None = _option(
        None, _parse_size, "a shard's maximum size before compression (default: 256MB)", "SIZE"
    )
    partition_by: tuple[str, ...] | None = _option(
        None, _parse_names, "write key=value folders by these columns", "COL"
    )
    split: Mapping[str, float] = _option(
        {}, _parse_splits, "write one dataset for each share: train=0.9 eval=0.1", "NAME=SHARE"
    )
    split_by: tuple[str, ...] = _option((), _parse_names, "the columns whose hash picks a row's split", "COL")
    split_seed: int | None = _option(None, _parse_seed, "give the keys other splits (default: 0, or inherited)", "N")
    # The history must not show it, because a URL may contain secrets. Fingerprints cover its spec instead.
    like: Spec | str | None = _setting(
        None, _parse_dataset, "keep to this dataset's spec, and refuse other rows", "DATASET"
    )
    shape: Mapping[str, tuple[int | None, ...]] = _option(
        {},
        _parse_shapes,
        "declare list lengths, outermost first and N for any: frames=N,128. Extra lengths fold a flat list",
        "COL=SHAPE",
    )
    nullable: tuple[str, ...] = _option((), _parse_names, "allow nulls in these columns, even if there are none", "COL")
    widen: bool = _option(False, _parse_bool, "let an append or --like make the spec less strict")
    sequence: tuple[str, ...] | None = _option(None, _parse_names, "store these flat lists in feature_lists", "COL")
    record: str | None = _option(
        None, ("sequence-example", "example"), "the protobuf message (default: sequence-example)"
    )
    transform: Any = _option(
        None, _parse_function, "apply this function to each batch of rows first", "MODULE:FUNCTION"
    )
    transform_format: str = _option("arrow", FORMATS, "the kind of table for --transform (default: arrow)")
    per_batch: bool = _setting(False, _parse_bool, "allow the transform to depend on which rows share a batch")
    rename: Mapping[str, str] = _option(
        {}, _parse_renames, "rename columns, or lift out struct fields: rgb=image/encoded", "OLD=NEW"
    )
    shuffle: int | None = _option(None, _parse_seed, "write the rows in a random order, across all shards", "SEED")
    bad_rows: str | None = _setting(None, _parse_folder, "set rows that do not fit aside as Parquet, and go on", "DIR")
    max_bad_rows: int = _setting(1000, _parse_limit, "fail if --bad-rows gets more rows (default: 1000)", "N")
    workers: int | None = _setting(None, _parse_count, "how many tasks run at once (default: all cores)", "N")
    quiet: bool = _setting(False, _parse_bool, "show no progress bar and no summary")
    keep: float | None = _setting(
        None,
        _parse_duration,
        "from now on, keep replaced shards this long for running readers: 7d, 12h, or 0 for not at all",
        "DURATION",
    )
    note: str | None = _setting(None, _parse_text, "a text for the dataset's history", "TEXT")
    retry_seconds: float = _setting(
        retry.DEFAULT_SECONDS,
        parse_retry_seconds,
        f"how long to keep trying when a store fails (default: {retry.DEFAULT_SECONDS})",
        "SECONDS",
    )
    types: LeafTypes = _option(
        {},
        parse_types,
        "cast columns, fields or folder keys as they are read: user=int64. A list type reads bytes as numbers",
        "COL=TYPE",
    )
    input_split: str | None = _option(
        None, _parse_text, 'read this split of a folder that has several, or "all"', "NAME"
    )

    @property
    def splits(self) -> list[str]:
        """The names of the splits to write. Without --split, the only name is "", which means the output itself."""
        return list(self.split) or [""]

    @property
    def split_rule(self) -> str | None:
        """The flags that assign rows to splits, as specs store them. An append must have the same text."""
        if not self.split:
            return None
        fractions = " ".join(f"{name}={fraction}" for name, fraction in sorted(self.split.items()))
        seed = f" --split-seed {self.split_seed}" if self.split_seed else ""
        return f"--split {fractions}{seed} --split-by {shlex.join(self.split_by)}"

    def name_in_input(self, name: str) -> str:
        """Returns the name that a column of the output has before --rename."""
        return next((old for old, new in self.rename.items() if new == name), name)


def make_options(values: Mapping[str, Any]) -> Options:
    """Parses and validates keyword arguments, command-line flags or Spark's options. None means the default."""
    parsers = {option.name: option.metadata["parse"] for option in dataclasses.fields(Options)}
    parsed = {}
    for name, value in values.items():
        if name not in parsers:
            similar = difflib.get_close_matches(name, parsers, 1)
            hint = f"is it {similar[0]}?" if similar else f"there are {', '.join(parsers)}"
            raise UsageError(f"there is no option {name}; {hint}")
        if value is not None:
            parsed[name] = _parse_option(name, value, parsers[name])
    options = Options(**parsed)
    if options.shards and options.shard_size:
        raise UsageError("give --shards or --shard-size, not both")
    if bool(options.split) != bool(options.split_by):
        raise UsageError("--split and --split-by go together: the hash of those columns picks each row's split")
    if options.split_seed is not None and not options.split:
        raise UsageError("--split-seed goes with --split")
    if "max_bad_rows" in parsed and options.bad_rows is None:
        raise UsageError("--max-bad-rows goes with --bad-rows")
    if options.per_batch and options.transform is None:
        raise UsageError("--per-batch goes with --transform")
    for name, mode in (("append_id", "append"), ("replace", "overwrite-partitions")):
        if name in parsed and options.mode != mode:
            raise UsageError(f"{flag(name)} goes with --mode {mode}")
    return options


def _parse_option(name: str, value: Any, parse: Callable[[Any], Any] | tuple[str, ...]) -> Any:
    if isinstance(parse, tuple):
        if value not in parse:
            raise UsageError(f"{flag(name)} is one of {', '.join(parse)}, not {value!r}")
        return value
    try:
        return parse(value)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{flag(name)}: {error}") from None


def without_unselected(options: Options, selected: Sequence[str], all_columns: Sequence[str]) -> Options:
    """Drops the names in --shape and --nullable that belong to a column that --columns leaves out."""
    if options.transform:  # The names then refer to its results.
        return options

    def is_in(name: str, columns: Sequence[str]) -> bool:
        return any(may_refer_to(name, column) for column in columns)

    selected = [*selected, *options.rename.values()]
    dropped = {
        name for name in (*options.shape, *options.nullable) if is_in(name, all_columns) and not is_in(name, selected)
    }
    shape = {name: lengths for name, lengths in options.shape.items() if name not in dropped}
    nullable = tuple(name for name in options.nullable if name not in dropped)
    return dataclasses.replace(options, shape=shape, nullable=nullable)


def format_flags(options: Options) -> str:
    """Returns the mode, and the other options that shaped the output, as flags for the history."""
    words, defaults = ["--mode", options.mode], Options()
    for option in dataclasses.fields(Options):
        value = getattr(options, option.name)
        default = getattr(defaults, option.name)
        is_default = value is None if default is None else value == default
        if is_default or option.name == "mode" or not option.metadata["shapes_output"]:
            continue
        words.append(flag(option.name))
        if option.name == "shape":
            words += [f"{name}={','.join(str(length or 'N') for length in shape)}" for name, shape in value.items()]
        elif option.name in ("split", "rename"):
            words += [f"{name}={item}" for name, item in value.items()]
        elif option.name == "types":
            words += format_types(value)
        elif isinstance(value, tuple):
            words += value
        elif callable(value):  # Only its name is shown, because its repr could contain secrets.
            words.append(getattr(value, "__qualname__", type(value).__qualname__))
        elif value is not True:
            words.append(str(value))
    return shlex.join(words)


def add_flags(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    """Adds a command-line flag for each option, or only for the options in `names`."""
    for option in dataclasses.fields(Options):
        if names is not None and option.name not in names:
            continue
        parse = option.metadata["parse"]
        settings: dict[str, Any] = {"help": option.metadata["help"], "default": None}
        if parse is _parse_bool:
            settings["action"] = "store_true"
        elif isinstance(parse, tuple):
            settings["choices"] = parse
        else:
            settings["metavar"] = option.metadata["metavar"]
            if takes_multiple_values(option):
                # Without values, these two say that the dataset's own setting is not to be inherited.
                settings |= {"nargs": "*" if option.name in ("partition_by", "sequence") else "+", "action": "extend"}
        parser.add_argument(flag(option.name), **settings)


def takes_multiple_values(option: dataclasses.Field[Any]) -> bool:
    """Returns whether an option accepts several values."""
    parsers = (_parse_names, _parse_renames, _parse_shapes, _parse_splits, parse_types, parse_conditions)
    return option.metadata["parse"] in parsers


def flag(name: str) -> str:
    """Returns the command-line flag of an option."""
    return "--" + name.replace("_", "-")

"""The options of a conversion. Each is declared once here, for the command line, Python, Spark and Beam."""

import argparse
import dataclasses
import difflib
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from readers.udf.function import FORMATS
from seqcodecs import Spec
from seqcodecs.errors import UsageError, as_names, require_int

# ruff: noqa: RUF009 (`_option` makes a field, which ruff cannot see)

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def _texts(value: Any) -> list[str]:
    texts = as_names(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"it takes a string or a list of strings, not {value!r}")
    return texts


def _names(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_texts(value)))


def _count(value: Any) -> int:
    return require_int("it", int(value) if isinstance(value, str) and value.isdecimal() else value, 1)


def _switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError(f"it is true or false, not {value!r}")
    return str(value).lower() == "true"


def _size(value: Any) -> int:
    if not isinstance(value, str):
        return _count(value)
    if not (match := _SIZE.fullmatch(value)):
        raise ValueError(f"{value!r} is not a size such as 256MB or 1GiB")
    number, prefix, binary = match.groups()
    return _count(
        int(float(number) * (1024 if binary else 1000) ** (1 + "kmgt".index(prefix.lower()) if prefix else 0))
    )


def _pairs(value: Any, example: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    pairs = [text.rpartition("=") for text in _texts(value)]
    if not all(sign for _, sign, _ in pairs) or len({name for name, _, _ in pairs}) < len(pairs):
        raise ValueError(f"write each name once, as in {example}")
    return {name: text for name, _, text in pairs}


def _shapes(value: Any) -> dict[str, tuple[int | None, ...]]:
    shapes = {}
    for name, shape in _pairs(value, "frames=N,128").items():
        lengths = [part.strip() for part in shape.split(",")] if isinstance(shape, str) else shape
        try:
            shapes[name] = tuple(None if length in (None, "N", "n") else _count(length) for length in lengths)
        except (ValueError, TypeError):
            raise ValueError(f"{name} needs a length of at least 1, or N, for each list, not {shape!r}") from None
    return shapes


def _shares(value: Any) -> dict[str, float]:
    shares = {name: float(share) for name, share in _pairs(value, "train=0.9 eval=0.1").items()}
    if bad := next((repr(name) for name in shares if not re.fullmatch(r"[^\W_][\w.-]*", name)), None):
        raise ValueError(f"{bad} cannot name a folder; start with a letter or digit, and go on with those or _ . -")
    if shares and (min(shares.values()) <= 0 or not math.isclose(sum(shares.values()), 1, abs_tol=1e-6)):
        raise ValueError("the shares must be above 0 and add up to 1")
    return shares


def _dataset(value: Any) -> Spec | str:
    return value if isinstance(value, Spec) else os.fspath(value)


def _function(value: Any) -> Any:
    if not callable(value) and not re.fullmatch(r"[\w.]+:[\w.]+", str(value)):
        raise ValueError(f"{value!r} is not of the form module:function")
    return value


def _option(default: Any, read: Callable[[Any], Any] | tuple[str, ...], help: str, metavar: str | None = None) -> Any:
    """`read` takes what a user may give, as text or as a Python value, or lists the choices."""
    about = {"read": read, "help": help, "metavar": metavar}
    return dataclasses.field(default_factory=lambda: default, metadata=about)


MODES = ("error", "overwrite", "append", "ignore", "overwrite-partitions")


@dataclass(frozen=True)
class Options:
    """Where `doubles`, `record`, `sequence` or `partition_by` is None, an append or `like` takes the dataset's."""

    engine: str = _option("local", ("local", "spark", "beam"), "what runs the tasks (default: local)")
    mode: str = _option("error", MODES, "what to do if the output exists (default: error)")
    columns: tuple[str, ...] | None = _option(None, _names, "convert only these columns or fields", "COL")
    doubles: str | None = _option(
        None, ("exact", "float32"), "keep every bit of doubles and decimals (the default), or not"
    )
    compression: str = _option("none", ("none", "gzip", "zlib"), "of the shards (default: none)")
    shards: int | None = _option(None, _count, "divide the input rows evenly into this many shards", "N")
    shard_size: int | None = _option(None, _size, "the most bytes of records in a shard (default: 256MB)", "SIZE")
    partition_by: tuple[str, ...] | None = _option(None, _names, "write key=value folders", "COL")
    split: Mapping[str, float] = _option(
        {}, _shares, "write one dataset for each share: train=0.9 eval=0.1", "NAME=SHARE"
    )
    split_by: tuple[str, ...] = _option((), _names, "the columns whose hash picks a row's split", "COL")
    like: Spec | str | None = _option(None, _dataset, "hold the data to this dataset's spec", "DATASET")
    shape: Mapping[str, tuple[int | None, ...]] = _option(
        {}, _shapes, "declare list lengths, N for any: frames=N,128", "COL=SHAPE"
    )
    nullable: tuple[str, ...] = _option((), _names, "declare that these may hold nulls", "COL")
    widen: bool = _option(False, _switch, "let the data loosen the spec that it is appended or held to")
    sequence: tuple[str, ...] | None = _option(None, _names, "put these plain lists in feature_lists", "COL")
    record: str | None = _option(None, ("sequence-example", "example"), "the message (default: sequence-example)")
    transform: Any = _option(None, _function, "apply this function to batches of rows first", "MODULE:FUNCTION")
    transform_format: str = _option("arrow", FORMATS, "what the function is given (default: arrow)")
    workers: int | None = _option(None, _count, "how many tasks run at once (default: all cores)", "N")
    quiet: bool = _option(False, _switch, "show no progress bar and no summary")

    @property
    def splits(self) -> list[str]:
        """The datasets that are written, where "" is the output itself."""
        return list(self.split) or [""]

    @property
    def split_rule(self) -> str | None:
        shares = " ".join(f"{name}={share}" for name, share in sorted(self.split.items()))
        return f"--split {shares} --split-by {shlex.join(self.split_by)}" if shares else None


def takes_several(option: dataclasses.Field[Any]) -> bool:
    return option.metadata["read"] in (_names, _shapes, _shares)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def make_options(given: Mapping[str, Any]) -> Options:
    """From keyword arguments, parsed flags or Spark's options. None stands for the default."""
    known = {option.name: option.metadata["read"] for option in dataclasses.fields(Options)}
    values = {}
    for name, value in given.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            raise UsageError(
                f"there is no option {name}; " + (f"is it {close[0]}?" if close else f"there are {', '.join(known)}")
            )
        if value is None:
            continue
        read = known[name]
        if isinstance(read, tuple) and value not in read:
            raise UsageError(f"{flag(name)} is one of {', '.join(read)}, not {value!r}")
        try:
            values[name] = value if isinstance(read, tuple) else read(value)
        except (ValueError, TypeError) as error:
            raise UsageError(f"{flag(name)}: {error}") from None
    options = Options(**values)
    if options.shards and options.shard_size:
        raise UsageError("give --shards or --shard-size, not both")
    if bool(options.split) != bool(options.split_by):
        raise UsageError("--split and --split-by go together: the hash of those columns picks each row's split")
    return options


def add_flags(parser: argparse.ArgumentParser) -> None:
    for option in dataclasses.fields(Options):
        read = option.metadata["read"]
        settings: dict[str, Any] = {"help": option.metadata["help"], "default": None}
        if read is _switch:
            settings |= {"action": "store_true"}
        elif isinstance(read, tuple):
            settings |= {"choices": read}
        else:
            settings |= {"metavar": option.metadata["metavar"]}
            settings |= {"nargs": "+", "action": "extend"} if takes_several(option) else {}
        parser.add_argument(flag(option.name), **settings)

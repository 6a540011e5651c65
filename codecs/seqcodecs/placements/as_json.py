"""Writes and reads a spec's `placements`."""

from dataclasses import asdict
from typing import Any

from seqcodecs.plan import RAW_DTYPES, Placement, Plan, RawTensor
from seqcodecs.schema.folding import parse_shape


def write(plan: Plan) -> list[dict[str, Any]]:
    return [
        {name: value for name, value in asdict(placement).items() if value not in (None, ())}
        for placement in plan.placements.values()
    ]


def read(entries: list[dict[str, Any]]) -> tuple[Placement, ...]:
    return tuple(map(_read_placement, entries))


def _read_placement(entry: dict[str, Any]) -> Placement:
    leaf = entry["leaf"]
    tensor = None
    if raw := entry.get("tensor"):
        if raw["dtype"] not in RAW_DTYPES:
            raise ValueError(f"the tensors of {leaf} have the dtype {raw['dtype']!r}")
        tensor = RawTensor(raw["dtype"], parse_shape(leaf, raw["shape"]), bool(raw["zlib"]), raw["shape_key"])
    shape = parse_shape(leaf, entry.get("shape", ()))
    return Placement(leaf, shape, entry.get("key"), tuple(entry.get("lengths", ())), tensor)

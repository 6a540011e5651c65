"""Finds how a dataset encoded numbers before --widen, so that an append from that time is still known as a repeat.

An append is known by a digest of its records. The same rows give other records after float32 has become float64, or
after a decimal has got more digits behind the point. No other widening changes a record.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from seqcodecs import Error, Spec
from seqcodecs.plan import Plan, Type, make_plan
from seqcodecs.schema import schemas

from .history import History


def remember_widening(history: History, old_specs: Mapping[str, Spec], new_specs: Mapping[str, Spec]) -> History:
    """Returns the history with the old spec among its former specs, if the commit changes how numbers are encoded."""
    old = next(iter(old_specs.values()), None)
    new = next(iter(new_specs.values()))
    if not old or not old.appends or not new.appends:
        return replace(history, former_specs=())
    if _encodes_alike(old.plan, new.plan):
        return history
    text = replace(old, rows=0, shards=(), appends=()).to_json()
    return replace(history, former_specs=(*history.former_specs, text))


def find_former_schemas(history: History, current: Spec, input_schema: pa.Schema) -> list[pa.Schema]:
    """Returns the schemas with which an earlier append of this input would have written other records than now."""
    input_schema = schemas.normalize(input_schema)
    former_schemas = []
    for text in history.former_specs:
        with suppress(Error):  # The input may not fit that spec.
            former = Spec.from_json(text)
            schema = schemas.narrow(input_schema) if former.doubles == "float32" else input_schema
            former_schemas.append(schemas.unify(former.schema, schema))
    if not history.starts_with_first_commit and current.doubles == "exact":  # The input's own types are a good guess.
        names = [name for name in current.schema.names if name in input_schema.names]
        former_schemas.append(pa.schema([input_schema.field(name) for name in names]))
    return [schema for schema in former_schemas if not _encodes_alike(make_plan(schema, current.layout), current.plan)]


def _encodes_alike(first: Plan, second: Plan) -> bool:
    """Returns whether the floats and decimals that both plans have are encoded in the same way."""

    def encodings(plan: Plan) -> dict[str, tuple[Type, int | None]]:
        leaves = (leaf for leaf in plan.leaves if leaf.type in (Type.FLOAT, Type.DOUBLE, Type.DECIMAL))
        return {leaf.name: (leaf.type, getattr(leaf.arrow, "scale", None)) for leaf in leaves}

    others = encodings(second)
    return all(others.get(name, encoding) == encoding for name, encoding in encodings(first).items())

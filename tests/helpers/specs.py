"""Builds the spec that a conversion would give a table, without writing files."""

from seqcodecs import Spec
from seqcodecs.arrow.flatten import flatten
from seqcodecs.plan import Layout, make_plan
from seqcodecs.profile import Profile
from seqcodecs.schema import schemas


def spec_of(table, *, doubles="exact", sequence=(), record="sequence-example"):
    schema = schemas.narrow(table.schema) if doubles == "float32" else schemas.normalize(table.schema)
    plan = make_plan(schema, Layout(record == "example", tuple(sequence)))
    profile = Profile()
    for batch in table.to_batches():
        profile.observe(flatten(batch, plan))
    return Spec(schema, plan.layout, profile.finalized(plan), table.num_rows, doubles=doubles)

"""Makes the spec of a split of a TFDS folder."""

from collections.abc import Collection

import pyarrow as pa

from readers.tfds.features import Features, read_features
from readers.tfds.folder import TfdsSplit, read_json, translate_json_errors
from readers.tfrecord.infer import survey_records
from readers.tfrecord.shards import DamagePolicy
from seqcodecs import Error, Spec
from seqcodecs.plan import Layout, make_plan

FEATURES = "features.json"


def read_spec(split: TfdsSplit, damage: DamagePolicy, *, scan: bool, columns: Collection[str] | None) -> Spec:
    """Returns the spec that `features.json` gives. The keys of unknown features are inferred from the records."""
    location = split.folder / FEATURES
    document = read_json(location)
    with translate_json_errors(location):
        features = read_features(document)
    inferred = None
    if features.unknown:
        inferred = "scan" if scan else "sample"
        _add_unknown_keys(features, split, damage, scan, columns)
    schema = pa.schema(sorted(features.fields, key=lambda field: field.name))
    layout = Layout(example=True, foreign=True, placements=tuple(features.placements))
    try:
        profile = features.profile.finalized(make_plan(schema, layout))
        spec = Spec(schema, layout, profile, split.rows, inferred=inferred)
        spec.as_stored()  # This checks the placements.
    except Error as error:
        raise Error(f"{location}: {error}") from None
    return spec


def _add_unknown_keys(
    features: Features, split: TfdsSplit, damage: DamagePolicy, scan: bool, columns: Collection[str] | None
) -> None:
    """Adds a column for each key of the unknown features, as for the records of any other tool."""

    def is_wanted(key: str) -> bool:
        return features.is_unknown(key) and (columns is None or key in columns)

    survey = survey_records(split.shards, damage, scan=scan, is_wanted=is_wanted)
    fields, profile = survey.columns()
    fields = [field for field in fields if features.is_unknown(field.name)]
    # A feature that no sampled record has gets the null type, so that a later value is an error and is not dropped.
    for path in filter(None, features.unknown):
        if not any(f"{field.name}/".startswith(f"{path}/") for field in fields):
            fields.append(pa.field(path, pa.null()))
            profile.nulls.add((path, 0))
    features.fields += fields
    features.profile.lengths |= profile.lengths
    features.profile.nulls |= profile.nulls

"""Decodes the records of datasets that store a leaf in different types, and casts them to the user's type."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import cast_batch, cast_table, join
from seqcodecs.columns import Columns
from seqcodecs.errors import RowError
from seqcodecs.schema import schemas
from seqcodecs.spec import Spec
from seqcodecs.wire.decoder import Decoder
from seqcodecs.wire.records import Records


class MixedTypesDecoder:
    """Decodes the rows of each dataset separately, and then puts them in order again.

    The tag of each record must be the position of its shard.
    """

    def __init__(self, stored_by_shard: Sequence[Spec], view: Spec, *, strict: bool) -> None:
        distinct = {stored.casts: stored for stored in stored_by_shard}
        numbers = {casts: number for number, casts in enumerate(distinct)}
        self._decoders = [
            Decoder(stored, replace(view, casts=stored.casts), strict=strict) for stored in distinct.values()
        ]
        self._decoder_of_shard = np.array([numbers[stored.casts] for stored in stored_by_shard])
        self._view = view
        self._concat_plan = view.plan.with_schema(schemas.concat_safe(view.schema))

    def columns(self, records: Records) -> Columns:
        return flatten(self._decode(records), self._view.plan)

    def table(self, records: Records) -> pa.Table:
        return cast_table(self._decode(records), self._view.plan, self._view.profile.categories)

    def _decode(self, records: Records) -> pa.RecordBatch:
        decoder_of_row = self._decoder_of_shard[records.tags] if len(records) else np.zeros(0)
        positions = [np.flatnonzero(decoder_of_row == number) for number in range(len(self._decoders))]
        batches = [pa.RecordBatch.from_pylist([], self._concat_plan.schema)]
        for decoder, selected in zip(self._decoders, positions, strict=True):
            try:
                table = decoder.table(records[selected])
            except RowError as error:
                error.row = int(selected[error.row])
                raise
            batches += [cast_batch(batch, self._concat_plan) for batch in table.to_batches()]
        return join(batches).take(np.argsort(np.concatenate(positions)))

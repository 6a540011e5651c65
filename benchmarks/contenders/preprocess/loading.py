"""The time from the text of a large vocabulary to the first batch."""

import pyarrow as pa
import pyarrow.compute as pc

import pipelines
import readers
import seqcodecs
from benchmarks import values
from benchmarks.child import Trial


def first_batch(count: int) -> Trial:
    table = pa.table({"word": pc.utf8_lpad(pa.array(range(count)).cast(pa.string()), 12, "0")})
    text = pipelines.fit_preprocessor(table, vocabulary=["word"], quiet=True).to_json()
    data = readers.load(table[count - 1 :])

    def run() -> int:
        (batch,) = data.batches(1, preprocess=seqcodecs.Preprocessor.from_json(text))
        return int(batch["word"][0])

    def check() -> None:
        if run() != count + 1:
            raise values.Mismatch("the last value has another id")

    return Trial(run, check)

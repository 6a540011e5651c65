"""Checks CRC-32C and the framing of records against published values and a bitwise reference."""

import random

import numpy as np
import pyarrow as pa
import pytest

from seqcodecs.plan import make_plan
from seqcodecs.wire.encoder import Encoder
from seqcodecs.wire.records import masked_crc
from tests.helpers import reference

KNOWN = {  # The usual check value, and the four of the iSCSI standard.
    b"123456789": 0xE3069283,
    bytes(32): 0x8A9136AA,
    b"\xff" * 32: 0x62A8AB43,
    bytes(range(32)): 0x46DD794E,
    bytes(range(31, -1, -1)): 0x113FDB5C,
}


@pytest.mark.parametrize(("data", "crc"), KNOWN.items(), ids=range(len(KNOWN)))
def test_known_values(kernels, data, crc):
    assert list(reference.crc32c(data))[-1] == crc
    assert masked_crc(data) == reference.masked(crc)


@pytest.mark.parametrize("start", [0, 1, 7])
def test_every_length_through_three_rounds_of_the_long_lanes(kernels, start):
    data = np.frombuffer(random.Random(0).randbytes(5000), np.uint8)[start:]
    found = [masked_crc(data[:length]) for length in range(len(data) + 1)]
    assert found == [reference.masked(crc) for crc in reference.crc32c(data.tobytes())]


def test_the_encoder_frames_each_record(kernels):
    table = pa.table({"x": [None, b"", b"a" * 200, b"b" * 20000]})
    encoder = Encoder(make_plan(table.schema))
    encoded = encoder.encode(encoder.flatten(table.to_batches()[0]))
    frames = encoded.data[encoded.offsets[0] : encoded.offsets[-1]].tobytes()
    assert frames == b"".join(map(reference.framed, reference.records(table)))

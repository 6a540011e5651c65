import gzip
import zlib

import numpy as np
import pytest

from readers.tfrecord.compress import Compressor
from readers.tfrecord.decompress import Compression

# Each block repeats its bytes 2 to 7, so the output depends on whether the compressor finds that match.
HEADS = [np.random.default_rng(seed).bytes(40) for seed in range(8)]
BLOCKS = [head + head[2:8] + bytes(300) for head in HEADS]


@pytest.mark.parametrize(
    ("codec", "inflate"), [(Compression.GZIP, gzip.decompress), (Compression.ZLIB, zlib.decompress)]
)
def test_the_bytes_do_not_depend_on_the_compressors_memory_address(codec, inflate):
    files, spacers = set(), []
    for _ in range(9000):  # One address in 8,192 would give other bytes.
        compressor = Compressor(codec)
        files.add(b"".join(compressor.block(block, last=block is BLOCKS[-1]) for block in BLOCKS))
        spacers.append(np.empty(80_000, np.uint8))  # Fills freed memory, so the next compressor has a new address.
    assert [inflate(file) for file in files] == [b"".join(BLOCKS)]

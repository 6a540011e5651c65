"""Compresses a file's blocks of records, to bytes that depend on those blocks alone."""

from isal import isal_zlib

from readers.tfrecord.decompress import Compression

_LEVEL = 1
_WINDOW_BITS = {Compression.GZIP: 31, Compression.ZLIB: 15}  # By which zlib tells the formats apart.

# When ISA-L starts on more than 16 bytes, it hashes its own address in place of those from the third on, and so
# now and then finds another match. A flush after 4 to 16 bytes takes it past that start.
_LEAD = 12


class Compressor:
    """Each block can be inflated on its own. TensorFlow reads many gzip members, but only one zlib stream."""

    def __init__(self, compression: Compression) -> None:
        self._compression = compression
        self._stream: isal_zlib.Compress | None = None

    def block(self, data: bytes, last: bool) -> bytes:
        ends = last or self._compression is Compression.GZIP
        stream = self._stream or isal_zlib.compressobj(_LEVEL, wbits=_WINDOW_BITS[self._compression])
        self._stream = None if ends else stream
        return b"".join(
            (
                stream.compress(data[:_LEAD]),
                stream.flush(isal_zlib.Z_SYNC_FLUSH),
                stream.compress(memoryview(data)[_LEAD:]),
                stream.flush(isal_zlib.Z_FINISH if ends else isal_zlib.Z_FULL_FLUSH),
            )
        )

"""Compresses the blocks of a TFRecord file. The same blocks always give the same bytes."""

from isal import isal_zlib

from readers.tfrecord.decompress import Compression

_LEVEL = 1
_WINDOW_BITS = {Compression.GZIP: 31, Compression.ZLIB: 15}  # zlib selects the format by this value.

# If ISA-L's first input is longer than 16 bytes, ISA-L hashes its own memory address instead of the data that starts at
# the third byte. It then sometimes finds a different match, and writes different bytes. A flush after the first 4 to 16
# bytes avoids this.
_FIRST_FLUSH_BYTES = 12


class Compressor:
    """Compresses the blocks of one file so that each can be decompressed on its own.

    With gzip, each block is one member. With zlib, the file is one stream with a full flush after each block, because
    TensorFlow reads many gzip members but only one zlib stream.
    """

    def __init__(self, compression: Compression) -> None:
        self._compression = compression
        self._stream: isal_zlib.Compress | None = None

    def block(self, data: bytes, last: bool) -> bytes:
        ends_stream = last or self._compression is Compression.GZIP
        stream = self._stream or isal_zlib.compressobj(_LEVEL, wbits=_WINDOW_BITS[self._compression])
        self._stream = None if ends_stream else stream
        return b"".join(
            (
                stream.compress(data[:_FIRST_FLUSH_BYTES]),
                stream.flush(isal_zlib.Z_SYNC_FLUSH),
                stream.compress(memoryview(data)[_FIRST_FLUSH_BYTES:]),
                stream.flush(isal_zlib.Z_FINISH if ends_stream else isal_zlib.Z_FULL_FLUSH),
            )
        )

"""Writes one shard and its index."""

import hashlib
import os
from functools import partial

from isal import isal_zlib

from readers.storage import layout
from readers.storage.locations import Location
from readers.storage.upload import discard, new_spool, publish_bytes, publish_content_addressed
from readers.tfrecord.compress import Compressor
from readers.tfrecord.decompress import Compression
from readers.tfrecord.index import BlockCutter, Index
from seqcodecs.columns import Array
from seqcodecs.errors import TransientError
from seqcodecs.spec import Shard
from seqcodecs.wire.encoder import Encoded

EXTENSIONS = {Compression.NONE: "", Compression.GZIP: ".gz", Compression.ZLIB: ".zlib"}

# Two of the columns of `Index.blocks`: the size of a block in the file, and its size before compression.
_STORED_BYTES = 0
_RAW_BYTES = 1


class ShardWriter:
    """Collects records in a local temporary file (the spool), and publishes them as a shard when it is closed.

    It keeps no records in memory and no file open between calls, so a task can have writers for many partitions.

    The shard's name has a digest of its content. So a repeated task writes the same file again, and a name never
    refers to different bytes.
    """

    def __init__(
        self, dataset: Location, prefix: str, compression: Compression, work: Location, salt: bytes, suffix: str
    ) -> None:
        self._dataset = dataset
        self._prefix = prefix
        self._suffix = suffix
        self._compression = compression
        self._work = work
        self._spool = new_spool(work)
        self._cutter = BlockCutter()
        self._digest = hashlib.blake2b(salt, digest_size=8)

    @property
    def bytes(self) -> int:
        """The size of the records so far, before compression."""
        return self._cutter.bytes

    def add(self, records: Encoded) -> None:
        start, stop = records.offsets[0], records.offsets[-1]
        with self._dataset.translate_errors("write to"), open(self._spool, "ab") as file:
            file.write(records.data[start:stop].data)
        self._cutter.add(records.offsets[1:] - start)
        self._digest.update(records.checksums.data)

    def close(self) -> Shard:
        """Publishes the index and the shard, and removes the spool."""
        blocks = self._cutter.blocks()
        with self._dataset.translate_errors("write to"):
            if os.path.getsize(self._spool) != self.bytes:
                raise TransientError(f"{self._spool} was removed or changed while it was being written")
            if self._compression:
                self._compress(blocks)
            self._digest.update(blocks.tobytes())
            path = f"{self._prefix}{self._digest.hexdigest()}{self._suffix}.tfrecord{EXTENSIONS[self._compression]}"
            index = Index(self._compression, blocks)
            self._dataset.run_together(
                partial(publish_bytes, index.to_bytes(), self._dataset / layout.index_path(path), self._work),
                partial(publish_content_addressed, self._spool, self._dataset / path, self._work),
            )
        self.discard()
        return Shard(path, self._cutter.rows, int(blocks[:, _STORED_BYTES].sum()))

    def discard(self) -> None:
        discard(self._spool)

    def _compress(self, blocks: Array) -> None:
        """Replaces the spool with a compressed one, and updates the stored sizes in `blocks`."""
        compressor = Compressor(self._compression)
        raw_spool, self._spool = self._spool, new_spool(self._work)
        try:
            with open(raw_spool, "rb") as source, open(self._spool, "ab") as target:
                for i, block in enumerate(blocks):
                    data = compressor.block(source.read(block[_RAW_BYTES]), last=i == len(blocks) - 1)
                    block[_STORED_BYTES] = target.write(data)
                    self._digest.update(isal_zlib.crc32(data).to_bytes(4, "little"))
        finally:
            discard(raw_spool)

"""Writes one shard and its index."""

import hashlib
import os
from typing import BinaryIO

from isal import isal_zlib

from readers.storage import layout
from readers.storage.locations import Location
from readers.storage.upload import discard, new_spool, publish_bytes, publish_once, temporary_spool
from readers.tfrecord.compress import Compressor
from readers.tfrecord.decompress import Compression
from readers.tfrecord.index import BlockCutter, Index
from seqcodecs.columns import Array
from seqcodecs.errors import TransientError
from seqcodecs.spec import Shard
from seqcodecs.wire.encoder import Encoded

EXTENSIONS = {Compression.NONE: "", Compression.GZIP: ".gz", Compression.ZLIB: ".zlib"}


class ShardWriter:
    """It holds no records and no open file between calls, so a task may have one for each of many partitions.

    The shard's name ends in a digest of its content. So a repeated task writes the same file again, and no name ever
    stands for other bytes.
    """

    def __init__(self, dataset: Location, prefix: str, compression: Compression, work: Location, salt: bytes) -> None:
        self._dataset, self._prefix, self._compression, self._work = dataset, prefix, compression, work
        self._spool = new_spool(work)
        self._cutter = BlockCutter()
        self._digest = hashlib.blake2b(salt, digest_size=8)

    @property
    def bytes(self) -> int:
        return self._cutter.bytes

    def add(self, records: Encoded) -> None:
        first, last = records.offsets[[0, -1]]
        with self._dataset.translate_errors("write to"), open(self._spool, "ab") as file:
            file.write(records.data[first:last].data)
        self._cutter.add(records.offsets[1:] - first)
        self._digest.update(records.checksums.data)

    def close(self) -> Shard:
        blocks = self._cutter.blocks()
        with self._dataset.translate_errors("write to"), temporary_spool(self._work) as compressed:
            if os.path.getsize(self._spool) != self.bytes:
                raise TransientError(f"{self._spool} was removed or changed while it was being written")
            if self._compression:
                with open(self._spool, "rb") as source, open(compressed, "wb") as target:
                    self._compress(source, target, blocks)
            self._digest.update(blocks.tobytes())
            path = f"{self._prefix}{self._digest.hexdigest()}.tfrecord{EXTENSIONS[self._compression]}"
            publish_bytes(
                Index(self._compression, blocks).to_bytes(), self._dataset / layout.index_path(path), self._work
            )
            publish_once(compressed if self._compression else self._spool, self._dataset / path, self._work)
        self.discard()
        return Shard(path, self._cutter.rows, int(blocks[:, 0].sum()))

    def discard(self) -> None:
        discard(self._spool)

    def _compress(self, source: BinaryIO, target: BinaryIO, blocks: Array) -> None:
        compressor = Compressor(self._compression)
        for at, block in enumerate(blocks):
            data = compressor.block(source.read(block[1]), last=at == len(blocks) - 1)
            block[0] = target.write(data)
            self._digest.update(isal_zlib.crc32(data).to_bytes(4, "little"))

"""Re-exports `seqrecords.spark`."""

from seqrecords.spark import cache, register, write

__all__ = ["cache", "register", "write"]

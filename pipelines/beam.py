"""Re-exports `seqrecords.beam`."""

from seqrecords.beam import ReadRecords, WriteRecords

__all__ = ["ReadRecords", "WriteRecords"]

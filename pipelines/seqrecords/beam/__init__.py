"""Beam transforms that read and write TFRecord datasets."""

from seqrecords.beam.read import ReadRecords
from seqrecords.beam.write import WriteRecords

__all__ = ["ReadRecords", "WriteRecords"]

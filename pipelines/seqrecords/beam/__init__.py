"""Beam transforms that read and write TFRecord datasets."""

from .read import ReadRecords
from .write import WriteRecords

__all__ = ["ReadRecords", "WriteRecords"]

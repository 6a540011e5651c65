"""Records in Beam pipelines."""

from .read import ReadRecords
from .write import WriteRecords

__all__ = ["ReadRecords", "WriteRecords"]

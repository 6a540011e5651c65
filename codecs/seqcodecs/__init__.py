"""Converts Arrow tables to SequenceExample records and back, as a Spec describes them."""

from seqcodecs.errors import Error
from seqcodecs.spec import Spec
from seqcodecs.wire.decoder import decode
from seqcodecs.wire.encoder import encode

__all__ = ["Error", "Spec", "decode", "encode"]

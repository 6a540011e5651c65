"""Converts Arrow tables to SequenceExample records and back, as a Spec describes them."""

from seqcodecs.errors import Error
from seqcodecs.libraries import check_libraries as _check_libraries

try:
    from seqcodecs.preprocess.preprocessor import Preprocessor
    from seqcodecs.spec import Spec
    from seqcodecs.wire.decoder import decode
    from seqcodecs.wire.encoder import encode
except Exception:
    # `readers` always checks. Here only a failure is explained, as a project's `pipelines.daily` imports this too.
    _check_libraries()
    raise

__all__ = ["Error", "Preprocessor", "Spec", "decode", "encode"]

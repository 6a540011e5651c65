"""Runs a test with the hardware-specific kernels, and again with the portable ones."""

import pytest

from seqcodecs import _native


@pytest.fixture(params=["hardware", "portable"], scope="module")
def kernels(request):
    _native.use_portable(request.param == "portable")
    yield
    _native.use_portable(False)

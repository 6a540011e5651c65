"""Keras' epochs, resuming, class weights and evaluation, on each back end."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.services.keras_checks import CHECKS


@pytest.mark.parametrize("check", CHECKS)
def test_keras_on_tensorflow(check):
    check()


@pytest.mark.integration
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_keras_takes_the_batches_of_each_back_end(framework):
    pytest.importorskip(framework)
    command = [sys.executable, "-m", "tests.services.keras_checks"]
    variables = os.environ | {"KERAS_BACKEND": framework}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

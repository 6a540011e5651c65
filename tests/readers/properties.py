"""Runs a property on a few examples in the quick tests, and on many in the integration tests."""

import inspect

import pytest
from hypothesis import given, settings


def on_examples(few, many, **strategies):
    """Works like `given`. The other arguments of the test are fixtures."""

    def decorate(test):
        @pytest.mark.parametrize("examples", [few, pytest.param(many, marks=pytest.mark.integration)])
        def run(examples, request):
            fixtures = inspect.signature(test).parameters.keys() - strategies.keys()
            check = settings(max_examples=examples)(given(**strategies)(test))
            check(**{name: request.getfixturevalue(name) for name in fixtures})

        return run

    return decorate

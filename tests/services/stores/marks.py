"""Divides the cases of a test into a few quick ones, and the rest, which get the mark `integration`."""

import pytest

from tests.services.stores.servers import KINDS, REMOTE_KINDS


def with_quick(cases, *quick):
    """Returns the cases for `parametrize`. A case is a value, or a tuple of values."""
    assert all(case in cases for case in quick)
    values = {case: case if isinstance(case, tuple) else [case] for case in cases}
    return [pytest.param(*values[case], marks=() if case in quick else pytest.mark.integration) for case in cases]


def quick_stores(*kinds):
    """Returns a decorator for a test that has the fixture `store`."""
    return pytest.mark.parametrize("store", with_quick(KINDS, *kinds), indirect=True)


def quick_remote_stores(*kinds):
    return pytest.mark.parametrize("remote_store", with_quick(REMOTE_KINDS, *kinds), indirect=True)

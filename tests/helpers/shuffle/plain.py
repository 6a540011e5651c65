"""The order of --shuffle as the manual gives it, and limits under which small tables take the paths of large ones."""

import pytest

from seqrecords.shuffle import runs, spill
from seqrecords.tasks import plan


def _mix(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def in_order(positions, seed):
    return sorted(positions, key=lambda position: _mix((_mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) % 2**64))


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(plan, "_MIN_PART_BYTES", 1)


@pytest.fixture
def small_runs(monkeypatch):
    monkeypatch.setattr(runs, "RUN_BYTES", 10_000)
    monkeypatch.setattr(spill, "_MIN_READ_BYTES", 2000)
    monkeypatch.setattr(spill, "_FENCE_ROWS", 4)

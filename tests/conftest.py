"""Settings for all tests: loopback only, a shared GPU, seeded properties, and no skips in CI."""

import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

pytest_plugins = ["tests.helpers.tensorflow_devices", "tests.services.stores.servers"]

# Cloud clients ask a metadata address for credentials and regions unless told not to.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Otherwise the first of JAX and TensorFlow takes most of a GPU's memory, and leaves none for the other tests.
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever of our modules are imported. A test's examples would then depend on
# the tests that ran before it, and change with any edit of the source.
pytest.MonkeyPatch().setattr(providers, "_get_local_constants", providers.Constants)


def _fail_if_skipped(report, keywords):
    if report.skipped and os.environ.get("CI") and "gpu" not in keywords:
        report.outcome, report.longrepr = "failed", f"CI skips nothing but GPU tests: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.keywords)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield), ())

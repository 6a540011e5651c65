"""`device="auto"` says once that a framework cannot use the machine's GPU."""

import warnings

import pyarrow as pa
import pytest

import seqrecords
from readers import device


def warnings_of_two_loops(framework):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            list(getattr(seqrecords.load(pa.table({"x": [1]})).batches(1), f"to_{framework}")(device="auto"))
    return [str(warning.message) for warning in caught if "NVIDIA" in str(warning.message)]


@pytest.mark.parametrize(
    ("framework", "remedy"),
    [
        ("tensorflow", "pip install 'tensorflow[and-cuda]'"),
        ("jax", "pip install 'jax[cuda12]'"),
        ("torch", "pip install --force-reinstall torch"),
        ("torch", "built for CUDA 13.2, so update the driver"),
    ],
)
@pytest.mark.parametrize("gpu", ["unusable", "hidden", "absent"])
def test_only_a_gpu_that_cannot_be_used_gets_a_warning(framework, remedy, gpu, tmp_path, monkeypatch):
    module = pytest.importorskip(framework)
    if framework == "tensorflow":
        monkeypatch.setattr(module.config, "list_physical_devices", lambda kind: [])
    elif framework == "jax":
        monkeypatch.setattr(module, "default_backend", lambda: "cpu")
    else:
        monkeypatch.setattr(module.cuda, "is_available", lambda: False)
        monkeypatch.setattr(module.version, "cuda", "13.2" if "CUDA" in remedy else None)
    monkeypatch.setattr(device, "_NVIDIA_FILES", [f"{tmp_path}{pattern}" for pattern in device._NVIDIA_FILES])
    (tmp_path / "dev").mkdir()
    (tmp_path / ("dev/nvidiactl" if gpu == "absent" else "dev/nvidia3")).touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if gpu == "hidden" else "0")
    device.warn_of_unusable_gpu.cache_clear()
    assert [remedy in message for message in warnings_of_two_loops(framework)] == [True] * (gpu == "unusable")

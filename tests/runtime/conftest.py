import pytest

from benchmarks.harness.installed import module_needing


def pytest_pycollect_makemodule(module_path, parent):
    return module_needing("mlx_lm").from_parent(parent, path=module_path)


@pytest.fixture(params=["cpu", "metal", "cuda"])
def each_device(request, monkeypatch):
    """Batch as that device does. With a CPU's thresholds, no prefill is padded and no row is ever idle."""
    monkeypatch.setattr("vllm_mlx.runtime.thresholds.device", lambda: request.param)
    return request.param

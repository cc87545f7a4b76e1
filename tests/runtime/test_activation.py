from importlib.metadata import EntryPoint, entry_points

import pytest

from pytest_mlx.hardware import HardwareInfo
from vllm_mlx import activation

MAC = HardwareInfo("M3 Max", 36, 300, 30, backend="metal")
BROKEN_MAC = HardwareInfo("M3 Max", 36, 300, 30)
LINUX = HardwareInfo("Unknown", 64, None, None, backend="cuda")


def test_the_entry_point():
    assert entry_points(group="vllm.platform_plugins")["mlx"].load() is activation.platform_class


@pytest.mark.parametrize(
    ("machine", "named", "installed", "active"),
    [
        (MAC, None, ["mlx"], True),
        (MAC, None, ["mlx", "metal"], False),
        (MAC, "mlx", ["mlx", "metal"], True),
        (MAC, "", ["mlx"], False),
        (BROKEN_MAC, None, ["mlx"], False),
        (LINUX, None, ["mlx"], False),
        (LINUX, "other,mlx", ["mlx"], True),
        (LINUX, "mlx2", ["mlx"], False),
    ],
)
def test_when_the_platform_activates(monkeypatch, machine, named, installed, active):
    monkeypatch.setattr(activation, "detect_host", lambda: machine)
    monkeypatch.setattr(activation, "detect_hardware", lambda: machine)
    monkeypatch.setattr(
        activation, "entry_points", lambda group: [EntryPoint(n, "", group) for n in installed]
    )
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    if named is not None:
        monkeypatch.setenv("VLLM_PLUGINS", named)
    assert activation.platform_class() == ("vllm_mlx.vllm_platform.MLXPlatform" if active else None)

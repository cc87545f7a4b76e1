"""The macOS probes, on values that Macs have printed."""

import ctypes
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_mlx.hardware import probes
from pytest_mlx.hardware.detect import detect
from pytest_mlx.hardware.probes import IOREG, POWER_SETTINGS, POWER_SOURCE

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "macos_tool_output.json").read_text())
SYSCTL = {
    "machdep.cpu.brand_string": b"Apple M4 Max\0",
    "hw.memsize": (36 * 2**30).to_bytes(8, sys.byteorder),
    "hw.physicalcpu": (14).to_bytes(4, sys.byteorder),
    "kern.hv_vmm_present": bytes(4),
}


@pytest.fixture
def probed(monkeypatch):
    def probe(outputs=(), sysctl=()):
        monkeypatch.setattr(probes, "run_tool", lambda command: dict(outputs).get(command, ""))
        monkeypatch.setattr(probes, "read_sysctl", dict(sysctl).get)
        return detect(probes.probe_macos())

    return probe


@pytest.mark.parametrize("name", [name for name in RECORDED if name.startswith("ioreg-")])
def test_gpu_cores_and_chip_come_from_the_registry(probed, name):
    entry, line = RECORDED[name]["ioreg"], RECORDED[name]["ioreg_line"]
    text = f'+-o {entry["class"]}\n  {{\n    "model" = "{entry["model"]}"\n    {line}\n  }}'
    hardware = probed({IOREG: text})
    assert (f"Apple {hardware.chip_name}", hardware.gpu_cores) == (entry["model"], entry["gpu-core-count"])


@pytest.mark.parametrize(
    ("text", "source"),
    [
        (RECORDED["pmset-m2-laptop"]["pmset_batt"], "ac"),
        (RECORDED["pmset-no-battery"]["pmset_batt"], "ac"),
        ("Now drawing from 'Battery Power'\n", "battery"),
        ("", None),
    ],
)
def test_power_source(probed, text, source):
    assert probed({POWER_SOURCE: text}).power_source == source


@pytest.mark.parametrize(
    ("line", "low"),
    [
        (RECORDED["pmset-custom-powermode"]["pmset_line"], True),
        (" powermode            2", False),
        (" lowpowermode         1", True),
        (" lowpowermode         0", False),
        (" hibernatemode        1", None),
    ],
)
def test_low_power_mode(probed, line, low):
    assert (
        probed({POWER_SETTINGS: f"Currently in use:\n standby              1\n{line}\n"}).low_power_mode
        is low
    )


def test_only_tools_that_prove_something_are_run_and_by_absolute_path(monkeypatch):
    commands = []
    monkeypatch.setattr(probes, "run_tool", lambda command: commands.append(command.split()) or "")
    monkeypatch.setattr(probes, "read_sysctl", SYSCTL.get)
    probes.probe_macos()
    assert {command[0] for command in commands} == {"/usr/sbin/ioreg", "/usr/bin/pmset"}
    assert not any("therm" in command for command in commands)


def test_a_denied_key_is_unknown_and_the_others_are_read(probed):
    hardware = probed(sysctl={**SYSCTL, "hw.memsize": None})
    assert (hardware.total_memory_gb, hardware.chip_name, hardware.cpu_cores) == (None, "M4 Max", 14)
    assert (hardware.memory_bandwidth_gbs, hardware.virtual) == (410, False)


def test_a_missing_or_stuck_tool_prints_nothing(tmp_path, monkeypatch):
    assert probes.run_tool("echo found") == "found\n"
    assert probes.run_tool(str(tmp_path / "missing")) == ""
    monkeypatch.setattr(probes, "TOOL_TIMEOUT_SECONDS", 0.1)
    assert probes.run_tool("sleep 60") == ""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_sysctl_is_called_as_its_c_prototype_says(tmp_path, monkeypatch):
    source, library = tmp_path / "sysctl.c", tmp_path / "libsysctl.so"
    source.write_text("""
        #include <string.h>
        int sysctlbyname(const char *name, void *old, size_t *size, void *new, size_t new_size) {
            long long bytes = 36LL << 30;
            if (strcmp(name, "hw.memsize") || new || new_size || *size < sizeof bytes) return -1;
            memcpy(old, &bytes, *size = sizeof bytes);
            return 0;
        }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    loaded = ctypes.CDLL(library)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: loaded)
    assert probes.read_sysctl("hw.memsize") == SYSCTL["hw.memsize"]
    assert probes.read_sysctl("hw.denied") is None

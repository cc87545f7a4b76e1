from types import SimpleNamespace

import psutil
import pytest

from pytest_mlx.hardware import probes

GIB = 2**30


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return probes.linux_facts()

    return make


def test_the_tightest_cgroup_v2_limit_counts_and_page_cache_is_free(root):
    facts = root(
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": 4 * GIB,
            "sys/fs/cgroup/pod/memory.current": 3 * GIB,
            "sys/fs/cgroup/pod/memory.stat": f"anon {2 * GIB}\ninactive_file {GIB}",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
            "sys/fs/cgroup/memory.max": 8 * GIB,
        }
    )
    assert (facts["memory_limit_bytes"], facts["cpus"]) == (4 * GIB, 1)
    assert probes.available_memory_bytes() == 2 * GIB


@pytest.mark.parametrize(("written", "limit"), [(2 * GIB, 2 * GIB), (9223372036854771712, None)])
def test_cgroup_v1_whose_path_is_the_hosts(root, written, limit):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": written,
    }
    assert root(files)["memory_limit_bytes"] == limit


def test_cgroup_v1_counts_the_page_cache_of_inner_groups_as_free(root):
    root(
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
            "sys/fs/cgroup/memory/memory.stat": f"active_file 5\ntotal_active_file {GIB}",
        }
    )
    assert probes.available_memory_bytes() == 2 * GIB


@pytest.mark.parametrize(
    ("cpuinfo", "model", "virtual"),
    [
        ("model name\t: AMD EPYC\nflags\t\t: fpu hypervisor", "AMD EPYC", True),
        ("model name\t: AMD EPYC\nflags\t\t: fpu sse", "AMD EPYC", False),
        ("CPU implementer\t: 0x61\nCPU part\t: 0x000", "Arm implementer 0x61 part 0x000", True),
        ("CPU implementer\t: 0x41\nCPU part\t: 0xd4f", "Arm implementer 0x41 part 0xd4f", None),
    ],
    ids=["guest", "bare-metal", "docker-on-a-mac", "arm"],
)
def test_processor(root, cpuinfo, model, virtual):
    facts = root({"proc/cpuinfo": cpuinfo})
    assert (facts["cpu_model"], facts["virtual"]) == (model, virtual)


def test_without_proc_nothing_is_made_up(root):
    facts = root({})
    assert (facts["cpu_model"], facts["memory_limit_bytes"], facts["virtual"]) == (None, None, None)
    assert probes.available_memory_bytes() == 64 * GIB

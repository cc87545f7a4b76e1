import pytest

from pytest_mlx.hardware import probe_linux

GIB = 2**30


@pytest.fixture
def root(tmp_path):
    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return make


def test_the_tightest_cgroup_v2_limit_counts_and_page_cache_is_free(root):
    folder = root(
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
    facts = probe_linux.host_facts(folder)
    assert (facts["memory_limit_bytes"], facts["cpus"]) == (4 * GIB, 1)
    assert probe_linux.container_headroom_bytes(folder) == 2 * GIB


@pytest.mark.parametrize(("written", "limit"), [(2 * GIB, 2 * GIB), (9223372036854771712, None)])
def test_cgroup_v1_whose_path_is_the_hosts(root, written, limit):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": written,
    }
    assert probe_linux.host_facts(root(files))["memory_limit_bytes"] == limit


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
    facts = probe_linux.host_facts(root({"proc/cpuinfo": cpuinfo}))
    assert (facts["cpu_model"], facts["virtual"]) == (model, virtual)


def test_without_proc_nothing_is_made_up(tmp_path):
    facts = probe_linux.host_facts(tmp_path)
    assert (facts["cpu_model"], facts["memory_limit_bytes"], facts["virtual"]) == (None, None, None)
    assert probe_linux.container_headroom_bytes(tmp_path) is None

"""Fixtures that the benchmarks share, and the figures that the plugin's table has no column for."""

import os
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

from benchmarks.harness.engine import ENVIRONMENT, add_tokenizer, engine
from benchmarks.harness.installed import module_needing
from benchmarks.harness.ranks import loopback_addresses, rank_process, write_hosts

# vLLM chooses its platform once, as it is imported.
os.environ.update(ENVIRONMENT)
# As the worker does. MLX's CUDA build would otherwise raise once it has seen many shapes.
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")

NEEDING_MLX_LM = (
    "test_runtime.py",
    "test_sampler.py",
    "test_engine.py",
    "test_windows.py",
    "test_speculation.py",
    "test_loras.py",
    "test_thinking.py",
    "test_quantized_cache.py",
    "serving_mlx_lm.py",
)


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.name in NEEDING_MLX_LM:
        return module_needing("mlx_lm").from_parent(parent, path=module_path)
    if module_path.name in ("serving_mlx_vlm.py", "test_rerankers.py"):
        return module_needing("mlx_lm", "mlx_vlm").from_parent(parent, path=module_path)
    return None


@pytest.fixture
def note(record_property):
    """Show a line for this benchmark after the run."""
    return lambda text: record_property("note", text)


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    notes = [(report, text) for report in reports for name, text in report.user_properties if name == "note"]
    if notes:
        terminalreporter.section("serving figures")
    for report, text in notes:
        terminalreporter.line(f"{report.nodeid.partition('::')[2]}: {text}")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A float32 model of four million parameters, and a vLLM engine that serves it."""
    if find_spec("vllm") is None:
        pytest.skip("vLLM is not installed: see docs/vllm.md")
    from benchmarks.harness.models import LLAMA_4M, build, save

    module = build(LLAMA_4M)
    folder = add_tokenizer(save(tmp_path_factory.mktemp("model"), module, LLAMA_4M))
    with engine(str(folder), dtype="float32", max_model_len=512, kv_cache_memory_bytes=2**27) as llm:
        yield module, llm


@pytest.fixture(scope="session")
def link(tmp_path_factory):
    """The communicator of rank 0: among the ranks of `mlx.launch`, or with a second one over loopback."""
    from benchmarks.harness.link import dismiss, follow
    from vllm_mlx.distributed import MLXCommunicator
    from vllm_mlx.runtime.groups import join_ring

    with ExitStack() as stack:
        if "MLX_RANK" in os.environ:
            link = MLXCommunicator()
        else:
            addresses = loopback_addresses(2)
            hosts = write_hosts(tmp_path_factory.mktemp("ring") / "hosts.json", addresses)
            stack.enter_context(rank_process(hosts, 1, "-m", "benchmarks.harness.link"))
            link = MLXCommunicator(group=join_ring(0, addresses))
        if link.rank:
            follow(link)
            pytest.skip("rank 0 reports")
        yield link
        dismiss(link)

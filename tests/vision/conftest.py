import os
from functools import cache

import pytest

from benchmarks.harness.engine import ENVIRONMENT
from benchmarks.harness.installed import module_needing

# vLLM chooses its platform once, as the test files import it.
os.environ.update(ENVIRONMENT)


def pytest_pycollect_makemodule(module_path, parent):
    return module_needing("vllm", "mlx_vlm").from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny checkpoint of the given family."""
    from tests.vision.checkpoints import Checkpoint

    return cache(lambda family: Checkpoint(family, tmp_path_factory.mktemp(family)))

import os
from contextlib import ExitStack
from functools import cache

import pytest

from benchmarks.harness.engine import ENVIRONMENT, add_tokenizer
from benchmarks.harness.installed import module_needing

# vLLM chooses its platform once, as the test files import it.
os.environ.update(ENVIRONMENT)


def pytest_pycollect_makemodule(module_path, parent):
    return module_needing("vllm").from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny checkpoint of the given family."""
    from benchmarks.harness.models import save
    from tests.runtime import families

    @cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        return str(add_tokenizer(save(folder, families.module(family), families.CONFIGS[family])))

    return write


@pytest.fixture
def start(checkpoint):
    """Start an engine on a family's checkpoint, until the test ends."""
    from tests.serving.engines import engine

    with ExitStack() as stack:
        yield lambda family, **options: stack.enter_context(engine(checkpoint(family), **options))

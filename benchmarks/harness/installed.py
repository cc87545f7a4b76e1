"""Skipping a folder's tests when an optional package is missing, except where that would hide them."""

import os
import sys
from importlib.util import find_spec

import pytest


def module_needing(*packages):
    """A collector for `pytest_pycollect_makemodule` that imports a test file only if these are there."""

    class Module(pytest.Module):
        def collect(self):
            if package := next((name for name in packages if find_spec(name) is None), None):
                reason = f"{package} is not installed: see docs/vllm.md"
                if os.environ.get("CI") == "true" and sys.platform == "linux":
                    raise self.CollectError(f"{reason}. CI on Linux must run these tests.")
                pytest.skip(reason, allow_module_level=True)
            return super().collect()

    return Module

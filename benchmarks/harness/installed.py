"""Skipping a folder's tests when an optional package is missing, except where that would hide them."""

import os
import sys
from importlib.util import find_spec

import pytest


def module_needing(package):
    """A collector for `pytest_pycollect_makemodule` that imports a test file only if `package` is there."""

    class Module(pytest.Module):
        def collect(self):
            if find_spec(package) is None:
                reason = f"{package} is not installed: see docs/vllm.md"
                if os.environ.get("CI") == "true" and sys.platform == "linux":
                    raise self.CollectError(f"{reason}. CI on Linux must run these tests.")
                pytest.skip(reason, allow_module_level=True)
            return super().collect()

    return Module

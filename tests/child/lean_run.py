"""The plugin that makes the pytest runs that tests start cheap. tests/conftest.py has each of them load it.

It is in a folder of its own, since the project under test may have a package called `tests`.
"""

import atexit
import dataclasses
import gc
import importlib
import os
import sys

import pytest

# By the names of their entry points. To search the environment for those takes longer than most runs.
PLUGINS = {"benchmark": "pytest_benchmark.plugin", "mlx": "pytest_mlx.plugin"}

atexit.register(gc.freeze)  # or the exit would scan every imported module for garbage


def pytest_addoption(pluginmanager):
    for name, module in PLUGINS.items():
        if not pluginmanager.is_blocked(name):
            pluginmanager.register(importlib.import_module(module), name)


def pytest_collection_finish(session):
    """Make a CPU's built-in kernels small and brief: at full size, the ceilings take seconds."""
    # A Mac's rates are held against its chip's peak, which arrays that fit in a cache would pass.
    if sys.platform != "linux" or "FULL_SIZE_KERNELS" in os.environ:
        return
    if "pytest_mlx.bench.session" not in sys.modules:  # this run measures nothing, and may have no MLX
        return
    from pytest_mlx.bench import ceilings
    from pytest_mlx.measure import device, kernel

    if device.default_device_name() != "cpu":
        return

    def brief_rule(usual=kernel.StoppingRule, **settings):
        return dataclasses.replace(usual(**settings), max_seconds=0.01, min_rounds=5)

    patch = pytest.MonkeyPatch()
    session.config.add_cleanup(patch.undo)  # the run may be inside the tests' own process
    patch.setattr(device, "_SMALLEST_ARRAY_BYTES", 4 * 2**20)
    patch.setitem(device._LARGEST_ARRAY_BYTES, "cpu", 4 * 2**20)
    patch.setattr(kernel, "StoppingRule", brief_rule)
    patch.setattr(ceilings, "StoppingRule", brief_rule)

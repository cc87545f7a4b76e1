import os
from pathlib import Path

import numpy  # noqa: F401  # pytester unloads what a test imports first, and NumPy cannot be loaded twice
import pytest

from tests.projects import Project

SLOW_FIXTURES = {"project", "browser", "webkit"}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """A test is quick unless it runs a project or a browser. A few end to end carry the marker themselves."""
    for item in items:
        if SLOW_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def _no_outer_settings(monkeypatch):
    """The runs that tests start must not write into the job summary around them, or act as xdist workers."""
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "PYTEST_MLX_", "PYTEST_XDIST_")):
            monkeypatch.delenv(name)


@pytest.fixture
def pytester(pytester, monkeypatch):
    """Its runs have this plugin, pytest-benchmark and xdist. To load all others would double their cost."""
    folder = str(Path(__file__).with_name("child"))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "lean_run,xdist.plugin")
    return pytester


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)


@pytest.fixture
def broken_mlx(tmp_path, monkeypatch):
    """Child processes find an MLX whose library is missing."""
    package = tmp_path / "broken" / "mlx"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError('libmlx.so: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)

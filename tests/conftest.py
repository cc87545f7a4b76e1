import os

import pytest

from tests.projects import Project


@pytest.fixture(autouse=True)
def _no_outer_settings(monkeypatch):
    """The runs that tests start must not write into the job summary around them, or act as xdist workers."""
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "PYTEST_MLX_", "PYTEST_XDIST_")):
            monkeypatch.delenv(name)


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

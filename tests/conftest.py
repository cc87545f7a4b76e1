import os

import pytest

from tests.projects import Project


@pytest.fixture(autouse=True)
def _no_outer_settings(monkeypatch):
    """The runs that tests start must not write into the job summary of the CI run around them."""
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "PYTEST_MLX_")):
            monkeypatch.delenv(name)


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)

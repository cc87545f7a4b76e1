"""docs/getting-started.md, in the tests' environment. with_install.py also runs its install commands."""

import os
import sys
from pathlib import Path

from tests.workflows.github import ROOT
from tests.workflows.walkthrough import follow


def test_the_page_catches_its_slowdown_at_the_line(tmp_path):
    page = (ROOT / "docs/getting-started.md").read_text()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environ = os.environ | {"PATH": path, "PYTEST_ADDOPTS": "--benchmark-max-time=0.1 --mlx-against-time=1"}
    (clone := tmp_path / "clone").mkdir()
    output = follow(page, clone, environ, skip=("-m venv", "pip install"))
    assert "more work at lora.py:2" in output

import sys

import pytest

CONFTEST = """
from benchmarks.harness.installed import module_needing

def pytest_pycollect_makemodule(module_path, parent):
    return module_needing("absent_package").from_parent(parent, path=module_path)
"""


@pytest.mark.parametrize("ci", ["", "true"])
def test_a_missing_package_skips_except_in_ci_on_linux(pytester, monkeypatch, ci):
    monkeypatch.setenv("CI", ci)
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(test_needy="import absent_package")
    result = pytester.runpytest("-rs", "-p", "no:mlx")
    result.assert_outcomes(**{"errors" if ci and sys.platform == "linux" else "skipped": 1})
    result.stdout.fnmatch_lines(["*absent_package is not installed*"])

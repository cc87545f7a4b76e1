"""A user's project, in which pytest runs in a process of its own."""

import json
import textwrap

HEADER = "import os, time\nimport mlx.core as mx\nimport pytest\n"
QUICK = ("--mlx-bench", "--mlx-suite=off", "--benchmark-max-time=0.02")


class Project:
    def __init__(self, pytester, monkeypatch):
        self.pytester, self.path = pytester, pytester.path
        monkeypatch.setenv("PYTEST_PLUGINS", "lean_run")  # a test that needs xdist adds `-p xdist.plugin`
        monkeypatch.setenv("COLUMNS", "80")

    def write(self, source, name="test_it.py"):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(source), encoding="utf-8")

    def run(self, *arguments):
        return self.pytester.runpytest_subprocess(*arguments, timeout=300)

    def record(self, *arguments):
        """The outcome gains `document`, the result file, and `results`, by the end of each id."""
        file = self.path / "result.json"
        file.unlink(missing_ok=True)
        outcome = self.run(f"--mlx-json={file}", *arguments)
        outcome.document = json.loads(file.read_text(encoding="utf-8"))
        outcome.results = {one["id"].partition("::")[2]: one for one in outcome.document["results"]}
        return outcome

    def bench(self, *arguments):
        return self.record(*QUICK, *arguments)

"""Running pytest as a user would: in a new process and a folder of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

# Naming the two plugins keeps others out of the timing, and works from a checkout that is not installed.
ENVIRONMENT = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_benchmark.plugin,pytest_mlx.plugin",
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path[1:]]),
    "GITHUB_STEP_SUMMARY": "",
}


def run_pytest(folder: Path, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    environment = {**os.environ, **ENVIRONMENT, **variables}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode > 1:
        raise SystemExit(done.stdout + done.stderr)
    return done


def bench(folder: Path, *arguments: str, **variables: str) -> list[dict]:
    """The results of one --mlx-bench run."""
    done = run_pytest(folder, "--mlx-bench", "--mlx-json=result.json", *arguments, **variables)
    results = json.loads((folder / "result.json").read_text())["results"]
    # A study expects regressions, which end pytest with the same status as a test that raises.
    if not results or any(finding["metric"] == "error" for one in results for finding in one["findings"]):
        raise SystemExit(done.stdout + done.stderr)
    return results

"""A side that does not run, an interrupt, and bad input."""

import shutil
import signal
import subprocess
import sys
import time

import pytest

from pytest_mlx.paired.process import scratch_folder
from tests.paired.sources import AGAINST, FAST, STEP
from tests.projects import HEADER, QUICK


@pytest.mark.parametrize(
    ("where", "code", "expected"),
    [
        (
            "import",
            "import gone",
            ["*the base (*) stopped*collecting*", "*--mlx-against-python*", "*named 'gone'*"],
        ),
        (
            "call",
            "print('last words'); os.abort()",
            ["*the base (*) crashed*test_it.py::test_it*", "*last words*"],
        ),
        ("call", "time.sleep(600)", ["*the base (*) gave no answer*test_it.py::test_it*", "*in call"]),
    ],
    ids=["not collected", "crash", "hang"],
)
def test_a_base_that_does_not_run_is_an_error(project, git, leftovers, where, code, expected):
    # The child would outlive its worker, and has the temporary folder in its command line.
    source = f"""{HEADER}
import subprocess, sys
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", os.getcwd()])
{code if where == "import" else ""}
def call():
    {code}
def test_it(mlx_benchmark):
    mlx_benchmark(call)
"""
    git.commit({"test_it.py": source})
    project.write("def test_it(mlx_benchmark):\n    mlx_benchmark(mx.sin, mx.ones(4096))")
    if "sleep" in code:
        git.write({"conftest.py": IMPATIENT})
    run = project.run(*QUICK, *AGAINST)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    run.stderr.fnmatch_lines(expected)
    assert leftovers() == []


# Cuts the wait for the base once it has started, however slowly.
IMPATIENT = """
from pytest_mlx.paired.process import WorkerProcess

def ask(self, command, ask=WorkerProcess.ask):
    if "base" in self.side.name:
        self._patience_seconds = 1
    return ask(self, command)

WorkerProcess.ask = ask
"""


def test_a_side_that_is_working_may_be_silent_for_long(project, git):
    tests = STEP.replace("    mlx_benchmark(", "    model.pause(model.LOADING)\n    mlx_benchmark(")
    git.commit({"model.py": f"{FAST}LOADING = 3", "test_it.py": tests, "conftest.py": IMPATIENT})
    git.write({"model.py": f"{FAST}LOADING = 0"})
    assert project.bench(*AGAINST, "--mlx-count-only").ret == pytest.ExitCode.OK


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupted_run_leaves_nothing(project, git, leftovers, tmp_path, number):
    tests = f"""{HEADER}
@pytest.fixture(scope="session")
def server():
    yield
    open({str(tmp_path / "stopped")!r}, "w").close()

def test_it(mlx_benchmark, server):
    open({str(tmp_path / "started")!r}, "w").close(), time.sleep(600)
"""
    git.commit({"test_it.py": tests})
    command = [sys.executable, "-m", "pytest", *QUICK, *AGAINST]
    # A shell's background job inherits an ignored SIGINT.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as run:
        while run.poll() is None and not (tmp_path / "started").exists():
            time.sleep(0.1)
        run.send_signal(number)
        assert run.wait(60) == pytest.ExitCode.INTERRUPTED
    assert (tmp_path / "stopped").exists()
    assert leftovers() == []


def test_a_killed_runs_folder_is_removed_by_the_next_and_a_live_ones_is_not(leftovers):
    code = (
        "from pytest_mlx.paired.process import *\nwith scratch_folder() as it:\n"
        "    (it / 'base').mkdir(), print(flush=True), input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with scratch_folder():
            assert len(leftovers()) == 2
        other.kill()
    assert len(leftovers()) == 1
    with scratch_folder():
        assert len(leftovers()) == 1


def test_a_full_disk_is_one_line(project, git):
    full = "import errno, pathlib\ndef mkdir(*_, **__):\n    raise OSError(errno.ENOSPC, 'No space left')\n"
    git.commit({"model.py": FAST, "test_it.py": STEP})
    git.write({"conftest.py": f"{full}def pytest_collection_finish():\n    pathlib.Path.mkdir = mkdir"})
    run = project.run(*QUICK, *AGAINST, "-p", "no:cacheprovider")
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    run.stderr.fnmatch_lines(["ERROR: --mlx-against: *No space left"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((*QUICK, "--mlx-against=mian"), "--mlx-against: git knows no commit, branch or tag 'mian'"),
        ((*QUICK, "--mlx-against-python=no/python"), "--mlx-against-python: */no/python does not exist"),
        (
            (*QUICK, f"--mlx-against-python={shutil.which('false')}"),
            "--mlx-against-python: */false needs MLX and the same pytest-mlx*",
        ),
        (("--mlx-against=main",), "--mlx-against needs --mlx-bench*"),
        (("--mlx-bench", "--mlx-against=main", "--mlx-suite=only"), "--mlx-against has nothing to compare*"),
    ],
)
def test_bad_input_is_one_line_before_anything_runs(project, git, flags, expected):
    git.commit(
        {"model.py": "open('ran', 'w')", "test_it.py": "def test_it(mlx_benchmark):\n    import model"}
    )
    run = project.run(*flags)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert len(run.stderr.str().strip().splitlines()) == 1
    run.stderr.fnmatch_lines([f"ERROR: {expected}"])
    assert not (git.folder / "ran").exists()

import os
import subprocess
import tempfile

import psutil
import pytest


class Git:
    def __init__(self, folder):
        self.folder = folder
        self("init", "--initial-branch=main")

    def __call__(self, *words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *map(str, words)]
        return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True).stdout

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text, encoding="utf-8")

    def commit(self, files=None, message="A change"):
        self.write(files or {})
        self("add", "--all")
        self("commit", "--allow-empty", f"--message={message}")
        return self("rev-parse", "HEAD").strip()


@pytest.fixture
def git(project, monkeypatch):
    """The project's repository."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    repository = Git(project.path)
    repository.write({".gitignore": "__pycache__\n.pytest_cache\nresult.json\nstdout\nstderr\nrunpytest-*\n"})
    return repository


@pytest.fixture
def leftovers(tmp_path, monkeypatch):
    """A function that lists the temporary files and the processes that a run has left."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)

    def find():
        processes = psutil.process_iter(["cmdline"])
        running = [one for one in processes if str(folder) in " ".join(one.info["cmdline"] or ())]
        return [*folder.glob("pytest-mlx-*"), *psutil.wait_procs(running, timeout=5)[1]]

    return find

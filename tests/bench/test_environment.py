import subprocess

import pytest

from pytest_mlx.bench.environment import handicaps, start_run
from tests.analysis.series import MAC


def git(folder, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "origin"
    git(tmp_path, "init", "--initial-branch=trunk", "origin")
    for text in "12":
        (folder / "file").write_text(text)
        git(folder, "add", "file")
        git(folder, "commit", "--no-gpg-sign", "-m", text)
    return folder


def test_commit_branch_and_changes(repository):
    clean = start_run(MAC, repository, {})
    assert (clean.commit, clean.branch, clean.dirty) == (git(repository, "rev-parse", "HEAD"), "trunk", False)
    (repository / "file").write_text("3")
    assert start_run(MAC, repository, {}).dirty


def test_a_shallow_clone_with_a_detached_head(repository, tmp_path):
    git(tmp_path, "clone", "--depth=1", repository.as_uri(), "clone")
    git(tmp_path / "clone", "checkout", "--detach")
    found = start_run(MAC, tmp_path / "clone", {})
    assert (found.commit, found.branch) == (git(repository, "rev-parse", "HEAD"), None)
    assert start_run(MAC, tmp_path / "clone", {"GITHUB_REF_NAME": "main"}).branch == "main"


def test_no_repository_and_no_git(repository, tmp_path, monkeypatch):
    assert start_run(MAC, tmp_path, {}).commit is None
    monkeypatch.setenv("PATH", str(tmp_path))
    assert start_run(MAC, repository, {}).commit is None


@pytest.mark.parametrize(("value", "known"), [("1", ["Metal's validation layer is on"]), ("0", [])])
def test_settings_that_distort_timings_are_recorded(tmp_path, value, known):
    assert handicaps(start_run(MAC, tmp_path, {"METAL_DEVICE_WRAPPER_TYPE": value}).conditions) == known

import subprocess

import pytest

from pytest_mlx.bench.environment import publishable, start_run
from pytest_mlx.hardware import HardwareInfo, probes
from pytest_mlx.hardware.gpu_load import gpu_load_percent
from pytest_mlx.judge.verdicts import slow_conditions
from tests.judge.series import MAC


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


@pytest.mark.parametrize(("value", "known"), [("1", ["validation"]), ("0", [])])
def test_settings_that_distort_timings_are_recorded(tmp_path, value, known):
    conditions = start_run(MAC, tmp_path, {"METAL_DEVICE_WRAPPER_TYPE": value}).conditions
    assert [one.status for one in slow_conditions(conditions)] == known


def test_libraries_are_recorded(tmp_path, monkeypatch, hardware):
    (tmp_path / "mlx_lm-9.9.dist-info").mkdir()
    (tmp_path / "mlx_lm-9.9.dist-info" / "METADATA").write_text("Name: mlx-lm\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = start_run(hardware, tmp_path, {})
    assert (found.versions["mlx-lm"], found.versions["MLX build"][:3]) == ("9.9", "mlx")


def test_only_mlxs_own_variables_are_stored_with_their_values(tmp_path):
    others = ["MLX_APIKEY", "MLX_DATABASE_URL", "MLX_METAL_TOKEN", "MLX_HOSTFILE"]
    environ = {"MLX_MAX_OPS_PER_BUFFER": "4", "HOME": "/", **dict.fromkeys(others, "private")}
    stored = {
        name: value for name, value in start_run(MAC, tmp_path, environ).conditions.items() if name.isupper()
    }
    assert stored == {"MLX_MAX_OPS_PER_BUFFER": "4", **dict.fromkeys(others, "set")}


def test_an_error_is_stored_without_the_environments_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "abcdefghijklmnop")
    error = f"OSError: {tmp_path}/weights: 401 for abcdefghijklmnop\nthe rest"
    assert publishable(error, tmp_path) == "OSError: weights: 401 for $HUB_TOKEN"
    assert publishable("no https://me:pw@example.invalid/?key=1 here", tmp_path) == "no https://... here"


def test_a_macs_gpu_load_is_read_from_the_registry(monkeypatch):
    line = '"PerformanceStatistics" = {"Tiler Utilization %"=3,"Device Utilization %"=41,"recoveryCount"=0}'
    outputs = [line, ""]
    monkeypatch.setattr(probes, "run_tool", lambda command: outputs.pop(0))
    mac = HardwareInfo("M1", 16, 68, 8, backend="metal")
    assert (gpu_load_percent(mac), gpu_load_percent(mac)) == (41, None)

"""The first pages and the workflow with their install steps, which download. `make test-readme` runs it."""

import os
import shutil
import subprocess
import sys

from tests.workflows.github import ROOT, Job, load
from tests.workflows.walkthrough import follow

ADDRESS = "https://github.com/OWNER/pytest-mlx"


def fresh_python(folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])


def test_from_a_git_address_to_a_comment_on_a_slower_pull_request(project, needs, tmp_path, monkeypatch):
    needs("gh")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    project.git("init", repository := tmp_path / "pytest-mlx")
    for words in (("add", "--all"), ("commit", "--message=The working tree")):
        project.git(f"--git-dir={repository / '.git'}", f"--work-tree={ROOT}", *words, cwd=ROOT)

    redirection = {"COUNT": "1", "KEY_0": f"url.{repository.as_uri()}.insteadOf", "VALUE_0": ADDRESS}
    for name, value in redirection.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)

    monkeypatch.setenv("PATH", fresh_python(tmp_path / "python"))
    (folder := tmp_path / "readme").mkdir()
    first_screen = (ROOT / "README.md").read_text().partition("\n## ")[0]
    assert "tokens/s" in follow(first_screen, folder, dict(os.environ))
    follow((ROOT / "docs/getting-started.md").read_text(), tmp_path, dict(os.environ))

    monkeypatch.setenv("PATH", fresh_python(tmp_path / "runner"))  # as from setup-python
    project.git("rm", "-r", ".")
    shutil.copytree(
        tmp_path / "demo", project.clone, ignore=shutil.ignore_patterns(".git", ".venv"), dirs_exist_ok=True
    )
    project.commit({})
    project.push()
    project.commit(
        {"lora.py": (project.clone / "lora.py").read_text().replace("(x @ down) @ up", "x @ (down @ up)")}
    )
    event, workflow = project.pull_request(), load(project.clone / ".github/workflows/mlx.yml")
    assert Job(project, workflow, "bench", event, install=True).failed == ["Benchmark"]
    assert Job(project, workflow, "publish", event, install=True).failed == []
    (comment,) = project.api.comments
    print(comment["body"])
    assert "1 regression" in comment["body"]
    assert "`lora.py:2`" in comment["body"]

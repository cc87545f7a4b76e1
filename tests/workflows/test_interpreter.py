"""The action runs the benchmarks under the interpreter that has the project."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.workflows.github import Job
from tests.workflows.runners import WORKFLOW, write_stand_in


def chosen(project, inputs=None, environ=None):
    workflow = WORKFLOW | {"env": environ or {}}
    inputs = {"skip-paths": "", **(inputs or {})}
    job = Job(project, workflow, "time", project.push(), inputs, ends={"Benchmark": "failure"})
    assert job.failed == ["Benchmark"]
    return re.search("run under (.*)", job.log)[1].removeprefix(f"{job.workspace}/")


def test_the_order_is_the_input_the_active_environment_dot_venv_poetry_and_the_path(project, tmp_path):
    on_path = write_stand_in(tmp_path / "bin/python3")
    (poetry := tmp_path / "bin/poetry").write_text("#!/bin/sh\nexit 1\n")  # as it does with no environment
    poetry.chmod(0o755)
    environ = {"PATH": f"{on_path.parent}{os.pathsep}{os.environ['PATH']}"}
    assert chosen(project, environ=environ) == str(on_path)

    poetrys = write_stand_in(tmp_path / "poetry cache/bin/python")
    poetry.write_text(f'#!/bin/sh\n[ "$*" = "env info --path" ] && echo "{poetrys.parents[1]}"\n')
    assert chosen(project, environ=environ) == str(poetrys)

    write_stand_in(project.clone / ".venv/bin/python")
    project.commit({"packages/member/pyproject.toml": ""})
    assert chosen(project, {"working-directory": "packages/member"}, environ) == ".venv/bin/python"

    uvs = write_stand_in(tmp_path / "uv/bin/python")
    environ["UV_PROJECT_ENVIRONMENT"] = str(uvs.parents[1])
    assert chosen(project, environ=environ) == str(uvs)

    active = write_stand_in(tmp_path / "active/bin/python")
    environ["VIRTUAL_ENV"] = str(active.parents[1])
    assert chosen(project, environ=environ) == str(active)
    assert chosen(project, {"python": "python3"}, environ) == str(on_path)


def test_an_interpreter_that_does_not_exist_is_named(project):
    job = Job(project, WORKFLOW, "time", project.push(), {"python": "env/bin/python"})
    assert job.failed == ["Find the interpreter"]
    assert "There is no interpreter at env/bin/python." in job.log


def test_an_interpreter_that_refuses_pip_gets_an_environment_that_sees_its_packages(project, tmp_path):
    def run(python, code):
        return subprocess.run([python, "-c", code], capture_output=True, text=True).stdout.strip()

    system, stdlib = tmp_path / "system", Path(sysconfig.get_path("stdlib"))
    (library := system / "lib" / stdlib.name).mkdir(parents=True)
    for entry in stdlib.iterdir():
        if entry.name not in ("site-packages", "EXTERNALLY-MANAGED"):
            (library / entry.name).symlink_to(entry)
    (library / "EXTERNALLY-MANAGED").touch()
    (system / "bin").mkdir()
    python = shutil.copy(Path(sys.executable).resolve(), system / "bin/python3")
    if run(python, "import sys; print(sys.prefix)") != str(system):
        pytest.skip("this build of Python cannot be moved")
    (packages := Path(run(python, "import site; print(site.getsitepackages()[0])"))).mkdir(parents=True)
    (packages / "theirs.py").touch()
    own = chosen(project, {"python": str(python)})
    assert run(own, "import sys, theirs; print(sys.prefix != sys.base_prefix)") == "True"

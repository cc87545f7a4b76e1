"""Each side imports its own code, however the project is laid out and installed."""

import json
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
from markupsafe import _speedups

from pytest_mlx.paired import launch
from pytest_mlx.paired.messages import Side
from pytest_mlx.paired.sides import Invocation

SCRIPT = """
import json, runpy, site, sys
launch, environment, settings, code = sys.argv[1:]
site.addsitedir(environment)
sys.path.append("")
imports = runpy.run_path(launch)["OwnImports"](**json.loads(settings))
imports.install()
try:
    exec(code)
except ImportError as error:
    found = type(error).__name__
print(json.dumps([found, imports.problem()]))
"""
# What setuptools installs for an editable project with a flat layout.
FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "model":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(Finder)
"""
USE = "from model.layers import WHOSE as found"
EXTENSION = Path(_speedups.__file__)  # any small compiled module will do
EXTENSION_NAME = EXTENSION.name.partition(".")[0]


class Layout:
    def __init__(self, folder, project=".", source="src", environment="environment"):
        self.working, self.base, self.site = folder / "my work", folder / "base", folder / environment
        self.project, self.package = self.working / project, self.working / project / source / "model"
        self.site.mkdir(parents=True)
        self.source_folders = ()
        for tree, whose in ((self.working, "change"), (self.base, "base")):
            (package := tree / project / source / "model").mkdir(parents=True)
            (package / "__init__.py").touch()
            (package / "layers.py").write_text(f"WHOSE = {whose!r}")
            (package / f"only_{whose}.py").write_text(f"WHOSE = {whose!r}")
            (tree / project / "pyproject.toml").write_text('[project]\nname = "My-Model"')

    def install(self, how):
        if how == "path":
            (self.site / "model.pth").write_text(str(self.package.parent))
        elif how == "links":  # setuptools' strict editable install
            (links := self.project / "build/__editable__.model/model").mkdir(parents=True)
            for file in self.package.iterdir():
                (links / file.name).symlink_to(file)
            (self.site / "model.pth").write_text(str(links.parent))
        elif how == "finder":
            (self.site / "model_finder.py").write_text(FINDER.format(str(self.package / "__init__.py")))
            (self.site / "model.pth").write_text("import model_finder")
        else:
            shutil.copytree(self.package, self.site / "model")
        if how in ("folder", "wheel"):
            (self.site / "model/layers.py").write_text("WHOSE = 'stale'")
            (info := self.site / f"{'my_model' if how == 'wheel' else 'another_name'}-1.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {info.name.partition('-')[0]}\nVersion: 1\n")
            (info / "RECORD").write_text("".join(f"model/{one.name},,\n" for one in self.package.iterdir()))
            if how == "folder":
                (info / "direct_url.json").write_text(json.dumps({"url": self.project.as_uri()}))

    def run(self, side, code=USE, own_environment=False):
        tree = self.base if side == "base" else self.working
        invocation = Invocation(
            self.working,
            self.project,
            self.working,
            (),
            (),
            {},
            self.base,
            source_folders=self.source_folders,
        )
        settings = invocation.imports(Side(side, tree, python="python" if own_environment else None))
        command = [sys.executable, "-ISBc", SCRIPT, launch.__file__, self.site, json.dumps(settings), code]
        return tuple(json.loads(subprocess.run(command, cwd=tree, stdout=subprocess.PIPE, check=True).stdout))


@pytest.mark.parametrize("how", ["path", "links", "finder", "folder", "wheel"])
@pytest.mark.parametrize(("project", "source"), [(".", "."), (".", "src"), ("packages/one", "python")])
def test_each_side_gets_its_own_modules_and_none_of_the_others(tmp_path, how, project, source):
    layout = Layout(tmp_path, project, source, environment="my work/.venv/lib/site-packages")
    layout.install(how)
    (layout.site / "library.py").write_text("WHOSE = 'shared'")
    for side, other in (("base", "change"), ("change", "base")):
        code = f"import library, model.only_{side}; {USE}\ntry: import model.only_{other}\n"
        assert layout.run(side, code + "except ImportError: pass\nelse: found = 'both'") == (side, None)


@pytest.mark.parametrize("how", ["path", "finder", "wheel"])
def test_a_namespace_package_and_a_moved_one(tmp_path, how):
    layout = Layout(tmp_path)
    if how == "finder":
        (layout.base / "src/model").rename(layout.base / "model")
    else:
        for tree in (layout.working, layout.base):
            (tree / "src/model/__init__.py").unlink()
    layout.install(how)
    assert [layout.run(side) for side in ("base", "change")] == [("base", None), ("change", None)]


def test_a_copy_that_no_installer_recorded_is_refused(tmp_path):
    layout = Layout(tmp_path, environment="site-packages")
    layout.install("by hand")
    found, problem = layout.run("base")
    assert found == "change"
    assert f"imported model.layers from {layout.site}" in problem


def test_a_third_checkout_is_refused_until_the_source_folder_is_named(tmp_path):
    layout = Layout(tmp_path)
    third = shutil.copytree(layout.package, tmp_path / "third/model")
    (layout.site / "model.pth").write_text(str(third.parent))
    for side in ("base", "change"):  # also when no file that it loads differs between them
        problem = layout.run(side, "import model; found = None")[1]
        assert f"imported model from {third}" in problem
        assert "--mlx-against-source" in problem
    layout.source_folders = (layout.package.parent,)
    assert [layout.run(side) for side in ("base", "change")] == [("base", None), ("change", None)]


def test_a_library_may_have_files_like_the_projects(tmp_path):
    layout = Layout(tmp_path, environment="site-packages")
    for folder in (layout.site / "library", layout.site / "library/utils", layout.base / "utils"):
        folder.mkdir()
        (folder / "__init__.py").touch()
    for tree in (layout.working, layout.base):
        (tree / "examples/library").mkdir(parents=True)
        (tree / "examples/library/__init__.py").write_text("# an example of its use")
    (layout.working / "utils").mkdir()
    (layout.working / "utils/__init__.py").write_text("# no longer empty")
    for side in ("base", "change"):
        assert layout.run(side, "import utils, library.utils; found = None") == (None, None)


def test_a_script_may_share_its_name_with_a_library(tmp_path):
    layout = Layout(tmp_path)
    for tree in (layout.working, layout.base):
        (tree / "random.py").write_text(f"# {tree}")
    assert layout.run("base", "import random; found = random.__name__") == ("random", None)


@pytest.mark.parametrize(("how", "stale"), [("wheel", True), ("path", False)])
def test_the_users_own_process_notices_a_stale_install(tmp_path, how, stale):
    layout = Layout(tmp_path)
    layout.install(how)
    code = "sys.meta_path.remove(imports); import model.layers; found = bool(imports.stale())"
    assert layout.run("change", code)[0] is stale


def test_a_main_module_in_the_working_tree_is_not_the_projects_code(tmp_path):
    layout = Layout(tmp_path)
    code = f"import sys; sys.modules['__main__'].__file__ = {str(layout.package / 'layers.py')!r}"
    assert layout.run("base", code + "; import multiprocessing; found = None") == (None, None)


def test_reaching_into_the_working_tree_is_refused(tmp_path):
    layout = Layout(tmp_path)
    load = f"""
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("layers", {str(layout.package / "layers.py")!r})
sys.modules["layers"] = module_from_spec(spec)
found = None
"""
    assert "not its own code" in layout.run("base", load)[1]


@pytest.mark.parametrize("how", ["path", "finder", "wheel"])
@pytest.mark.parametrize("source", [".", "src"])
def test_the_base_shares_a_version_file_but_no_compiled_code(tmp_path, how, source):
    layout = Layout(tmp_path, source=source)
    (layout.package / "_version.py").write_text("found = '1.0'")
    built = shutil.copy(EXTENSION, layout.package / f"{EXTENSION_NAME}{EXTENSION_SUFFIXES[0]}")
    layout.install(how)
    if how == "wheel":
        built.unlink()
    assert layout.run("base", "from model._version import found") == ("1.0", None)

    with_fallback = f"try: import model.{EXTENSION_NAME}; found = 'fast'\nexcept ImportError: found = 'slow'"
    assert layout.run("change", with_fallback) == ("fast", None)
    assert "--mlx-against-python" in layout.run("base", with_fallback)[1]
    found, problem = layout.run("base", with_fallback, own_environment=True)
    assert (found, problem is None) == (("fast", True) if how == "wheel" else ("slow", False))

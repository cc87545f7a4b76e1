"""The docs stay true to the code."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]
PLUGIN_PAGES = [
    ROOT / "docs/selecting-tests.md",
    ROOT / "docs/writing-benchmarks.md",
    ROOT / "docs/counting-work.md",
]


@pytest.mark.parametrize("page", PLUGIN_PAGES, ids=lambda page: page.name)
def test_python_in_the_docs_comes_from_the_examples(page):
    examples = "\n".join(path.read_text() for path in ROOT.glob("examples/*.py"))
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    assert [block for block in blocks if block not in examples] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_scripts_that_a_page_names_exist(page):
    names = re.findall(r"(?<![\w-])benchmarks[./](?:(?:peers|studies)[./])?\w+", page.read_text())
    paths = [ROOT / name.replace(".", "/") for name in names if name != "benchmarks/FILE"]
    assert [path for path in paths if not (path.is_dir() or path.with_suffix(".py").exists())] == []


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version


def test_the_reference_has_every_flag(pytestconfig):
    flags = {f"--{name.replace('_', '-')}" for name in vars(pytestconfig.option) if name.startswith("mlx_")}
    assert flags == set(re.findall(r"(?<=`)--mlx-[a-z0-9-]+", (ROOT / "docs/reference.md").read_text()))

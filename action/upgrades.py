"""Find the upgrades that a run could not measure: upgrades.py RESULT HISTORY BASE BASE_IS_DEFAULT.

Both sides share the change's environment. NAME.upgrades, beside the result, gets a line for each of MLX
and its libraries of which the base would have had another version.
"""

import itertools
import subprocess
import sys
from pathlib import Path

from pytest_mlx.results.history import list_runs, read_newest_first
from pytest_mlx.results.records import Run
from pytest_mlx.results.result_file import read_run

_MAX_RUNS = 200  # a pull request's base is among the newest commits
_VERSION = r"[0-9]+(\.[0-9][0-9a-z]*)+(\.(dev|post)[0-9]+)?"


def saved_runs(history: Path, base: str, base_is_default: bool) -> list[Run]:
    """Return the base's runs. A commit of the default branch that has none gets those of the last saved."""
    newest_first = read_newest_first(list_runs(history, _ignore), _ignore)
    runs = [stored.run for stored in itertools.islice(newest_first, _MAX_RUNS)]
    if runs and base_is_default and not any(run.commit == base for run in runs):
        return [run for run in runs if run.commit == runs[0].commit]
    return [run for run in runs if run.commit == base]


def replaced_versions(base: str) -> dict[str, str]:
    """Return the old number for each version number that the change writes over one, in any kind of file."""
    words = ["--word-diff=porcelain", f"--word-diff-regex={_VERSION}", "--unified=0"]
    command = ["git", "diff-tree", "--patch", "--diff-filter=M", *words, base, "HEAD", "--", ":/"]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.decode("latin-1").split("\n")
    return {new[1:]: old[1:] for old, new in itertools.pairwise(lines) if old[:1] + new[:1] == "-+"}


def find_upgrades(run: Run, saved: list[Run], base: str) -> list[str]:
    """The history knows what the base was installed with. Where it has nothing, the diff may tell."""
    replaced = replaced_versions(base)
    upgrades = []
    for name, version in run.versions.items():
        if name != "MLX" and not name.startswith("mlx-"):
            continue
        before = {one.versions[name] for one in saved if name in one.versions}
        if not before and version in replaced:
            before = {replaced[version]}
        if before and version not in before:
            upgrades.append(f"{name} {' or '.join(sorted(before))} to {version}")
    return upgrades


def _ignore(warning: str) -> None:
    """pytest has just read the same files, and warned."""


if __name__ == "__main__":
    result, history, base, base_is_default = sys.argv[1:]
    run = read_run(Path(result))
    if not any(one.against and one.against.python for one in run.results):
        upgrades = find_upgrades(run, saved_runs(Path(history), base, base_is_default == "true"), base)
        Path(result).with_suffix(".upgrades").write_text("\n".join(upgrades), "utf-8")

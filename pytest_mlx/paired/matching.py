"""Giving a test one id in every process, by the values of its parameters.

pytest's own id can differ: it may number the cases of a set, or hold a path, escaped or shortened.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.case import Case
from pytest_mlx.bench.workload_identity import identify


def by_shared_id(
    items: Sequence[pytest.Item], scratch: Path, in_working_tree: Callable[[str], str] = str
) -> dict[str, pytest.Item]:
    """Return the tests by the ids that they had in the first process to call this with that folder."""
    keys = {item: _key(item, in_working_tree) for item in items}
    uses = Counter(keys.values())
    keys = {item: key for item, key in keys.items() if uses[key] == 1}
    if not (file := scratch / "ids.json").exists():
        file.write_text(json.dumps({key: item.nodeid for item, key in keys.items()}), encoding="utf-8")
    known = json.loads(file.read_text(encoding="utf-8"))
    matched = {item: known[key] for item, key in keys.items() if key in known}
    taken = set(matched.values())
    ids = {item: matched.get(item) or in_working_tree(item.nodeid) for item in items}
    return {test: item for item, test in ids.items() if item in matched or test not in taken}


def _key(item: pytest.Item, in_working_tree: Callable[[str], str]) -> str:
    case = Case.of(item)
    return json.dumps(
        [case.test, identify(case.parameters, BenchmarkOptions(), {}, in_working_tree)], sort_keys=True
    )

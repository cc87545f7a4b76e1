"""A benchmark's workload and its own code, as text that is the same in every process."""

import ast
import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import linecache
import re
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import mlx.core as mx
import pytest
from mlx.nn.layers.base import Module

from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.case import Case

_MAX_LENGTH = 120
_MAX_DEPTH = 6
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_DECLARED = ("bytes", "flops", "tokens", "items", "cold", "pipelined")
# Values that an earlier test cannot have changed in place.
_SETTLED = (str, int, float, tuple, enum.Enum, mx.Dtype, types.FunctionType)


def identify(
    parameters: Mapping[str, object],
    options: BenchmarkOptions,
    arguments: Mapping[str, object],
    rewrite: Callable[[str], str] = str,
) -> dict[str, str]:
    """Parameters count by value, since an id such as `dtype0` moves to other work when a case is inserted."""
    facts = {name: str(value) for name in _DECLARED if (value := getattr(options, name))}
    facts |= {f"argument {name}": shapes for name, value in arguments.items() if (shapes := _shapes(value))}
    for kind, values in (("parameter", parameters), ("workload", options.workload)):
        facts |= {f"{kind} {name}": _describe(value) for name, value in values.items()}
    return {name: _shortened(rewrite(text)) for name, text in facts.items()}


def shared_ids(
    items: Sequence[pytest.Item], known: Mapping[str, str], rewrite: Callable[[str], str] = str
) -> tuple[dict[str, str], dict[str, pytest.Item]]:
    """Return the tests' ids by what identifies them in any process, and the tests by the `known` ids.

    pytest's own id can differ: it may number the cases of a set, or hold a path, escaped or shortened.
    """
    cases = collections.defaultdict(list)
    for case in map(Case.of, items):
        facts = identify(case.parameters, BenchmarkOptions(), {}, rewrite)
        cases[repr([case.test, sorted(facts.items())])].append(case.item)
    unique = {key: item for key, (item, *twins) in cases.items() if not twins}
    matched = {known[key]: item for key, item in unique.items() if key in known}
    others = {rewrite(item.nodeid): item for item in items if item not in matched.values()}
    return {key: rewrite(item.nodeid) for key, item in unique.items()}, others | matched


def own_code(item: pytest.Item) -> str:
    """Return a digest of a test, its fixtures, and what they use of its file and of the conftest.py files."""
    folders = [folder for folder in item.path.parents if folder.is_relative_to(item.config.rootpath)]
    files = [item.path, *(folder / "conftest.py" for folder in folders)]
    sources = ("".join(linecache.getlines(str(file))) for file in files if file.suffix == ".py")
    statements = [one for source in sources for one in _statements(source)]
    own_name = item.nodeid.split("::")[1].partition("[")[0]  # the function's, or its class's
    needed, used = {own_name, "pytestmark", *getattr(item, "fixturenames", ())}, set[str]()
    while found := [one for one in statements if one.sets & needed and one.text not in used]:
        used.update(one.text for one in found)
        needed.update(*(one.reads for one in found))
    return _digest("".join(sorted(used)))


class _Statement(NamedTuple):
    text: str  # in a standard form, without comments
    sets: set[str]
    reads: set[str]


@functools.lru_cache(maxsize=16)
def _statements(source: str) -> list[_Statement]:
    """Return a module's statements. One that defines no function or class may change any name in it."""
    statements = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):  # each name by itself, since lists of them grow
            for alias in node.names:
                name = (alias.asname or alias.name).partition(".")[0]
                statements.append(
                    _Statement(f"{getattr(node, 'module', '')} {ast.unparse(alias)}", {name}, set())
                )
            continue
        names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        statements.append(
            _Statement(ast.unparse(node), {node.name} if hasattr(node, "name") else names, names)
        )
    return statements


def _shapes(value: object, depth: int = _MAX_DEPTH) -> str:
    """Of the input arrays. A module's or an object's are part of the code under test, and do not count."""
    if isinstance(value, mx.array):
        return _describe(value)
    parts = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else ()
    return " ".join(filter(None, (_shapes(part, depth - 1) for part in parts))) if depth else ""


def _describe(value: Any, depth: int = _MAX_DEPTH) -> str:
    def inner(part: object) -> str:
        return _describe(part, depth - 1) if depth else "..."

    def attributes() -> str:
        found = getattr(value, "__dict__", {}).items()
        return inner(
            {name: one for name, one in found if not name.startswith("_") and isinstance(one, _SETTLED)}
        )

    if isinstance(value, str | bytes | int | float | enum.Enum | None):
        return repr(value)
    if isinstance(value, PurePath):
        return value.name  # the folder differs between checkouts
    # By its code, not its type: mx.compile wraps a function in an object that passes attributes on.
    if hasattr(value, "__code__") and "<" in value.__qualname__:
        # Every lambda has one name, and so has every function that one factory makes.
        name = _lambda_source(value.__code__) if value.__code__.co_name == "<lambda>" else value.__qualname__
        bound = [one for one in _bound_values(value) if isinstance(one, _SETTLED)]
        return name + (inner(bound) if bound else "")
    if hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    if isinstance(value, mx.array) and not value.ndim:
        return f"{value.dtype}({value.item()})"
    if getattr(value, "ndim", 0):
        return f"{str(getattr(value, 'dtype', '')).rpartition('.')[2]}{list(getattr(value, 'shape', ()))}"
    if isinstance(value, functools.partial):
        return inner((value.func, value.args, value.keywords))
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Module):  # a dict of its arrays, with its settings beside it
        return _ADDRESS.sub("", repr(value)) + attributes() + inner(dict(value))
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{inner(key)}: {inner(one)}" for key, one in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(inner, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inner, value)) + "]"
    text, addresses = _ADDRESS.subn("", repr(value))
    return text + attributes() if addresses else text  # a default repr says nothing of the object


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_LENGTH else f"{text[: _MAX_LENGTH - 20]}... {_digest(text)}"


def _lambda_source(code: types.CodeType) -> str:
    """Return a lambda's text in a standard form; for one without a file, its bytecode."""
    end = max((line or 0, column or 0) for _, line, _, column in code.co_positions())
    with contextlib.suppress(SyntaxError, ValueError, KeyError):
        return _lambdas("".join(linecache.getlines(code.co_filename)))[end]
    constants = [one for one in code.co_consts if not isinstance(one, types.CodeType)]
    return f"lambda {code.co_names} {constants} {code.co_code.hex()}"


def _bound_values(function: types.FunctionType) -> list[object]:
    """Return its defaults and the contents of its closure."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


@functools.lru_cache(maxsize=8)
def _lambdas(source: str) -> dict[object, str]:
    """Return a file's lambdas by where their bodies end. Of those that end together, the outermost."""
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda)]
    return {(node.body.end_lineno, node.body.end_col_offset): ast.unparse(node) for node in reversed(nodes)}

"""Telling anonymous functions apart, in a way that is the same in every process and version of Python."""

import ast
import contextlib
import functools
import linecache
import types


def lambda_source(code: types.CodeType) -> str:
    """Return a lambda's text in a standard form; for one without a file, its bytecode."""
    with contextlib.suppress(SyntaxError, ValueError):
        spans = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]
        on_its_line = _lambdas("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, [])
        # Of lambdas inside one another, the outermost comes first.
        holding = [node for node in on_its_line if all(_holds(node.body, span) for span in spans)]
        if len(on_its_line) == 1 or (holding and spans):
            return ast.unparse((holding or on_its_line)[-1])
    constants = [one for one in code.co_consts if not isinstance(one, types.CodeType)]
    return f"lambda {code.co_names} {constants} {code.co_code.hex()}"


def bound_values(function: types.FunctionType) -> list[object]:
    """Return its defaults and the contents of its closure."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


@functools.lru_cache(maxsize=8)
def _lambdas(source: str) -> dict[int, list[ast.Lambda]]:
    by_line: dict[int, list[ast.Lambda]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            by_line.setdefault(node.lineno, []).append(node)
    return by_line


def _holds(node: ast.expr, position: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= position < (node.end_lineno or 0, node.end_col_offset or 0)

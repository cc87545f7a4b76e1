"""Finding the edit behind a costly line, which often lies in code that a change only calls or feeds."""

import ast
import difflib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_mlx.bench.environment import loaded_files
from pytest_mlx.counting.work import Work
from pytest_mlx.judge.lines import match_lines
from pytest_mlx.repository import Repository
from pytest_mlx.results.records import BETTER, Cause, Finding, Result

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Source(NamedTuple):
    lines: list[str]
    statements: list[ast.stmt]  # each after those around it
    edited: list[int]  # the numbers of the lines that the base lacks, or before which it has more

    def around(self, line: int, kinds: type | tuple[type, ...] = ast.stmt) -> ast.stmt | None:
        """Return the innermost statement that holds a line."""
        holding = (node for node in reversed(self.statements) if line in _span(node))
        return next((node for node in holding if isinstance(node, kinds)), None)


_UNREAD = _Source([], [], [])


def with_edits(result: Result, repository: Repository, commit: str | None = None) -> Result:
    """Return the result with its causes' files, and with the edit that leads to each finding's first cause.

    `commit` is the side that was judged, unless that is the working tree. Links between lines are dropped.
    """
    findings = tuple(map(_Edits(result, repository, commit).explained, result.findings))
    work, first = (one and replace(one, callers={}, feeders={}) for one in (result.work, result.first_work))
    return replace(result, findings=findings, work=work, first_work=first)


class _Edits:
    def __init__(self, result: Result, repository: Repository, commit: str | None) -> None:
        compared = next((finding for finding in result.findings if finding.metric == "work"), Finding("", ""))
        self._repository, self._base, self._commit = repository, compared.commit, commit
        self._work, self._counts = result.work or Work(), compared.counts or (Work(), Work())
        self._source = functools.cache(self._read)

    def explained(self, finding: Finding) -> Finding:
        causes = [replace(cause, file=self._file(cause.path)) for cause in finding.causes]
        if causes and finding.status not in BETTER and (edit := self._nearest_edit(causes)):
            # An edit that is itself among the causes only moves to the front.
            same = [cause for cause in causes if (cause.path, cause.line) == (edit.path, edit.line)]
            causes = [*(same or [edit]), *(cause for cause in causes if cause not in same)]
        return replace(finding, causes=tuple(causes))

    def _nearest_edit(self, causes: Sequence[Cause]) -> Cause | None:
        keys = [f"{cause.path}:{cause.line}" for cause in causes]
        # A line that does the work that it did is the last suspect, however near it is.
        steady = {line.key for line in match_lines(*self._counts) if line.is_steady} - set(keys)
        found = []
        for order, (origin, key) in enumerate(
            [*zip(keys, keys, strict=True), *_related(keys[0], self._work)]
        ):
            path, _, number = key.rpartition(":")
            for kinship, edit in _edits_near(self._source(path), int(number)):
                is_harmless = origin in steady or f"{path}:{edit}" in steady
                found.append((is_harmless, kinship, order, abs(edit - int(number)), path, edit))
        if not found:
            return None
        *_, path, line = min(found)
        source = self._source(path)
        function = getattr(source.around(line, _FUNCTIONS), "name", "")
        leads_to = f"{causes[0].file or causes[0].path}:{causes[0].line}"
        text = source.lines[line - 1].strip()[:100]
        return Cause("edit", path, line, function, source=text, file=self._file(path), leads_to=leads_to)

    @functools.cached_property
    def _files(self) -> list[str]:
        listing = (
            ("ls-tree", "-rz", "--name-only", self._commit)
            if self._commit
            else ("ls-files", "-zco", "--exclude-standard")
        )
        if names := self._repository.answer(*listing):
            return names.split("\0")
        return [
            os.path.relpath(file, self._repository.root)
            for file in loaded_files()
            if file.startswith(f"{self._repository.root}/") and "-packages/" not in file
        ]

    def _file(self, path: str) -> str | None:
        """Return a file's name in the repository, given its path from the folder that it is imported from."""
        found = [name for name in self._files if f"/{name}".endswith(f"/{path}")]
        if len(found) > 1:
            imported = loaded_files()
            found = [name for name in found if str(self._repository.root / name) in imported]
        return found[0] if len(found) == 1 else None

    def _read(self, path: str) -> _Source:
        file, repository = self._file(path), self._repository
        if not (file and self._base and repository.answer("cat-file", "-t", self._base)):
            return _UNREAD
        old = repository.answer("show", f"{self._base}:{file}") or ""
        try:
            if self._commit:
                new = repository.git("show", f"{self._commit}:{file}")
            else:
                new = os.fsdecode((repository.root / file).read_bytes())
            tree = ast.parse(os.fsencode(new))
        except (OSError, ValueError, SyntaxError):
            return _UNREAD
        before, lines = ([line.rstrip() for line in text.split("\n")] for text in (old, new))
        edited = []
        for kind, old_start, old_stop, start, stop in difflib.SequenceMatcher(
            None, before, lines, False
        ).get_opcodes():
            if kind != "equal":
                edited += [at + 1 for at in range(start, stop) if _is_code(lines[at])]
            if kind == "delete" and any(map(_is_code, before[old_start:old_stop])):
                edited.append(min(start + 1, len(lines)))
        return _Source(lines, [node for node in ast.walk(tree) if isinstance(node, ast.stmt)], edited)


def _related(key: str, work: Work) -> list[tuple[str, str]]:
    """Return a line, then those that feed it, the nearest first; each paired with itself and its callers."""
    upstream = [key]
    for line in upstream:
        upstream += [feeder for feeder in work.feeders.get(line, ()) if feeder not in upstream]
    return [(line, one) for line in upstream for one in (line, *work.callers.get(line, ()))]


def _edits_near(source: _Source, line: int) -> Iterator[tuple[int, int]]:
    """Yield edits with their kinship to a line: 0 in its statement, 1 its function, 2 a name it reads."""
    statement, function = source.around(line), source.around(line, _FUNCTIONS)
    read = {ast.unparse(part) for part in ast.walk(function) if hasattr(part, "ctx")} if function else ()
    for edit in source.edited:
        name = re.split("[:=]", ast.unparse(source.around(edit) or ast.Pass()))[0].strip()  # what it sets
        if edit in _span(statement):
            yield 0, edit
        elif edit in _span(function):
            yield 1 if edit < line else 3, edit  # a later one can reach it only through a loop
        elif name in read and ("." in name or not source.around(edit, _FUNCTIONS)):  # no local variable
            yield 2, edit


def _span(node: ast.stmt | None) -> range:
    if node is None:
        return range(0)
    decorators = (one.lineno for one in getattr(node, "decorator_list", ()))
    return range(min(decorators, default=node.lineno), (node.end_lineno or 0) + 1)


def _is_code(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")

"""What a paired run says beside a verdict, and when it cannot compare a benchmark."""

import re
from collections.abc import Iterator
from pathlib import Path

from pytest_mlx.paired.evidence import Absent, Evidence, OtherWorkload, Unfinished
from pytest_mlx.paired.messages import Offer
from pytest_mlx.paired.process import SHARED_RESOURCE
from pytest_mlx.report.formatting import duration, signed_percent
from pytest_mlx.report.verdict_text import accept_command

NOTHING_TO_COMPARE = (
    "--mlx-against has nothing to compare: no selected test uses mlx_benchmark, and the built-in "
    "suite is the same code on both sides unless --mlx-against-python is given"
)
SAME_CODE = (
    "no tracked file differs from the base, so both sides ran the same code: "
    "to judge the last commit, use --mlx-against=HEAD~1"
)
EDITED = (
    "its test file was edited, and each side ran its own version: if the inputs differ, "
    "pass them as arguments or declare them with workload="
)
NOT_COLLECTED = "cannot be compared: a test must ask for mlx_benchmark by argument or marker"
_SLOWER_FIRST_CALL_RATIO, _SLOWER_FIRST_CALL_SECONDS = 2, 0.1
_ERROR_LENGTH = 300


def reason(evidence: Evidence, is_rate: bool = False, by_call: bool = True) -> str | None:
    """Return what a reader must know beside the verdict. `by_call` is how the sides were to take turns."""
    match evidence.gap:
        case Absent(skipped):
            return f"the base skipped it ({skipped})" if skipped else "the base has no such benchmark"
        case OtherWorkload(base, change):
            before, after = ({"device": offer.device, **offer.workload} for offer in (base, change))
            names = [name for name in before | after if before.get(name) != after.get(name)]
            return f"its workload differs from the base's: {', '.join(names)}"
        case Unfinished(side, output):
            return f"it cannot run on {side.name}: {last_error(output or 'the test does not reach it')}"
    notes = [*_notes_on_total(evidence), *(() if is_rate else _notes_on_sides(evidence, by_call))]
    return "; ".join(notes) or None


def _notes_on_total(evidence: Evidence) -> Iterator[str]:
    if evidence.offer.plan and evidence.by_total:
        median = signed_percent(evidence.median_interval.estimate)
        yield f"judged by the mean of all calls, because a few take much longer (the median is {median})"


def _notes_on_sides(evidence: Evidence, by_call: bool) -> Iterator[str]:
    pairs = evidence.pairs
    if note := shared_code(evidence):
        yield note
    if not evidence.offer.plan:
        return
    if by_call and not all(pair.by_call for pair in pairs):
        yield "two copies do not fit in memory, so whole processes took turns, which cancels less noise"
    now = min(pair.change.offer.first_call_seconds for pair in pairs)
    before = min(pair.base.offer.first_call_seconds for pair in pairs)
    expected = before * max(1, 1 + evidence.interval.estimate)
    if now > max(_SLOWER_FIRST_CALL_RATIO * expected, expected + _SLOWER_FIRST_CALL_SECONDS):
        yield f"the first call, which is not judged, takes {duration(now)}, was {duration(before)}"


def shared_code(evidence: Evidence) -> str | None:
    """Return what a comparison cannot see, because the base has borrowed it with the benchmark."""
    (change, base), offer = evidence.work(), evidence.pairs[0].base.offer
    if offer.only_borrowed_code and change == base:
        return "both sides ran the same code: what is measured lies in the benchmark's own files"
    return replaced_modules(offer)


def replaced_modules(offer: Offer) -> str | None:
    if not offer.replaced_modules:
        return None
    return (
        f"edits to {', '.join(offer.replaced_modules)} are not measured: "
        "the working tree's version goes with the benchmark, as a helper"
    )


def last_error(output: str) -> str:
    """Return the line of pytest's output that names the last exception; failing that, its first line."""
    errors = re.findall(r"^E +([\w.]+(?:Error|Exception)\b.*)", output, re.MULTILINE)
    lines = errors[-1:] or re.findall(r"^E +(.+)", output, re.MULTILINE) or output.strip().splitlines()
    return str(lines[0].removesuffix(" Its output:"))[:_ERROR_LENGTH]


def cannot_borrow(gap: Unfinished, by_call: bool) -> str:
    """Return the warning for a benchmark that the base lacks, and cannot run either."""
    advice = ""
    if "ModuleNotFoundError" in (output := gap.output or ""):
        advice = ". If that module belongs to the benchmarks, name it with --mlx-against-helpers"
    elif by_call and re.search("OSError|BlockingIOError|Timeout|did no work", output):
        advice = f". {SHARED_RESOURCE}"
    return (
        f"a new benchmark cannot run on {gap.side.name}: {last_error(output or 'it is not reached')}{advice}"
    )


def unfinished(gap: Unfinished, benchmark: str, by_call: bool) -> str:
    """Return the message that fails the test."""
    cause = (
        f"Its test ended with:\n\n{gap.output}\n\n"
        if gap.output
        else "A test must ask for mlx_benchmark by argument or marker, and always use the same names.\n"
    )
    if gap.output and by_call:
        cause += f"{SHARED_RESOURCE}\n"
    return (
        f"cannot be compared: {gap.side.name} did not finish this benchmark. {cause}"
        "Each side runs only the tests with benchmarks, and the base has only the files that git tracks. "
        "If it needs other packages or its own build, see --mlx-against-python.\n"
        f"To pass without a comparison: {accept_command(benchmark)}"
    )


def stale(file: Path) -> str:
    return (
        f"{file} differs from the working tree's. The comparison used the working tree, "
        "but the tests themselves ran this copy: install the project again, or editable"
    )


def same_packages(files: list[str]) -> str:
    return (
        f"{', '.join(files)} changed, but both sides ran with this environment's packages: "
        "to measure a change of dependencies, add --mlx-against-python"
    )

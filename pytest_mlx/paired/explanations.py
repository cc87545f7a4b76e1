"""What a paired run says as it goes, and when it cannot compare a benchmark."""

from pathlib import Path

from pytest_mlx.analysis.pairs import MIN_PAIRS
from pytest_mlx.paired.evidence import Absent, Evidence, OtherWorkload, Unreached
from pytest_mlx.report.verdict_text import accept_command

NOTHING_TO_COMPARE = (
    "--mlx-against has nothing to compare: no selected test uses mlx_benchmark, and the built-in "
    "suite is the same code on both sides unless --mlx-against-python is given"
)
SAME_CODE = (
    "no tracked file differs from the base, so both sides ran the same code: "
    "to judge the last commit, use --mlx-against=HEAD~1"
)


def progress(pair: int, undecided: int | None) -> str:
    if pair <= MIN_PAIRS:
        return f"  pair {pair} of at least {MIN_PAIRS}"
    return f"  pair {pair}, for {undecided} undecided benchmark{'s' * (undecided != 1)}"


def reason(evidence: Evidence) -> str | None:
    """Return what a reader must know beside the verdict."""
    match evidence.gap:
        case Absent(skipped):
            return f"the base skipped it ({skipped})" if skipped else "the base has no such benchmark"
        case OtherWorkload(base, change):
            before, after = ({"device": one.device, **one.workload} for one in (base, change))
            names = [name for name in before | after if before.get(name) != after.get(name)]
            return f"its workload differs from the base's: {', '.join(names)}"
        case Unreached(side):
            return f"{side.name} did not reach it"
    if all(pair.by_call for pair in evidence.pairs):
        return None
    return "two copies do not fit in memory, so whole processes took turns, which cancels less noise"


def unreached(gap: Unreached, benchmark: str) -> str:
    """Return the message that fails the test."""
    cause = (
        f"Its test ended with:\n\n{gap.output}\n\n"
        if gap.output
        else "A test must ask for mlx_benchmark by argument or marker, and always use the same names.\n"
    )
    return (
        f"cannot be compared: {gap.side.name} did not reach this benchmark. {cause}"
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

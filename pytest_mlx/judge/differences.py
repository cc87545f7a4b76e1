"""What differs between two runs, apart from the code."""

from collections.abc import Mapping
from typing import NamedTuple

from pytest_mlx.results.records import Run

VALUE_WITHHELD = "set"  # stored for a variable whose value could be a secret
# Readings that never repeat, with the least change that is worth naming.
_LOADS = {"load": 1.0, "GPU load": 10.0}
# Runs of the first measuring method recorded no other MLX_ variable, so their silence means nothing.
_ALWAYS_RECORDED = ("MLX_ENABLE_TF32", "MLX_DISABLE_COMPILE")


class Difference(NamedTuple):
    name: str
    before: str | None  # None if it was not set
    after: str | None


def version_differences(before: Mapping[str, str], after: Mapping[str, str]) -> tuple[Difference, ...]:
    return tuple(
        Difference(name, before[name], new) for name, new in after.items() if before.get(name, new) != new
    )


def condition_differences(before: Run, after: Run) -> tuple[Difference, ...]:
    """Return the settings, power and load that differ."""
    names = {**before.conditions, **after.conditions}
    pairs = (Difference(name, before.conditions.get(name), after.conditions.get(name)) for name in names)
    return tuple(one for one in pairs if _differs(one, same_method=before.method == after.method))


def _differs(pair: Difference, same_method: bool) -> bool:
    if pair.name in _LOADS:
        try:
            before, after = (float((one or "").removesuffix("%")) for one in (pair.before, pair.after))
        except ValueError:  # one of the runs could not read it
            return False
        return abs(after - before) >= _LOADS[pair.name]
    if VALUE_WITHHELD in pair and None not in pair:  # the other is a value that an earlier release stored
        return False
    recorded_by_both = same_method or pair.name in _ALWAYS_RECORDED or not pair.name.startswith("MLX_")
    return pair.before != pair.after and (recorded_by_both or None not in pair)

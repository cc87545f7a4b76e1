"""Whether two sides compute the same, by the relative RMS error of each array."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pytest_mlx.results.outputs import RETURNED, UNCHECKED, Output, Part, Parts
from pytest_mlx.results.records import Cause, Finding

# Six roundings, since exp() and long chains enlarge one. In float32 the order of a long sum matters more.
_ROUNDING = {"bfloat16": 6 * 2**-7, "float16": 6 * 2**-10, "float32": 6 * 2**-14}
_MOST_GAIN = 4  # how many times a module may enlarge its arguments' error


def compare_outputs(now: Sequence[Output], base: Sequence[Output], is_edited: bool = False) -> Finding:
    """Return the finding on each side's first output. The last ones repeat it, and may locate a change."""
    after, before, again = now[0], base[0], base[-1]
    if after.error or before.error:
        return _unknown("unreadable", after.error or before.error)
    for path, part in after.parts.items():
        if all(_is_broken(part, one.parts, path) for one in base):
            sites = [site for key, site in now[-1].non_finite.items() if key not in again.non_finite]
            causes = tuple(Cause("broken", *site[:3], source=site.source) for site in sites[:1])
            return Finding("output", "broken", fails=True, details=(path,), causes=causes)

    paths, lost = list[str](), list[str]()
    for path, part in {**after.parts, **before.parts}.items():
        if path.startswith(RETURNED):
            # A Python float that does not repeat is taken for a clock.
            if not (part.may_be_clock and again.parts.get(path, part) != part):
                paths.append(path)
        elif (
            path in after.inputs and path in before.inputs and (path in after.parts) != (path in before.parts)
        ):
            paths.append(path)  # only one side updates it
        elif path in before.parts:  # state is the code's own affair, so it counts where both lay it out alike
            is_alike = path in after.parts and after.parts[path].shape == part.shape
            (paths if is_alike else lost).append(path)
    rounding = max(_ROUNDING.get(dtype, 0) for dtype in {"float32", *after.dtypes, *before.dtypes})
    # The stricter applies, so that a change cannot widen its own.
    tolerance = min(rounding if one.tolerance is None else one.tolerance for one in (after, before))
    finding = _compare(after, before, paths, tolerance)

    if finding.status == "same":
        if lost:
            return _unknown("other_state", lost[0])
        if before.parts and not paths:
            return _unknown("unrepeatable", RETURNED)
        return finding if paths else Finding("output", "absent")
    if is_edited:
        return _unknown("own_code")
    for path, checksum in before.inputs.items():
        if after.inputs.get(path) != checksum:
            return _unknown("other_inputs", path)
    repeat = _compare(again, before, paths, tolerance)
    if repeat.status != "same":
        return _unknown("unrepeatable", *repeat.details)
    return replace(finding, details=(*finding.details, _first_module(now[-1], again, tolerance / _MOST_GAIN)))


def edited_tolerance(after: Output, before: Output) -> list[Finding]:
    if after.tolerance == before.tolerance:
        return []
    now, base = (
        {None: "the default", UNCHECKED: "None"}.get(one.tolerance, one.tolerance) for one in (after, before)
    )
    return [Finding("gate", "output_tolerance", details=(str(base), str(now)))]


def relative_error(part: Part, other: Part) -> float:
    """Return the RMS of the difference over that of the larger side; 1 if they cannot be subtracted."""
    if len({(one.shape, one.nans, one.infinities + one.fills, len(one.sample)) for one in (part, other)}) > 1:
        return 1.0
    difference = math.dist(part.sample, other.sample)
    return difference and difference / max(math.hypot(*part.sample), math.hypot(*other.sample))


def _compare(after: Output, before: Output, paths: list[str], tolerance: float) -> Finding:
    """Return the first place at which tokens part; or else the largest error, each array judged by itself."""
    worst, worst_path = 0.0, ""
    for path in paths:
        part, other = after.parts.get(path), before.parts.get(path)
        if part == other:
            continue
        if not (part and other):
            return Finding("output", "changed", why="other_parts", details=(path,))
        must_be_equal = part.is_exact and other.is_exact and not (after.tolerance and before.tolerance)
        if must_be_equal and part.sample != other.sample:
            return Finding("output", "changed", why="tokens", details=(path + _position(part, other),))
        if part.shape != other.shape:
            return Finding("output", "changed", why="other_parts", details=(path,))
        worst, worst_path = max((worst, worst_path), (relative_error(part, other), path))
    status = "changed" if worst > tolerance else "same"
    return Finding("output", status, worst, tolerance=tolerance, details=(worst_path,) if worst else ())


def _position(part: Part, other: Part) -> str:
    if not part.shape or len(part.sample) < math.prod(part.shape):
        return ""
    alike = [one == another for one, another in zip(part.sample, other.sample, strict=False)]
    return f"[{[*alike, False].index(False)}]"


def _first_module(after: Output, before: Output, tolerance: float) -> str:
    """Return the first module whose result differs by more than its arguments explain."""
    for key, call in after.modules.items():
        given, result = map(_largest_error, call, before.modules.get(key, call))
        if result > max(tolerance, _MOST_GAIN * given):
            return key[0]
    return ""


def _largest_error(found: Parts, expected: Parts) -> float:
    return max((relative_error(part, expected.get(path, part)) for path, part in found.items()), default=0)


def _is_broken(part: Part, base: Parts, path: str) -> bool:
    if path not in base:  # then a NaN is new unless the base has one anywhere
        return bool(part.nans) and not any(one.nans for one in base.values())
    old = base[path]
    return not old.nans and bool(part.nans or (part.infinities and not old.infinities + old.fills))


def _unknown(why: str, *details: str) -> Finding:
    return Finding("output", "unknown", why=why, details=details)

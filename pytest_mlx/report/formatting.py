"""Figures as people read them."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_mlx.judge.work import estimates
from pytest_mlx.results.records import Result, Run, parse_time

Columns = dict[str, list[str]]  # the cells under each heading
_NAMED = 2
_BINDING_SHARE = 0.1
_DENSE_FLOPS_PER_BYTE = 10  # from here on, FLOP/s say more than GB/s
_LEAST_ESTIMATE = 0.001  # a smaller rate would be shown with one digit or none


def significant(value: float) -> str:
    """At least three digits, and never an exponent."""
    for least, decimals in ((999.95, 0), (9.995, 1), (0.1, 2)):
        if value >= least:
            return f"{value:,.{decimals}f}"
    return f"{value:,.4f}" if round(value, 4) else "0"


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit that suits this time, and its length in seconds."""
    units = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6))
    return next(((unit, scale) for unit, scale in units if seconds >= 0.99995 * scale), ("ns", 1e-9))


def duration(seconds: float) -> str:
    unit, scale = time_unit(seconds)
    return f"{significant(seconds / scale)} {unit}"


def time_per_call(result: Result) -> str:
    """Empty for a benchmark that was only counted, and for a rate, which is no call's time."""
    return "" if result.seconds is None or result.rate_of else duration(result.seconds)


def per_second(result: Result) -> str:
    """Return the unit of its items' rate, like "images/s"."""
    return f"{one_line(result.unit or '')}/s"


def size(size_bytes: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= scale:
            return f"{round(size_bytes / scale, 1):g} {unit}"
    return f"{size_bytes:.0f} B"


def memory_figures(result: Result) -> dict[str, int | None]:
    names = ("peak", "total", "input", "retained", "cache")
    return {name: getattr(result, f"{name}_memory_bytes") for name in names}


class Rate(NamedTuple):
    value: float
    unit: str
    estimated: bool = False  # from the counted work

    def number(self) -> str:
        return "~" * self.estimated + significant(self.value)

    def __str__(self) -> str:
        if self.unit == "GFLOP/s" and self.value >= 1000:
            return str(Rate(self.value / 1000, "TFLOP/s", self.estimated))
        return f"{self.number()} {self.unit}"


def rates(result: Result) -> list[Rate]:
    """Every rate that applies, the most telling first."""
    if result.seconds is None:
        return []
    moved, flops = (one or 0 for one in estimates(result))
    bandwidth = Rate(moved / result.seconds / 1e9, "GB/s", estimated=True)
    compute = Rate(flops / result.seconds / 1e9, "GFLOP/s", estimated=True)
    ordered = (compute, bandwidth) if flops >= _DENSE_FLOPS_PER_BYTE * moved else (bandwidth, compute)
    return declared_rates(result) + [one for one in ordered if one.value >= _LEAST_ESTIMATE]


def declared_rates(result: Result) -> list[Rate]:
    tokens = Rate(result.tokens_per_second or 0, "tokens/s")
    bandwidth, compute = Rate(result.bandwidth_gbs or 0, "GB/s"), Rate(result.gflops or 0, "GFLOP/s")
    ordered = (tokens, compute, bandwidth) if result.bound == "compute" else (tokens, bandwidth, compute)
    items = Rate(result.items_per_second or 0, per_second(result))
    return [rate for rate in (items, *ordered) if rate.value]


def rate(result: Result) -> str:
    """Empty if nothing was declared or counted."""
    return str(next(iter(rates(result)), ""))


def binding_limit(result: Result) -> str | None:
    """None if even the nearest limit explains little of the time, which then goes to something undeclared."""
    share = result.ceiling_efficiency
    return result.bound if result.bound == "dispatch" or share is None or share >= _BINDING_SHARE else None


def percent(fraction: float) -> str:
    return f"{fraction:.0%}" if abs(fraction) >= 0.0995 else f"{fraction:z.1%}"


def signed_percent(fraction: float) -> str:
    return f"{fraction:+.0%}" if abs(fraction) >= 0.9995 else f"{fraction:+z.1%}"


def one_line(text: str) -> str:
    """With line breaks and a terminal's control characters written as escapes."""
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def flops(count: float) -> str:
    for unit, scale in (("TFLOP", 1e12), ("GFLOP", 1e9), ("MFLOP", 1e6)):
        if count >= scale:
            return f"{significant(count / scale)} {unit}"
    return f"{count:,.0f} FLOP"


def with_precision(name: str, result: Result) -> str:
    """Label the float32 matmul ceiling when it is really TF32's."""
    return f"{name} (TF32)" if result.kind == "matmul" and result.tf32 else name


def name_of(result: Result) -> str:
    """Return the id on one line; a built-in benchmark's without its file."""
    text = result.id.rpartition("::")[2] if result.kind else result.id
    return with_precision(one_line(text), result)


def name_with_values(result: Result) -> str:
    """Like "test_ops.py::test_add[256, float32]", where the id has "dtype0"."""
    if result.test and result.parameters:
        return one_line(f"{result.test}[{', '.join(result.parameters.values())}]")
    return name_of(result)


def some_of(ids: Sequence[str]) -> str:
    """Like "test_a, test_b and 3 more"."""
    names = ", ".join(one_line(one.split("::", 1)[-1]) for one in ids[:_NAMED])
    return f"{names} and {len(ids) - _NAMED} more" if len(ids) > _NAMED else names


def moment(run: Run) -> str | None:
    if not run.time:
        return None
    time = parse_time(run.time)
    return f"{time:%Y-%m-%d %H:%M} {time.tzname()}"

"""A profile as sentences and tables, which the terminal and the HTML report both show."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_mlx.counting.work import LineWork
from pytest_mlx.judge import profiles
from pytest_mlx.judge.profiles import LineTime, Total
from pytest_mlx.profiling.profile import Profile
from pytest_mlx.report.formatting import Rate, duration, one_line, percent, size
from pytest_mlx.results.records import Result

ROWS = 20  # of a table in full
_ROLES = {"compiled": " (compiled call)", "backward": " (backward pass)"}
_LEAST_SHARE = 0.01  # of the call or of the peak, for a row


class Table(NamedTuple):
    title: str
    figures: dict[str, list[str]]  # the cells under each heading
    texts: dict[str, list[str]]


def describe_profile(profile: Profile) -> list[str]:
    """Say how the call's time divides, and how far the lines can be trusted."""
    host = {"Python": profile.python_seconds, "building graphs": profile.building_seconds}
    if not all(host.values()):  # cProfile could not tell them apart
        host = {" and ".join(host): sum(host.values())}
    parts = host | {"evaluating on the device": profile.evaluating_seconds}
    shares = (f"{name} {duration(seconds)} ({_share(seconds, profile)})" for name, seconds in parts.items())
    sentences = [f"One call takes {duration(profile.seconds)}: {', '.join(shares)}."]
    if profile.covered < 1:
        sentences.append(f"The lines cover the first {percent(profile.covered)} of its operations.")
    if profile.dispatch_bound:
        sentences.append(
            "It is bound by dispatch: its operations are too short to time, so lines are ranked by count."
        )
    elif profile.stacks:
        total = profiles.timed_seconds(profile)
        sentences.append(f"The lines add up to {duration(total)}, {_share(total, profile)} of the call.")
        if profile.untimed_seconds >= _LEAST_SHARE * profile.seconds:
            sentences.append(
                f"Of that, {duration(profile.untimed_seconds)} is in lines too short to time singly."
            )
    return sentences


def profile_tables(result: Result, rows: int) -> Iterator[Table]:
    """Yield each table that has anything to show, with its top rows."""
    assert result.profile is not None
    profile, counted = result.profile, result.work.by_line if result.work else {}

    def is_shown(total: Total) -> bool:
        return profile.dispatch_bound or total.seconds > 0

    lines = [line for line in profiles.by_line(profile, result.work) if is_shown(line.total)][:rows]
    figures = _figures([line.total for line in lines], profile) | _rates(lines)
    places = [(line.frame.key + _ROLES.get(line.role, ""), line.frame.source) for line in lines]
    modules = [pair for pair in profiles.by_module(profile).items() if is_shown(pair[1])][:rows]
    functions = [one for one in profile.functions if one.seconds >= _LEAST_SHARE * profile.seconds][:rows]

    def counted_table(
        title: str, heading: str, of: Callable[[LineWork], int], show: Callable[[int], str]
    ) -> Table:
        least = _LEAST_SHARE * sum(map(of, counted.values()))
        top = sorted((key for key in counted if of(counted[key]) > least), key=lambda key: -of(counted[key]))[
            :rows
        ]
        cells = [show(of(counted[key])) for key in top]
        return Table(title, {heading: cells}, _places([(key, counted[key].source) for key in top]))

    unread = [(profile.frames[index].key, profile.frames[index].source) for index in profile.unread_state]
    tables = [
        Table("the device, by line", figures, _places(places)),
        Table(
            "the device, by module",
            _figures([total for _, total in modules], profile),
            {"module": [one_line(name) for name, _ in modules]},
        ),
        Table(
            "Python, by function",
            _times([function.seconds for function in functions], profile),
            {
                "function": [one_line(function.function) for function in functions],
                "line": [one_line(f"{function.path}:{function.line}") for function in functions],
            },
        ),
        counted_table("memory at the peak, estimated", "held", lambda line: line.peak_bytes, size),
        counted_table("waits for the device", "waits", lambda line: line.waits, "{:,}".format),
        Table(
            "state that no output reads: unless evaluated, its graph grows with each call",
            {},
            _places(unread[:rows]),
        ),
    ]
    yield from (table for table in tables if any(table.texts.values()))


def _share(seconds: float, profile: Profile) -> str:
    return percent(seconds / profile.seconds if profile.seconds else 0)


def _times(times: list[float], profile: Profile) -> dict[str, list[str]]:
    return {"time": list(map(duration, times)), "of call": [_share(seconds, profile) for seconds in times]}


def _figures(totals: list[Total], profile: Profile) -> dict[str, list[str]]:
    if profile.dispatch_bound:
        return {"operations": [f"{total.operations:,}" for total in totals]}
    return _times([total.seconds for total in totals], profile)


def _rates(lines: list[LineTime]) -> dict[str, list[str]]:
    rates = [line.rate for line in lines]
    columns = {
        "rate": [str(Rate(rate.value, rate.unit, estimated=True)) if rate else "" for rate in rates],
        "of ceiling": [percent(rate.ceiling_share) if rate else "" for rate in rates],
    }
    return columns if any(rates) else {}


def _places(places: list[tuple[str, str]]) -> dict[str, list[str]]:
    return {"line": [one_line(key) for key, _ in places], "source": [one_line(text) for _, text in places]}

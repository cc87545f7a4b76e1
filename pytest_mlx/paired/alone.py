"""Counting one side's benchmarks in a fresh process, with no other side."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_mlx.paired import turns
from pytest_mlx.paired.messages import Finished, Offer, RunTest
from pytest_mlx.paired.process import Launcher, SideError
from pytest_mlx.paired.sides import Side


@dataclass
class Counted:
    benchmarks: dict[str, Offer] = field(default_factory=dict)  # by id
    errors: dict[str, str] = field(default_factory=dict)  # by test: why it failed or was skipped
    versions: dict[str, str] = field(default_factory=dict)


def count(start: Launcher, side: Side, tests: Sequence[str]) -> Counted:
    """Run tests in one process, and in another after a crash. The invocation should be `count_only`."""
    found, remaining = Counted(), list(tests)

    def heard(_: Side, reply: Offer | Finished) -> None:
        if isinstance(reply, Offer):
            found.benchmarks[reply.id] = reply
        elif ending := reply.failure or reply.skipped:
            found.errors[remaining[0]] = ending

    while remaining:
        try:
            with start(side) as worker:
                found.versions = (collected := worker.collected).versions
                for test in [test for test in remaining if test not in collected.tests]:
                    found.errors[test] = collected.error_of(test) or "it has no such test"
                    remaining.remove(test)
                while remaining:
                    following = remaining[1] if remaining[1:] else None
                    list(turns.alone(worker, RunTest(remaining[0], following), heard))
                    del remaining[0]
        except SideError as error:
            found.errors |= dict.fromkeys([error.test] if error.test else remaining, str(error))
            remaining = [test for test in remaining if test not in found.errors]
    return found

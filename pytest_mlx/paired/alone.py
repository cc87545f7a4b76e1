"""Counting one side's benchmarks in a fresh process, with no other side."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_mlx.paired import turns
from pytest_mlx.paired.messages import Finished, Offer, RunTest
from pytest_mlx.paired.process import Launcher, SideError
from pytest_mlx.paired.sides import Side


@dataclass
class Counted:
    offers: dict[str, list[Offer]] = field(default_factory=dict)  # by test, unless it has an error
    errors: dict[str, str] = field(default_factory=dict)  # by test: why it failed or was skipped


def count(start: Launcher, side: Side, tests: Sequence[str]) -> Counted:
    """Run tests in one process, and in another after a crash. The invocation should be `count_only`."""
    found, remaining = Counted(), list(tests)

    def heard(_: Side, reply: Offer | Finished) -> None:
        if isinstance(reply, Offer):
            found.offers.setdefault(remaining[0], []).append(reply)
        elif reply.failure or remaining[0] not in found.offers:  # one that reads its timings is skipped after
            found.errors[remaining[0]] = reply.failure or reply.skipped or "it reaches no benchmark"

    while remaining:
        try:
            with start(side) as worker:
                collected = worker.collected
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
    found.offers = {test: offers for test, offers in found.offers.items() if test not in found.errors}
    return found

"""How often compare()'s interval holds 1.0 for equal work, and how often it finds 10% more work."""

import argparse

import mlx.core as mx

from pytest_mlx.hardware import detect_hardware
from pytest_mlx.measure.comparison import Comparison, compare
from pytest_mlx.measure.device import Target, default_device_name, measuring_on
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.workload import Workload


def trial(target: Target, baseline_steps: int, candidate_steps: int, max_seconds: float) -> Comparison:
    x = mx.random.normal((1 << (24 if target.name == "gpu" else 14),))

    def sines(steps: int) -> mx.array:
        y = x
        for _ in range(steps):
            y = mx.sin(y)
        return y

    with measuring_on(target):
        sides = [Workload(sines, (steps,)) for steps in (baseline_steps, candidate_steps)]
        for side in sides:
            side.first_call()
        return compare(*sides, StoppingRule(max_seconds=max_seconds))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--max-time", type=float, default=StoppingRule.max_seconds)
    arguments = parser.parse_args()
    target, trials = Target(detect_hardware(), default_device_name()), range(arguments.trials)
    held = sum(
        one.low <= 1 <= one.high for one in (trial(target, 10, 10, arguments.max_time) for _ in trials)
    )
    print(f"equal work: the interval held 1.0 in {held} of {len(trials)}", flush=True)
    found = sum(trial(target, 10, 11, arguments.max_time).high < 1 for _ in trials)
    print(f"10% more work: found in {found} of {len(trials)}")


if __name__ == "__main__":
    main()

import math
import random

import pytest

from pytest_mlx.judge import trends


def find_steps(seconds, last_is_confirmed=False):
    return trends.find_steps(seconds, last_is_confirmed, trends.noise_of(seconds))


def noisy(levels, seed, noise=0.015):
    generator = random.Random(seed)
    return [level * math.exp(generator.gauss(0, noise)) for level in levels]


@pytest.mark.parametrize(
    ("seconds", "steps"),
    [
        ([], []),
        ([1], []),
        ([1] * 5 + [1.1] * 3 + [1] * 3, [5, 8]),
        ([1] * 5 + [3] + [1] * 5, []),
        ([1] * 5 + [1.03] * 5, []),
        ([1] * 5 + [2], []),
        ([1] * 3 + [2] * 2, [3]),
        ([1, 1, 2, 2], [2]),
    ],
)
def test_steps(seconds, steps):
    assert find_steps(seconds) == steps


def test_a_verdict_confirms_a_step_at_the_last_run():
    assert find_steps([1] * 5 + [1.1], last_is_confirmed=True) == [5]


def test_a_step_is_placed_exactly_in_noise():
    exact = sum(find_steps(noisy([1] * 30 + [1.1] * 30, seed)) == [30] for seed in range(200))
    assert exact >= 190


@pytest.mark.parametrize("noise", [0.015, 0.1])
def test_noise_alone_is_rarely_a_step(noise):
    assert sum(bool(find_steps(noisy([1] * 100, seed, noise))) for seed in range(200)) <= 4


def test_a_slow_drift_shows():
    assert find_steps([1.002**index for index in range(100)])

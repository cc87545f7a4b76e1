"""The error rates hold when pairs are added until there is a verdict."""

import math
import random
from collections import Counter

import pytest

from pytest_mlx.judge.pairs import HIGH_ERROR, LOW_ERROR, MIN_PAIRS, paired_interval
from pytest_mlx.judge.verdicts import classify

MOST_PAIRS = 20
NOISES = {
    "steady": lambda rng: rng.gauss(0, 0.02),
    "noisy": lambda rng: rng.gauss(0, 0.2),
    "long-tailed": lambda rng: rng.gauss(0, 0.4 if rng.random() < 0.15 else 0.07),
    "lucky processes": lambda rng: rng.gauss(0, 0.02) + 0.15 * ((rng.random() < 0.3) - (rng.random() < 0.3)),
}


def verdicts(noise, change, trials, tolerance=0.05):
    rng, found = random.Random(0), Counter()
    for _ in range(trials):
        ratios = [math.log1p(change) + noise(rng) for _ in range(MOST_PAIRS)]
        looks = (classify(paired_interval(ratios[:n], tolerance)) for n in range(MIN_PAIRS, MOST_PAIRS + 1))
        found[next((one for one in looks if one != "inconclusive"), "inconclusive")] += 1
    return found


def at_most(rate, trials):
    """The count that a true rate stays under, all but once in a few hundred seeds."""
    return rate * trials + 3 * math.sqrt(rate * trials)


@pytest.mark.parametrize("noise", NOISES)
def test_unchanged_code_is_seldom_slower_even_with_no_tolerance_to_hide_behind(noise):
    assert verdicts(NOISES[noise], 0, 3000, tolerance=0)["slower"] <= at_most(LOW_ERROR, 3000)


@pytest.mark.parametrize("noise", NOISES)
def test_twice_the_tolerance_is_seldom_the_same(noise):
    assert verdicts(NOISES[noise], 0.1, 400)["same"] <= at_most(HIGH_ERROR, 400)


def test_a_steady_machine_gets_an_answer():
    assert verdicts(NOISES["steady"], 0, 200)["same"] >= 198
    assert verdicts(NOISES["steady"], 0.1, 200)["slower"] >= 198
    assert verdicts(NOISES["steady"], -0.1, 200)["faster"] >= 198


def test_a_wild_pair_only_delays_the_answer():
    ratios = [3.0, *(math.log(1.2) + 0.01 * (-1) ** n for n in range(7))]
    assert classify(paired_interval(ratios[:MIN_PAIRS], 0.05)) == "inconclusive"
    assert paired_interval(ratios, 0.05).estimate == pytest.approx(0.2, abs=0.01)
    assert classify(paired_interval(ratios, 0.05)) == "slower"


def test_the_interval_is_finite_and_holds_its_estimate():
    rng = random.Random(0)
    for _ in range(200):
        scale = rng.choice([0, 1e-9, 1, 20])
        found = paired_interval([rng.uniform(-scale, scale) for _ in range(rng.randint(MIN_PAIRS, 60))], 0.05)
        assert -1 <= found.low <= found.estimate <= found.high < math.inf

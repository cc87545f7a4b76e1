"""--mlx-isolate: each test starts from the same random state, and leaves MLX's settings as it found them."""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import pytest

from pytest_mlx.machine.current import real_machine

TEST_SEED = 0
# Another, or a test would draw the very numbers that its module's fixture drew.
WIDER_FIXTURE_SEED = 1


class Isolation:
    def __init__(self, config: pytest.Config) -> None:
        self._seeders: list[Callable[[int], object]] = [random.seed, np.random.seed]
        self._settings_kept: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if real_machine(config).backend:
            import mlx.core as mx

            from pytest_mlx.measure.device import settings_kept

            self._seeders.append(mx.random.seed)
            self._settings_kept = settings_kept

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._seed(WIDER_FIXTURE_SEED)

    # A fixture, so that it comes after those of wider scope, whose settings must last, and before the rest.
    @pytest.fixture(autouse=True)
    def _mlx_isolate(self) -> Iterator[None]:
        self._seed(TEST_SEED)
        with self._settings_kept():
            yield

    def _seed(self, seed: int) -> None:
        for seeder in self._seeders:
            seeder(seed)

"""--mlx-isolate: each test starts from the same random state, and leaves MLX's settings as it found them."""

import contextlib
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest

from pytest_mlx.machine.current import real_machine

TEST_SEED = 0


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
    def pytest_fixture_setup(self, fixturedef: "pytest.FixtureDef[Any]", request: Any) -> None:
        """Seed a wider fixture by its name, so that its numbers are its own, whichever test asks first."""
        if request.scope != "function":
            name = f"{fixturedef.baseid}::{fixturedef.argname}[{request.param_index}]"
            self._seed(zlib.crc32(name.encode(errors="replace")))

    # A fixture, so that it comes after those of wider scope, whose settings must last, and before the rest.
    @pytest.fixture(autouse=True)
    def _mlx_isolate(self) -> Iterator[None]:
        self._seed(TEST_SEED)
        with self._settings_kept():
            yield

    def _seed(self, seed: int) -> None:
        for seeder in self._seeders:
            seeder(seed)

"""Starting a test alike, whichever ran before it: a benchmark always, any test under --mlx-isolate."""

import contextlib
import functools
import random
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pytest

from pytest_mlx.machine.current import real_machine

if TYPE_CHECKING:
    from pytest_mlx.measure.state import WeakArrays

TEST_SEED = 0
_HAS_BEGUN = pytest.StashKey[bool]()
_FRESH_POSITION = 624  # a Mersenne Twister's, until it has drawn a number
Reseed = Callable[[], object]


class Isolation:
    def __init__(self, config: pytest.Config, every_test: bool) -> None:
        self._every_test, self._has_mlx = every_test, bool(real_machine(config).backend)
        # The seeds that a module has set as it was imported, by its node, or a wider fixture, by its name.
        self._own_seeds: dict[object, list[Reseed]] = {}
        self._fixture_arrays: dict[str, WeakArrays] = {}
        self._benchmark_fixtures: set[str] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        with self._seeded(collector, collector.name):
            return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        names = getattr(item, "fixturenames", ())
        if "mlx_benchmark" in names or item.get_closest_marker("mlx_benchmark"):
            self._benchmark_fixtures.update(names)

    def pytest_collection_finish(self) -> None:
        if self._has_mlx and self._benchmark_fixtures:
            from pytest_mlx.measure.state import by_id, imported, live_arrays

            imported.update(by_id(live_arrays()))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[Any]", request: Any
    ) -> Generator[None, object, object]:
        """Seed a wider fixture by its name, so that its numbers are its own, whichever test asks first."""
        if request.scope == "function":
            return (yield)
        name = fixturedef.argname
        with self._seeded(name, f"{fixturedef.baseid}::{name}[{request.param_index}]", request):
            if not (self._has_mlx and name in self._benchmark_fixtures):
                return (yield)
            from pytest_mlx.measure.state import WeakArrays, by_id, new_arrays

            with new_arrays() as (made, _):
                value = yield
            self._fixture_arrays[name] = WeakArrays(by_id(made))
            return value

    def pytest_fixture_post_finalizer(self, fixturedef: "pytest.FixtureDef[Any]") -> None:
        self._own_seeds.pop(fixturedef.argname, None)

    # A fixture, so that it comes after those of wider scope, whose settings must last, and before the rest.
    @pytest.fixture(autouse=True)
    def _mlx_isolate(self, request: pytest.FixtureRequest) -> Iterator[None]:
        is_benchmark = "mlx_benchmark" in request.fixturenames
        if is_benchmark or self._every_test:
            self._seed(TEST_SEED, request)
        with contextlib.ExitStack() as stack:
            if self._has_mlx and is_benchmark:
                used = (self._fixture_arrays.get(name, ()) for name in request.fixturenames)
                begin_benchmark(request.node, frozenset().union(*used))
            if self._has_mlx and self._every_test:
                from pytest_mlx.measure.device import settings_kept

                stack.enter_context(settings_kept())
            yield

    @contextlib.contextmanager
    def _seeded(self, owner: object, name: str, request: Any = None) -> Iterator[None]:
        """Seed by `name`. Note each seed that the code inside sets and leaves unused, for later."""
        self._seed(zlib.crc32(name.encode(errors="replace")), request)
        ours = self._unused_seeds()
        yield
        self._own_seeds[owner] = [reseed for key, reseed in self._unused_seeds().items() if key not in ours]

    def _seed(self, seed: int, request: Any) -> None:
        random.seed(seed)
        np.random.seed(seed)
        if self._has_mlx:
            import mlx.core as mx

            mx.random.seed(seed)
        for owner in [request.node.getparent(pytest.Module), *request.fixturenames] if request else []:
            for reseed in self._own_seeds.get(owner, ()):
                reseed()

    def _unused_seeds(self) -> dict[object, Reseed]:
        """Return, by its state, how to restore each generator that has drawn nothing since it was seeded."""
        seeds: dict[object, Reseed] = {}
        python = random.getstate()
        if python[1][-1] == _FRESH_POSITION:
            seeds[python] = functools.partial(random.setstate, python)
        numpy: Any = np.random.get_state(legacy=False)
        if numpy["state"].get("pos") == _FRESH_POSITION:
            seeds[numpy["state"]["key"].tobytes()] = functools.partial(np.random.set_state, numpy)
        if self._has_mlx:
            import mlx.core as mx

            # A seed is the two halves of the key, and a draw leaves both random.
            high, low = mx.random.state[0].tolist()  # type: ignore[index]
            if not high:
                seeds[low] = functools.partial(mx.random.seed, low)
        return seeds


def begin_benchmark(item: pytest.Item, of_its_fixtures: frozenset[int] = frozenset()) -> None:
    """Set aside the arrays that exist before a test, except those with these ids. Do so once a test."""
    import mlx.core as mx

    from pytest_mlx.measure.state import live_arrays, set_aside

    if _HAS_BEGUN not in item.stash:
        item.stash[_HAS_BEGUN] = True
        item.addfinalizer(functools.partial(item.stash.__delitem__, _HAS_BEGUN))  # a test may be run again
        set_aside.clear()
        set_aside.update({id(one): one for one in live_arrays() if id(one) not in of_its_fixtures})
        mx.clear_cache()  # a cached buffer may be larger than the one asked for

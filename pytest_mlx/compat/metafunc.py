"""What pytest knows of a test's fixtures while it is being parametrized."""

from collections.abc import Sequence
from typing import Any

import pytest


def is_parametrized(metafunc: pytest.Metafunc, name: str) -> bool:
    """Return whether a marker or another plugin has already given this argument its values."""
    return any(name in call.params for call in getattr(metafunc, "_calls", ()))


def fixture_definitions(metafunc: pytest.Metafunc, name: str) -> Sequence[Any] | None:
    """Return the fixtures of that name, the nearest to the test last; None if pytest no longer tells."""
    definitions = getattr(metafunc, "_arg2fixturedefs", None)
    return None if definitions is None else definitions.get(name, ())

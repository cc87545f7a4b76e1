"""Adjustments to test items and their outcomes that pytest has no public way to make."""

import contextlib
from typing import NoReturn

import pytest


def reparse_id(item: pytest.Item) -> None:
    """From 9.2, pytest holds an id in parts, and --lf compares them with those that it parses from text."""
    with contextlib.suppress(AttributeError):
        setattr(item, "_id", getattr(item, "_id").parse(item.nodeid))  # noqa: B009, B010


def skip_at_test(reason: str) -> NoReturn:
    """Skip, with the test's own line as the place of the skip."""
    __tracebackhide__ = True
    skipped = pytest.skip.Exception(reason)
    skipped._use_item_location = True
    raise skipped from None


def add_fixtures(item: pytest.Item, *names: str) -> None:
    """As if the test had named them. The cases of a parametrized test share one list, so it is copied."""
    if (known := getattr(item, "fixturenames", None)) is not None:
        item.fixturenames = [*known, *(name for name in names if name not in known)]  # type: ignore[attr-defined]

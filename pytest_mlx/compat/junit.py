"""Properties of JUnit's test suite."""

import contextlib
from collections.abc import Mapping

import pytest


def add_suite_properties(config: pytest.Config, properties: Mapping[str, str]) -> None:
    """Add them to the report. If pytest's writer has changed, the report is written without them."""
    # The record_testsuite_property fixture does nothing under xdist, nor when every test is skipped.
    with contextlib.suppress(ImportError, AttributeError):
        from _pytest.junitxml import xml_key

        if log := config.stash.get(xml_key, None):
            for name, text in properties.items():
                log.add_global_property(name, text)

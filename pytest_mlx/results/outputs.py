"""What a call has computed, as far as a comparison needs it. It goes between processes, and into no file."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_mlx.counting.work import Site

RETURNED = "output"  # begins the path of each part that is returned; the others are state
UNCHECKED = math.inf  # stands for output_tolerance=None


class Part(NamedTuple):
    """An array, a number, a list of numbers or a text."""

    shape: tuple[int, ...]
    nans: int
    infinities: int
    sample: Sequence[float]  # of bounded length, yet every finite element contributes
    is_exact: bool  # as integers and text are
    may_be_clock: bool
    fills: int = 0  # of a mask, such as -1e9, which stand for infinities


Parts = Mapping[str, Part]  # by path, like "output.0.logits"


class Output(NamedTuple):
    parts: Mapping[str, Part] = {}
    inputs: Mapping[str, int] = {}  # checksums, by path
    dtypes: frozenset[str] = frozenset()
    tolerance: float | None = None  # the option output_tolerance; None for what rounding explains
    error: str = ""  # why it could not be read
    # These two take a further call, which is made only once a difference has been found.
    modules: Mapping[tuple[str, int], tuple[Parts, Parts]] = {}  # each call's arguments and result
    non_finite: Mapping[object, Site] = {}  # by what is alike on both sides if the line has only moved

"""Taking turns, so that whatever the machine does, it does to both sides. This module needs no MLX."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def take_turns(sides: Sequence[Callable[[], T]], enough: Callable[[list[list[T]]], bool]) -> list[list[T]]:
    """Go A B, then B A, and so on, so that neither drift nor going first favours a side.

    Return each side's outcomes. `enough` is asked with those after every round.
    """
    outcomes: list[list[T]] = [[] for _ in sides]
    order = list(zip(sides, outcomes, strict=True))
    while True:
        for turn, own in order:
            own.append(turn())
        if enough(outcomes):
            return outcomes
        order.reverse()

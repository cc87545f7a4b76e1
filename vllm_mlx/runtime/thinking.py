"""Ending a model's reasoning when it has used up a budget of tokens, by the rules of vLLM's samplers."""

from collections.abc import Sequence as Seq
from dataclasses import dataclass

Marker = tuple[int, ...]


@dataclass(frozen=True)
class Markers:
    start: Marker
    end: Marker
    forced_end: Marker  # what a spent budget puts out; it may have a phrase before `end`


class ThinkingBudget:
    """One sequence's budget. It counts from the last start marker, be that in the prompt or the output."""

    def __init__(self, budget: int, markers: Markers) -> None:
        self._budget = budget
        self._markers = markers
        self._scanned = 0
        self._last = -1, -1  # where the last start and the last end marker begin

    def may_be_spent(self, tokens: list[int], unknown: int) -> bool:
        """Whether it can be spent after `tokens` and so many more, whatever those are."""
        self._catch_up(tokens)
        return self._budget < unknown or self._is_spent(self._last, len(tokens) + unknown)

    def forced_token(self, tokens: list[int], draft: Seq[int] = ()) -> int | None:
        """The token that must follow `tokens` and `draft`, or None while the model is free to choose."""
        if not self.may_be_spent(tokens, len(draft)):
            return None
        if draft:
            tokens = [*tokens, *draft]
        if not self._is_spent(self._find_markers(tokens), len(tokens)):
            return None
        ending = self._markers.forced_end
        begun = (count for count in range(1, len(ending)) if tuple(tokens[-count:]) == ending[:count])
        return ending[max(begun, default=0)]

    def _is_spent(self, last: tuple[int, int], length: int) -> bool:
        start, end = last
        return start > end and length - start - len(self._markers.start) >= self._budget

    def _catch_up(self, tokens: list[int]) -> None:
        self._last, self._scanned = self._find_markers(tokens), len(tokens)

    def _find_markers(self, tokens: list[int]) -> tuple[int, int]:
        def last(marker: Marker, known: int) -> int:
            for first in reversed(range(max(self._scanned - len(marker) + 1, 0), len(tokens))):
                if tokens[first] == marker[0] and tuple(tokens[first : first + len(marker)]) == marker:
                    return first
            return known

        return last(self._markers.start, self._last[0]), last(self._markers.end, self._last[1])

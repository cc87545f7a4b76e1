"""N-gram drafts: guessing that a sequence goes on as it did when its last tokens came before."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median_high
from weakref import WeakKeyDictionary

from vllm_mlx.runtime.sequence import Sequence

# A pass with a draft can cost twice a plain one, so a draft has failed unless so many tokens were right.
USEFUL_TOKENS = 2


@dataclass
class _History:
    text: str = ""  # a character for each token, so that str.rfind does the search
    failures: int = 0  # in a row


class NgramDrafter:
    """Looks for the last `longest` down to `shortest` tokens, and drafts up to `tokens` that followed.

    Each failed draft makes the next need a match of one token more. Drafts so become rare in new text, and
    are back a few tokens after it starts to repeat.
    """

    def __init__(self, tokens: int, shortest: int, longest: int) -> None:
        self.tokens = tokens
        self._shortest, self._longest = shortest, longest
        self._histories: WeakKeyDictionary[Sequence, _History] = WeakKeyDictionary()

    def draft(self, sequence: Sequence) -> list[int]:
        """What may follow `sequence.tokens`, after the latest of the longest matches. It may be empty."""
        history = self._histories.setdefault(sequence, _History())
        history.text += "".join(map(chr, sequence.tokens[len(history.text) :]))
        text, first, needed = history.text, None, self._shortest + history.failures
        for size in range(needed, max(needed, self._longest) + 1):
            found = text.rfind(text[-size:], 0, len(text) - 1)
            if found < 0:
                break
            first = found + size
        if first is None:
            return []
        # A match that runs into the end is a loop, which is taken to go on.
        return (sequence.tokens[first : first + self.tokens] * self.tokens)[: self.tokens]

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Note how many tokens of a draft were right."""
        history = self._histories[sequence]
        history.failures = 0 if accepted >= min(drafted, USEFUL_TOKENS) else history.failures + 1


def worth_verifying(drafts: Iterable[list[int]]) -> list[list[int]]:
    """Every row of a pass is padded to the longest draft, so cut them to what half the rows can fill."""
    drafts = list(drafts)
    width = median_high(map(len, drafts))
    return [draft[:width] for draft in drafts] if width else []


def accept(draft: list[int], sampled: list[int]) -> list[int]:
    """The sampled tokens that count: up to and with the first that the draft does not have."""
    wrong = (place for place, token in enumerate(draft) if token != sampled[place])
    return sampled[: next(wrong, len(draft)) + 1]

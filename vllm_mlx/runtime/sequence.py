"""What the runtime knows about a request."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_mlx.runtime.images import Image
from vllm_mlx.runtime.lora import Lora
from vllm_mlx.runtime.thinking import ThinkingBudget


@dataclass(frozen=True)
class SamplingOptions:
    """How a request's tokens are chosen and reported. The defaults are greedy and report nothing."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_tokens: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    max_tokens: int = sys.maxsize
    stop_tokens: tuple[int, ...] = ()  # held back until there are min_tokens
    logprobs: int | None = None  # how many of the likeliest tokens to report
    logprob_tokens: tuple[int, ...] = ()  # report these instead of the likeliest
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int = 0

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Span:
    """The tokens from `start` up to `end` of one row, among those that its `step` computes."""

    block_tables: list[list[int]]
    start: int
    end: int
    step: range
    advances_state: bool = True  # false for a token that will run again
    images: tuple[Image, ...] = ()
    lora: Lora | None = None
    arrival_length: int = 0


@dataclass(eq=False)
class Sequence:
    """A request's tokens, and the pool blocks that a scheduler gave each group of layers for them."""

    id: str
    tokens: list[int]
    prompt_length: int
    block_tables: list[list[int]]
    num_computed_tokens: int = 0
    options: SamplingOptions = field(default_factory=SamplingOptions)
    num_scheduled_tokens: int = 0  # in the step that is being queued
    in_flight: int = 0  # tokens sampled on the device and not yet in `tokens`
    images: tuple[Image, ...] = ()
    num_replayed_tokens: int = 0  # those that the next step computes again, beyond the scheduler's count
    lora: Lora | None = None
    second_segment: range = range(0)  # the tokens of type 1: for a reranker, the document's
    thinking: ThinkingBudget | None = None
    arrival_length: int = field(init=False)  # LongRoPE chooses its table by this

    def __post_init__(self) -> None:
        self.arrival_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def output_length(self) -> int:
        return self.length - self.prompt_length

    @property
    def step(self) -> range:
        return range(self.num_computed_tokens, self.num_computed_tokens + self.num_scheduled_tokens)

    def span(self, start: int, end: int, advances_state: bool = True) -> Span:
        return Span(
            self.block_tables,
            start,
            end,
            self.step,
            advances_state,
            self.images,
            self.lora,
            self.arrival_length,
        )

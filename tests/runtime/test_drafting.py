"""Drafts change how many passes it takes, and never the tokens."""

import random

import pytest

from benchmarks.harness.scheduler import Request, Scheduler
from tests.runtime import families
from tests.runtime.families import greedy, prompt
from vllm_mlx.runtime.drafting import NgramDrafter, accept, worth_verifying
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.sequence import SamplingOptions, Sequence


class Informed:
    """A drafter that knows the outputs. Every seventh token that it drafts is wrong."""

    tokens = 4

    def __init__(self, prompts, outputs):
        self._texts = {tuple(start): start + rest for start, rest in zip(prompts, outputs, strict=True)}

    def draft(self, sequence):
        text, first = self._texts[tuple(sequence.tokens[: sequence.prompt_length])], len(sequence.tokens)
        places = range(first, min(first + self.tokens, len(text)))
        return [(text[place] + (place % 7 == 0)) % families.VOCAB for place in places]

    def observe(self, sequence, drafted, accepted):
        """It never backs off."""


def sequence_of(tokens):
    return Sequence("a", list(tokens), len(tokens), [])


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 4, 5, 2], []),
        ([1, 2, 7, 7, 7, 1, 2, 8, 8, 9, 1, 2], [8, 8, 9]),
        ([0, 1, 2, 7, 7, 6, 1, 2, 8, 8, 0, 1, 2], [7, 7, 6]),
        ([1, 2, 1, 2], [1, 2, 1]),
        ([0xD800, 262_000, 3, 4, 5, 0xD800, 262_000], [3, 4, 5]),
        ([1], []),
    ],
    ids=["match", "too short", "latest", "longest", "loop", "large tokens", "one token"],
)
def test_what_is_drafted(tokens, expected):
    assert NgramDrafter(3, shortest=2, longest=3).draft(sequence_of(tokens)) == expected


def test_drafts_become_rare_in_noise_and_return_when_it_repeats():
    drafter, sequence = NgramDrafter(4, 1, 1), sequence_of([0])
    noise = random.Random(0).choices(range(10), k=1000)

    def count_drafts(text):
        count = 0
        for place, token in enumerate(text):
            if draft := drafter.draft(sequence):
                drafter.observe(sequence, len(draft), len(accept(draft, text[place:] + [-1] * 5)) - 1)
                count += 1
            sequence.tokens.append(token)
        return count

    assert count_drafts(noise) < 20
    assert count_drafts(noise[:100]) > 70


def test_a_few_drafts_do_not_widen_a_whole_batch():
    assert worth_verifying([[1, 2], [], []]) == []
    assert worth_verifying([[1, 2, 3], [4], []]) == [[1], [4], []]


def test_nothing_counts_after_the_first_wrong_token():
    assert accept([1, 2, 3], [1, 9, 3, 4]) == [1, 9]
    assert accept([1], [1, 2, 3, 4]) == [1, 2]
    assert accept([], [1, 2]) == [1]


def check(module, requests, expected, **limits):
    scheduler = Scheduler(prepare(module), **{"pool_tokens": 2048} | limits)
    scheduler.runner.drafter = Informed([request.prompt for request in requests], expected)
    assert scheduler.generate(requests) == expected
    assert 0 < scheduler.accepted < scheduler.drafted
    return scheduler


@pytest.mark.parametrize(
    ("family", "workspace"),
    [
        *((name, 2048) for name in ("llama-4bit", "gemma3-window", "gpt-oss-sinks", "deepseek-latent")),
        *((name, 0) for name in ("llama", "gemma3-window")),
    ],
)
def test_greedy_tokens_equal_mlx_lms(family, workspace):
    module = families.module(family)
    work = [(prompt(1), 9), (prompt(5, 1), 20), (prompt(33, 3), 14)]
    expected = [greedy(module, *job) for job in work]
    check(module, [Request(*job) for job in work], expected, workspace_tokens=workspace)


def test_a_row_outgrows_its_dense_columns():
    module = families.module("gemma3-window")
    check(module, [Request(prompt(240), 50)], [greedy(module, prompt(240), 50)])


def test_random_outputs_with_penalties_and_preemption():
    def requests():
        options = {"frequency_penalty": 1.0, "repetition_penalty": 1.2, "top_k": 20}
        return [
            Request(prompt(30, seed), 40, SamplingOptions(0.8, seed=seed, **options)) for seed in range(4)
        ]

    module = families.module("llama")
    expected = Scheduler(prepare(module), 2048).generate(requests())
    assert check(module, requests(), expected, pool_tokens=160, workspace_tokens=2048).preemptions > 0

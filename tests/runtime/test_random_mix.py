"""Arrivals, follow-up turns and preemption at random, with dense rows in a tight pool."""

import random

import pytest

from benchmarks.harness.scheduler import Request, Scheduler
from tests.runtime import families
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.runner import Runner

REQUESTS, LONGEST = 14, 112


def run_mix(family, seed):
    """The requests whose output is not the model's greedy one, and the scheduler that ran them."""
    module, draw = families.module(family), random.Random(seed)
    scheduler = Scheduler(prepare(module), 2048, step_tokens=48, block_size=16)
    scheduler.blocks.take(len(scheduler.blocks.free) - scheduler.layout.blocks_needed(LONGEST, 48) - 2)
    requests = []
    for _ in range(REQUESTS):
        turns = [old.prompt + old.output for old in requests if len(old.prompt + old.output) < LONGEST - 55]
        history = draw.choice(turns) if turns and draw.random() < 0.5 else []
        text = draw.choices(range(3, families.VOCAB), k=draw.randint(1, 20))
        requests.append(Request(history + text, draw.randint(2, 35)))
        scheduler.submit(requests[-1:])
        for _ in range(draw.choice([0, 0, 2, 6, 15])):
            scheduler.step()
    scheduler.generate([])
    assert [len(request.output) for request in requests] == [request.max_tokens for request in requests]
    wrong = [each for each in requests if each.output != families.likeliest(module, each.prompt, each.output)]
    return wrong, scheduler


@pytest.mark.parametrize("family", ["llama", "gemma3-window", "lfm2"])
def test_every_token_is_right(family, each_device):
    wrong, scheduler = run_mix(family, seed=each_device)
    assert not wrong
    assert scheduler.hit_tokens > 0
    assert scheduler.preemptions > 0


@pytest.mark.parametrize("each_device", ["cuda"], indirect=True)
def test_the_mix_catches_rows_that_write_to_blocks_they_have_lost(each_device, monkeypatch):
    monkeypatch.setattr(Runner, "_claim", lambda *arguments: None)
    wrong, _ = run_mix("lfm2", seed=each_device)
    assert wrong

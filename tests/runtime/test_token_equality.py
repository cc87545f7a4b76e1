"""Greedy float32 tokens equal mlx-lm's, however the work is cut up."""

import mlx.core as mx
import pytest

from benchmarks.harness.scheduler import Request, Scheduler
from tests.runtime import families
from tests.runtime.families import greedy, likeliest, prompt
from vllm_mlx.runtime.model import prepare

RAGGED = [(1, 9), (5, 13), (16, 3), (33, 6), (33, 1), (59, 12)]


@pytest.fixture(params=families.CONFIGS)
def module(request):
    return families.module(request.param)


# Every family runs the two tests that mix the most. The others need one family for each kind of cache.
each_kind = pytest.mark.parametrize(
    "module",
    ["llama", "gemma2-one-mask", "gemma3-window", "deepseek-latent", "lfm2", "falcon-h1"],
    indirect=True,
)


def check(module, work, scheduler=None, **limits):
    scheduler = scheduler or Scheduler(prepare(module), **{"pool_tokens": 2048, "block_size": 16} | limits)
    expected = [greedy(module, tokens, count) for tokens, count in work]
    assert scheduler.generate([Request(tokens, count) for tokens, count in work]) == expected
    return scheduler


def ragged():
    return [(prompt(length, seed), count) for seed, (length, count) in enumerate(RAGGED)]


def test_the_models_notice_their_context(module):
    tokens = prompt(40)
    ending = tokens[28:]
    assert likeliest(module, tokens[:28], ending) != likeliest(module, prompt(28, seed=1), ending)


@each_kind
def test_alone(module):
    check(module, [(prompt(families.WINDOW - 4), 16)])


@each_kind
def test_ragged_batch_and_its_next_turns(module, each_device):
    """Finished requests' rows spoil neither the blocks that they left to the prefix cache nor other rows."""
    scheduler = check(module, ragged())
    check(module, [(tokens + prompt(2), 4) for tokens, _ in ragged()[2:4]], scheduler)
    assert scheduler.hit_tokens > 0


@pytest.mark.parametrize("each_device", ["metal"], indirect=True)
def test_chunked_prefill_beside_decoding(module, each_device):
    check(module, ragged(), step_tokens=13)


@pytest.mark.parametrize("each_device", ["cuda"], indirect=True)
def test_rows_that_do_not_fit_the_workspace(module, each_device):
    check(module, ragged(), workspace_tokens=100)


@each_kind
def test_prefix_hits_in_the_step_that_fills_them(module):
    # The first prompt's last token completes a block that the others hit.
    shared = prompt(48)
    work = [(shared + prompt(extra), 8) for extra in (0, 1, 20, 21, 5)]
    # A recurrent state is kept only at the end of a chunk: the second prompt leaves it for the other three.
    assert check(module, work).hit_tokens >= (3 * 32 if prepare(module).recurrent else 4 * 48)


@each_kind
def test_preemption(module):
    work = [(prompt(14, seed), 24) for seed in range(5)]
    scheduler = Scheduler(prepare(module), 2048, block_size=16)
    spare = len(scheduler.blocks.free) - 2 * scheduler.layout.blocks_needed(38, 16)
    scheduler.blocks.take(spare)
    assert check(module, work, scheduler).preemptions > 0


def test_rows_outgrow_their_dense_columns():
    check(families.module("gemma3-window"), [(prompt(240), 50), (prompt(200), 90)])


@pytest.mark.parametrize("family", ["llama", "gemma3-window", "falcon-h1"])
def test_prompt_longer_than_a_pass(family, monkeypatch):
    monkeypatch.setattr("vllm_mlx.runtime.prefill.PASS_TOKENS", 24)
    check(families.module(family), ragged())


def test_more_recurrent_prompts_than_passes():
    check(families.module("nemotron-h"), [(prompt(length), 3) for length in range(3, 30, 2)], block_size=None)


def test_state_and_keys_of_different_types():
    """A float32 state shares the pool with 16-bit keys. One request alone rounds as mlx-lm does."""
    module = families.sensitive(families.CONFIGS["qwen3.5"])
    module.set_dtype(mx.bfloat16)
    check(module, [(prompt(12), 24)], workspace_tokens=0)


def test_rows_split_by_length(monkeypatch):
    monkeypatch.setattr("vllm_mlx.runtime.decode.MIN_PASS_BYTES", 0)
    check(families.module("llama-4bit"), [(prompt(400), 6), *ragged()])

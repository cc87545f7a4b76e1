"""Greedy float32 tokens under vLLM's own scheduler equal mlx-lm's."""

import mlx.core as mx
import mlx_lm
import pytest

from tests.runtime import families
from tests.runtime.families import prompt
from tests.serving.engines import engine, greedy, run, tokens_of
from vllm_mlx.runtime.layout import Layout
from vllm_mlx.runtime.model import prepare

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def check(llm, family, work):
    results = run(llm, [tokens for tokens, _ in work], [greedy(count) for _, count in work])
    assert tokens_of(results) == [families.greedy(families.module(family), *job) for job in work]
    return results


def preemptions(llm):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")


@pytest.mark.parametrize(
    "family",
    [
        *("llama-4bit", "gemma4-shared-kv", "gpt-oss-sinks"),
        *("qwen3.5", "lfm2", "nemotron-h", "falcon-h1", "granite-hybrid"),
    ],
)
def test_families(start, family):
    limits = {"max_model_len": 96, "max_num_batched_tokens": 64, "max_num_seqs": 8, "block_size": 16}
    layout = Layout(prepare(families.module(family)).layers, 16)
    blocks = 2 * layout.blocks_needed(96, 128) + 1
    llm = start(family, disable_log_stats=False, num_gpu_blocks_override=blocks, **limits)
    check(llm, family, [(prompt(20), 14)])
    check(llm, family, [(prompt(length), count) for length, count in [(1, 9), (70, 5), (16, 1), (27, 8)]])

    shared = prompt(48)
    results = check(llm, family, [(shared + prompt(extra), 3) for extra in (1, 0, 2, 20)])
    hits = [result.num_cached_tokens for result in results]
    # No recurrent state is kept at token 32, which is all that the second prompt could hit.
    assert hits == [0, 0 if family in families.RECURRENT else 32, 48, 48]

    prompts = [prompt(13, seed) for seed in range(7)]
    outputs = tokens_of(run(llm, prompts, greedy(24)))
    assert outputs == [
        families.likeliest(families.module(family), *pair) for pair in zip(prompts, outputs, strict=True)
    ]
    assert preemptions(llm) > 0


@pytest.mark.parametrize(
    ("family", "options", "hit"),
    [
        ("llama", {"async_scheduling": False}, 80),
        ("llama", {"block_size": 24}, 72),
        ("gemma3-window", {}, 80),
        ("gemma3-window", {"disable_hybrid_kv_cache_manager": True}, 80),
        ("qwen3.5", {}, 64),
        ("lfm2", {"enable_prefix_caching": False}, 0),
    ],
    ids=str,
)
def test_a_prompt_hits_blocks_that_decoding_filled(start, family, options, hit):
    llm = start(family, **options)
    first = prompt(20)
    (output,) = tokens_of(check(llm, family, [(first, 70)]))
    (result,) = check(llm, family, [(first + output[:62] + prompt(3), 8)])
    assert result.num_cached_tokens == hit


def test_blocks_of_requests_that_stop_early_are_reused(start):
    # The worker runs one step ahead, so such a request has computed a token too many.
    llm = start("llama", num_gpu_blocks_override=17, max_num_seqs=4)
    prompts = [prompt(10 + seed, seed) for seed in range(24)]
    usual = [families.greedy(families.module("llama"), tokens, 24) for tokens in prompts]
    stops = [tokens[index] for index, tokens in enumerate(usual)]
    results = run(llm, prompts, [greedy(24, stop_token_ids=[stop]) for stop in stops])
    assert tokens_of(results) == [
        tokens[: tokens.index(stop) + 1] for tokens, stop in zip(usual, stops, strict=True)
    ]


@pytest.mark.parametrize("family", ["llama", "gemma3-window", "lfm2"])
def test_rows_that_go_on_after_their_requests_spoil_no_block(start, family, monkeypatch):
    """As on a GPU. The pool is so small that the longest request takes over the blocks of the shortest."""
    monkeypatch.setattr("vllm_mlx.runtime.thresholds.device", lambda: "cuda")
    layout = Layout(prepare(families.module(family)).layers, 16)
    blocks = 3 * layout.blocks_needed(40, 128) + 1
    llm = start(family, block_size=16, max_model_len=80, num_gpu_blocks_override=blocks)
    llm.collective_rpc(lambda worker: setattr(worker._runner, "_workspace_bytes", 2**24))
    work = [(prompt(20), 2), (prompt(10), 56), (prompt(14), 38)]
    outputs = tokens_of(check(llm, family, work))
    turns = [(tokens + output, 3) for (tokens, _), output in zip(work[1:], outputs[1:], strict=True)]
    assert check(llm, family, turns[:1])[0].num_cached_tokens == 64
    check(llm, family, turns[1:])


@pytest.mark.parametrize(
    ("stored", "flag", "expected"),
    [
        ("llama-4bit", "mlx-4bit", "llama-4bit"),
        ("qwen2-8bit", "mlx-8bit", "qwen2-8bit"),
        ("llama", "mlx-4bit", "llama-4bit"),
    ],
)
def test_the_quantization_flag(start, stored, flag, expected):
    check(start(stored, quantization=flag), expected, [(prompt(12), 10)])


@pytest.mark.requires_memory(4)
def test_smollm2():
    model, tokenizer = mlx_lm.load(SMOLLM)
    model.set_dtype(mx.float32)
    prompts = [tokenizer.encode(text) for text in ("The capital of France is", "One, two,")]
    with engine(SMOLLM, kv_cache_memory_bytes=2**27) as llm:
        results = run(llm, prompts, greedy(6))
    assert tokens_of(results) == [families.greedy(model, tokens, 6) for tokens in prompts]
    assert "Paris" in results[0].outputs[0].text

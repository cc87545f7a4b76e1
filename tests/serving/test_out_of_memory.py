"""A step for which MLX has no memory fails its own requests, and the engine serves the rest.

The errors are injected: MLX's CPU build does not raise when an allocation fails.
"""

import pytest

from tests.runtime import families
from tests.runtime.families import prompt
from tests.serving.engines import engine, greedy, run, tokens_of
from tests.serving.test_speculation import NGRAM
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.runner import Runner, StepOutput
from vllm_mlx.serving.scheduler import is_out_of_memory

ERRORS = [
    "[metal::malloc] Attempting to allocate 13851689216 bytes which is greater than the maximum allowed",
    "[malloc] Unable to allocate 13851689216 bytes.",
    "[METAL] Command buffer execution failed: Insufficient Memory",
    "cudaMallocAsync(&data, size, stream) failed: out of memory",
]
PLACES = {"pass": (ServedModel, "logits"), "sampler": (Runner, "sample"), "device": (StepOutput, "tokens")}
ENGINES = {
    "async": ("llama", {}),
    "sync": ("lfm2", {"async_scheduling": False}),
    "drafts": ("llama", {"speculative_config": dict(NGRAM)}),
}


@pytest.fixture(scope="module", params=ENGINES)
def served(request, checkpoint):
    family, options = ENGINES[request.param]
    with engine(checkpoint(family), max_num_seqs=2, max_num_batched_tokens=64, **options) as llm:
        yield llm, families.module(family)


def fail(monkeypatch, place, call, message):
    owner, name = PLACES[place]
    stock, made = getattr(owner, name), []

    def failing(*args, **kwargs):
        made.append(None)
        if len(made) == call:
            raise RuntimeError(message)
        return stock(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("call", [1, 4])
@pytest.mark.parametrize("place", PLACES)
def test_the_engine_serves_on(served, monkeypatch, place, call):
    llm, module = served
    llm.reset_prefix_cache()
    # They share blocks, which a failed step has announced and may not have written.
    prompts = [prompt(70) + prompt(3, seed) for seed in range(4)]
    expected = [families.greedy(module, tokens, 8) for tokens in prompts]
    fail(monkeypatch, place, call, ERRORS[0])
    results = run(llm, prompts, greedy(8))
    reasons = [result.outputs[0].finish_reason for result in results]
    assert "error" in reasons[:2]
    assert reasons[2:] == ["length"] * 2
    for output, usual, reason in zip(tokens_of(results), expected, reasons, strict=True):
        assert output == (usual[: len(output)] if reason == "error" else usual)
    assert tokens_of(run(llm, prompts[:2], greedy(8))) == expected[:2]


def test_any_other_error_is_not_hidden(start, monkeypatch):
    assert all(is_out_of_memory(RuntimeError(message)) for message in ERRORS)
    llm = start("llama")
    fail(monkeypatch, "pass", 1, "[broadcast_shapes] Shapes (2) and (3) cannot be broadcast.")
    with pytest.raises(RuntimeError, match="broadcast"):
        run(llm, [prompt(5)], greedy(2))

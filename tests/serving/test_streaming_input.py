"""A request whose prompt arrives in parts, as `AsyncLLM.generate` sends it, keeps its blocks between them."""

import pytest

from tests.runtime import families
from tests.runtime.families import prompt
from tests.serving.engines import greedy


def add(llm, name, tokens, params, resumable=False):
    engine = llm.llm_engine
    inputs = {"type": "token", "prompt_token_ids": list(tokens)}
    engine.engine_core.add_request(
        engine.input_processor.process_inputs(name, inputs, params, ("generate",), resumable=resumable)
    )


def next_answer(llm, name):
    tokens = []
    for _ in range(100):
        for output in llm.llm_engine.engine_core.get_output().outputs:
            if output.request_id == name:
                tokens += output.new_token_ids
                if output.finished:
                    return tokens
    pytest.fail(f"{name} did not finish.")


@pytest.mark.parametrize("family", ["llama", "gemma3-window", "lfm2"])
@pytest.mark.parametrize("async_scheduling", [True, False], ids=["async", "sync"])
def test_a_part_goes_on_from_the_answer_before(start, monkeypatch, family, async_scheduling):
    # As on a GPU, where a row goes on decoding after its answer.
    monkeypatch.setattr("vllm_mlx.runtime.thresholds.device", lambda: "cuda")
    llm, module = start(family, async_scheduling=async_scheduling), families.module(family)
    add(llm, "neighbour", prompt(9), greedy(200))
    tokens = []
    for seed, by_stop_token in enumerate([False, True, False, True, False]):
        part = prompt(12, seed)
        expected = families.greedy(module, tokens + part, 7)
        params = greedy(7)
        if by_stop_token:
            params = greedy(20, stop_token_ids=expected[-1:])
            expected = expected[: expected.index(expected[-1]) + 1]
        add(llm, "parts", part, params, resumable=True)
        assert next_answer(llm, "parts") == expected
        tokens += part + expected[:-1]  # vLLM drops an answer's last token

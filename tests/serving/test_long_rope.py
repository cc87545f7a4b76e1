"""With LongRoPE, each token is that of transformers for the sequence so far, on either side of the switch."""

import pytest
import torch

from benchmarks.harness.engine import add_tokenizer
from benchmarks.harness.torch_models import build_in_transformers
from tests.runtime.families import prompt
from tests.serving.engines import engine, greedy, run

ORIGINAL = 48
ROPE = {"rope_type": "longrope", "original_max_position_embeddings": ORIGINAL}
ROPE |= {"short_factor": [1.5] * 8, "long_factor": [2.0 + pair for pair in range(8)]}


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi3")
    model = build_in_transformers("phi3", rope_parameters=ROPE, sliding_window=None)
    model.save_pretrained(folder)
    return model, str(add_tokenizer(folder))


def assert_from(model, result):
    tokens, output = list(result.prompt_token_ids), result.outputs[0]
    for token, reported in zip(output.token_ids, output.logprobs, strict=True):
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0, -1].log_softmax(-1)
        assert token == expected.argmax()
        assert reported[token].logprob == pytest.approx(expected[token].item(), abs=1e-4)
        tokens.append(token)


def test_by_default_a_sequence_stays_within_the_original_length(phi3):
    model, folder = phi3
    with engine(folder, max_model_len=None) as llm:
        (result,) = run(llm, [prompt(40)], greedy(20, logprobs=0))
    assert len(result.outputs[0].token_ids) == ORIGINAL - 40
    assert_from(model, result)


@pytest.mark.parametrize("async_scheduling", [True, False])
def test_short_long_and_growing_requests_share_a_batch_and_a_prefix(phi3, async_scheduling):
    model, folder = phi3
    lengths = (20, 41, 42, 45, ORIGINAL, ORIGINAL + 1, 70)
    prompts = [prompt(70)[:length] for length in lengths]
    with engine(folder, async_scheduling=async_scheduling, max_num_batched_tokens=64, max_num_seqs=8) as llm:
        first, again = (run(llm, prompts, greedy(8, logprobs=0)) for _ in range(2))
    for result in first + again:
        assert len(result.outputs[0].token_ids) == 8
        assert_from(model, result)
    assert all(result.num_cached_tokens for result in again)


def test_drafts_need_the_original_length(phi3):
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    with (
        pytest.raises(ValueError, match=f"--max-model-len {ORIGINAL}"),
        engine(phi3[1], speculative_config=drafts),
    ):
        pass

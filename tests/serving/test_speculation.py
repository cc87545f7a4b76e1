"""With --speculative-config, vLLM returns what it returns without."""

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.runtime import families
from tests.runtime.families import prompt
from tests.serving.engines import engine, greedy, run, tokens_of

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
LIMITS = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 8}
# With so few tokens to choose from, a random model repeats itself often, but not always.
FEW = {"allowed_token_ids": [67, 68, 69], "ignore_eos": True, "max_tokens": 28}  # "a", "b" and "c"


@pytest.fixture(scope="module")
def plain(checkpoint):
    with engine(checkpoint("llama"), **LIMITS) as llm:
        yield llm


@pytest.fixture(scope="module", params=[True, False], ids=["async", "sync"])
def drafting(request, checkpoint):
    options = {"speculative_config": dict(NGRAM), "async_scheduling": request.param}
    with engine(checkpoint("llama"), disable_log_stats=False, **options, **LIMITS) as llm:
        yield llm


def metric(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def draft_counts(llm):
    return [metric(llm, f"spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft")]


def check(plain, drafting, prompts, params):
    """Both engines' results, once their tokens are equal and some drafts were right and some wrong."""
    before = draft_counts(drafting)
    expected, found = run(plain, prompts, params), run(drafting, prompts, params)
    assert tokens_of(found) == tokens_of(expected)
    accepted, drafted = (now - then for now, then in zip(draft_counts(drafting), before, strict=True))
    assert 0 < accepted < drafted
    return expected, found


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 2, "seed": 1},
        {"temperature": 0, "frequency_penalty": 0.3, "presence_penalty": 0.5, "repetition_penalty": 1.3},
        {"temperature": 0.7, "seed": 2, "bad_words": ["aab", "cc"]},
        {"temperature": 0, "stop_token_ids": [69], "min_tokens": 17},
        {"temperature": 0, "max_tokens": None},
    ],
    ids=["greedy", "seeded", "penalties", "bad words", "stop", "to the model's length"],
)
def test_tokens(plain, drafting, options):
    check(plain, drafting, [prompt(9), prompt(20)], SamplingParams(**FEW | options))


def test_logprobs(plain, drafting):
    params = [SamplingParams(temperature=0, logprobs=count, **FEW) for count in (None, 2, 0)]
    expected, found = check(plain, drafting, [prompt(5), prompt(9), prompt(20)], params)
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        for entries, usual in zip(ours.outputs[0].logprobs, theirs.outputs[0].logprobs, strict=True):
            assert entries.keys() == usual.keys()
            for token, entry in entries.items():
                assert entry.logprob == pytest.approx(usual[token].logprob, abs=1e-4)
                assert entry.rank == usual[token].rank


@pytest.mark.filterwarnings("ignore:max_rollback_tokens:DeprecationWarning")  # vLLM's call of xgrammar
def test_structured_output(plain, drafting):
    pattern = StructuredOutputsParams(regex="(ab[0-2]-){6}ab!")
    bound = SamplingParams(structured_outputs=pattern, seed=0, max_tokens=40)
    _, found = check(plain, drafting, [prompt(9), prompt(20)], [bound, SamplingParams(temperature=0, **FEW)])
    assert found[0].outputs[0].text.endswith("-ab!")


def test_preemption(plain, start):
    options = {"speculative_config": dict(NGRAM), "num_gpu_blocks_override": 9, "disable_log_stats": False}
    crowded = start("llama", **options, **LIMITS)
    params = [SamplingParams(seed=seed, frequency_penalty=0.1, **FEW) for seed in range(3)]
    check(plain, crowded, [prompt(24, seed) for seed in range(3)], params)
    assert metric(crowded, "num_preemptions") > 0


@pytest.mark.parametrize("family", ["llama", "gemma3-window"])
def test_a_prompt_hits_blocks_that_held_rejected_drafts(start, family):
    llm = start(family, speculative_config=dict(NGRAM), disable_log_stats=False)
    (output,) = tokens_of(
        run(llm, [prompt(20)], greedy(70, allowed_token_ids=[67, 68], frequency_penalty=0.2))
    )
    accepted, drafted = draft_counts(llm)
    assert 0 < accepted < drafted
    # The second leaves one token to compute, which vLLM pads with places for a draft.
    turns = [prompt(20) + output[:62] + prompt(3), prompt(20) + output[:61]]
    for tokens in turns:
        (result,) = run(llm, [tokens], greedy(8))
        assert result.num_cached_tokens == 80
        assert tokens_of([result]) == [families.greedy(families.module(family), tokens, 8)]


@pytest.mark.parametrize(
    ("family", "message"), [("lfm2", "recurrent state"), ("llama4-chunks", "cannot mix positions")]
)
def test_models_that_cannot_verify_drafts(start, family, message):
    with pytest.raises(ValueError, match=f"{message}.*Leave out --speculative-config"):
        start(family, speculative_config=dict(NGRAM))


@pytest.mark.parametrize(
    "option", ["max_num_batched_tokens", "max_num_scheduled_tokens", "long_prefill_token_threshold"]
)
def test_a_step_must_have_room_for_a_draft(start, option):
    with pytest.raises(ValueError, match=f"--{option.replace('_', '-')} 3 with 3 speculative tokens"):
        start("llama", speculative_config=dict(NGRAM), max_num_seqs=2, **{option: 3})


def test_a_draft_model_is_refused(start, checkpoint):
    with pytest.raises(ValueError, match=r"draft_model \(only ngram is\)"):
        start("llama", speculative_config={"model": checkpoint("llama"), "num_speculative_tokens": 2})

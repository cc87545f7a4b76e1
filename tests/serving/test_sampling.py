"""Each of vLLM's sampling options reaches the sampler, whose arithmetic is tested with the runtime."""

import math

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.runtime import families
from tests.runtime.families import prompt
from tests.serving.engines import engine, greedy, run, tokens_of

# It ends in a whole character, or the detokenizer takes the rest of the prompt for output.
PROMPT = [*prompt(39), 70]
END = 2


@pytest.fixture(scope="module")
def llm(checkpoint):
    with engine(checkpoint("llama"), max_num_batched_tokens=32, max_num_seqs=8, max_logprobs=-1) as llm:
        yield llm


@pytest.fixture(scope="module")
def usual():
    return families.greedy(families.module("llama"), PROMPT, 60)


def output(llm, params):
    return run(llm, [PROMPT], params)[0].outputs[0]


def test_logprobs_of_prompt_and_output(llm):
    params = [greedy(3), greedy(5, logprobs=3, prompt_logprobs=2), greedy(4, logprobs=-1)]
    _, result, whole = run(llm, [prompt(5), PROMPT, prompt(50)], params)
    tokens = PROMPT + list(result.outputs[0].token_ids)
    expected = np.array(families.logprobs(families.module("llama"), tokens))
    reported = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    assert len(reported) == len(tokens) - 1
    for position, entries in enumerate(reported):
        order = np.argsort(-expected[position]).tolist()
        assert set(entries) == {tokens[position + 1], *order[: 2 if position < len(PROMPT) - 1 else 3]}
        for token, entry in entries.items():
            assert entry.logprob == pytest.approx(expected[position, token], abs=1e-4)
            assert entry.rank == order.index(token) + 1
    assert len(whole.outputs[0].logprobs[0]) == families.VOCAB


def test_logprobs_of_named_tokens(llm, usual):
    (entries,) = output(llm, greedy(1, logprob_token_ids=[7, 9])).logprobs
    assert set(entries) == {usual[0], 7, 9}
    assert entries[9].logprob == pytest.approx(
        families.logprobs(families.module("llama"), PROMPT)[-1, 9].item()
    )


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
def test_truncation_to_one_token_is_greedy(llm, usual, option):
    assert (
        output(llm, SamplingParams(temperature=2, max_tokens=8, ignore_eos=True, **option)).token_ids
        == usual[:8]
    )


def test_n_and_seeds(llm):
    def outputs(seed):
        (result,) = run(llm, [PROMPT], SamplingParams(n=3, seed=seed, max_tokens=8, ignore_eos=True))
        return [tuple(choice.token_ids) for choice in result.outputs]

    assert outputs(1) == outputs(1)
    assert len({*outputs(1), *outputs(10), *outputs(None), *outputs(None)}) == 12


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 50}], ids=str
)
def test_penalties_end_repetition(llm, usual, penalty):
    assert len(set(usual)) < 60 == len(set(output(llm, greedy(60, **penalty)).token_ids))


def test_bias_and_min_tokens(llm):
    eager_to_end = {"logit_bias": {END: 100}, "ignore_eos": False}
    assert output(llm, greedy(9, **eager_to_end)).token_ids == [END]
    assert output(llm, greedy(9, min_tokens=5, **eager_to_end)).token_ids.index(END) == 5


def test_allowed_tokens_and_bad_words(llm):
    a, b = llm.get_tokenizer().encode("ab")
    options = {"allowed_token_ids": [a, b], "logit_bias": {a: 50}}
    assert output(llm, greedy(6, **options)).text == "aaaaaa"
    assert output(llm, greedy(6, bad_words=["aaa"], **options)).text == "aabaab"


@pytest.mark.filterwarnings("ignore:max_rollback_tokens:DeprecationWarning")  # vLLM's call of xgrammar
def test_a_grammar_binds_only_its_own_row(llm, usual):
    pattern = StructuredOutputsParams(regex="[0-9]{3}-x")
    params = [greedy(20), SamplingParams(structured_outputs=pattern)]
    free, bound = run(llm, [PROMPT, PROMPT * 2], params)
    assert tokens_of([free]) == [usual[:20]]
    assert bound.outputs[0].text[:3].isdigit()
    assert bound.outputs[0].text[3:] == "-x"


@pytest.mark.filterwarnings("ignore:max_rollback_tokens:DeprecationWarning")
@pytest.mark.parametrize(
    "rule", [{"min_tokens": 8}, {"bad_words": ["ab"]}, {"allowed_token_ids": [9]}], ids=str
)
def test_a_rule_that_would_leave_a_grammar_no_token_gives_way(llm, rule):
    result = output(llm, SamplingParams(structured_outputs=StructuredOutputsParams(choice=["ab"]), **rule))
    assert (result.text, result.finish_reason) == ("ab", "stop")


def test_only_allowed_tokens_come_when_other_rules_ban_them_all(llm):
    (a,) = llm.get_tokenizer().encode("a")
    assert output(llm, greedy(4, allowed_token_ids=[END], min_tokens=3, ignore_eos=False)).token_ids == [END]
    assert output(llm, greedy(2, allowed_token_ids=[a], bad_words=["a"])).token_ids == [a, a]
    assert output(llm, greedy(2, allowed_token_ids=[a], logit_bias={a: -math.inf})).token_ids == [a, a]


def test_an_unsupported_option_leaves_the_engine_running(llm, usual):
    with pytest.raises(VLLMValidationError, match="prompt_logprob_token_ids is not supported on MLX"):
        output(llm, greedy(1, prompt_logprob_token_ids=np.ones((len(PROMPT) - 1, 1), np.int32)))
    assert output(llm, greedy(3)).token_ids == usual[:3]


def test_engine_wide_settings(start, usual):
    llm = start("llama", logprobs_mode="processed_logprobs", masked_token_ids=[usual[0]])
    result = output(llm, SamplingParams(top_k=1, max_tokens=1, logprobs=0))
    assert result.token_ids != usual[:1]
    assert result.cumulative_logprob == 0


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 2**40, "seed": -(2**63)},
        {"repetition_penalty": 1e300, "top_p": 1e-300, "min_p": 1e-300},
        {"repetition_penalty": 1e-300, "logprobs": 2, "top_p": 0.5},
        {"allowed_token_ids": [END], "min_tokens": 2, "logprobs": 1, "top_k": 3},
        {"prompt_logprobs": 0, "prompt_logprob_start": 38},
    ],
    ids=str,
)
def test_extreme_options_do_not_harm_other_requests(llm, usual, options):
    params = [SamplingParams(max_tokens=4, ignore_eos=True, **options), greedy(4)]
    extreme, plain = tokens_of(run(llm, [PROMPT] * 2, params))
    assert max(extreme) < families.VOCAB
    assert plain == usual[:4]


@pytest.mark.parametrize("token", [-1, families.VOCAB])
def test_a_token_outside_the_vocabulary_never_reaches_the_worker(llm, token):
    with pytest.raises(VLLMValidationError):
        run(llm, [[5, token]], greedy(1))

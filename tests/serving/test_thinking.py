"""`thinking_token_budget` ends reasoning where vLLM's own sampler would."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.config import ReasoningConfig
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.cpu.sampler import CPUThinkingBudgetState

from benchmarks.harness.engine import add_tokenizer
from benchmarks.harness.models import save
from tests.runtime import families
from tests.runtime.families import prompt
from tests.runtime.test_drafting import Informed
from tests.serving.engines import engine, greedy, run, tokens_of
from tests.serving.test_speculation import FEW, LIMITS, NGRAM, draft_counts, metric
from vllm_mlx.runtime.thinking import Markers, ThinkingBudget

START, END = families.VOCAB, families.VOCAB + 1
ENDING = [67, 68, END]  # "ab</think>"
CONFIG = families.CONFIGS["llama"] | {"vocab_size": END + 1}
ENGINES = {
    "async": {"speculative_config": NGRAM},
    "sync": {"speculative_config": NGRAM, "async_scheduling": False},
}


def forced_by_vllm(tokens, budget, markers):
    requests = SimpleNamespace(
        max_num_reqs=1, device="cpu", total_len=[len(tokens)], all_token_ids=torch.tensor([tokens])
    )
    config = SimpleNamespace(
        reasoning_start_token_ids=markers.start,
        natural_reasoning_end_token_ids=markers.end,
        reasoning_end_token_ids=markers.forced_end,
    )
    state, logits, row = CPUThinkingBudgetState(requests, config), torch.zeros(1, 4), np.array([0])
    state.add_request(0, SimpleNamespace(thinking_token_budget=budget))
    positions = {"expanded_idx_mapping": row, "expanded_local_pos": row, "input_ids": row}
    state.apply(logits, SimpleNamespace(idx_mapping_np=row, **positions))
    return logits.argmax().item() if logits.any() else None


def test_the_rule_is_vllms_for_any_markers_and_text():
    draw, forced = random.Random(0), 0

    def text(least, most):
        return draw.choices(range(4), k=draw.randint(least, most))

    for _ in range(200):
        end = tuple(text(1, 2))
        markers, count = Markers(tuple(text(1, 2)), end, (*text(0, 2), *end)), draw.randint(0, 4)
        budget, tokens = ThinkingBudget(count, markers), text(1, 8)
        for _ in range(8):
            draft = text(0, 3)
            expected = forced_by_vllm(tokens + draft, count, markers)
            assert budget.forced_token(tokens, draft) == expected
            forced += expected is not None
            tokens += text(1, 3)
    assert forced > 100


@pytest.fixture(scope="module")
def module():
    return families.sensitive(CONFIG)


@pytest.fixture(scope="module", params=ENGINES)
def llm(request, module, tmp_path_factory):
    folder = add_tokenizer(save(tmp_path_factory.mktemp("thinker"), module, CONFIG), ["<think>", "</think>"])
    options = copy.deepcopy(ENGINES[request.param])
    options["reasoning_parser"] = "deepseek_r1"
    options["reasoning_config"] = ReasoningConfig(reasoning_end_str="ab</think>")
    with engine(str(folder), num_gpu_blocks_override=9, disable_log_stats=False, **options, **LIMITS) as llm:
        yield llm


def test_reasoning_ends_at_the_budget_and_nothing_else_changes(llm):
    few = FEW | {"allowed_token_ids": [69, 70, 71], "temperature": 0.7, "seed": 1}
    # The prompt's tail, the budget, and how many tokens are left to think.
    cases = [([START], 0, 0), ([START], 13, 13), ([START, 70, 70], 7, 5), ([START, 70, 70], 1, 0)]
    cases += [([START], None, None), ([START, 70, END], 0, None), ([], 0, None)]
    prompts = [prompt(20, seed) + tail for seed, (tail, _, _) in enumerate(cases)]
    params = [SamplingParams(thinking_token_budget=budget, **few) for _, budget, _ in cases]
    outputs = tokens_of(run(llm, prompts, params))
    assert metric(llm, "num_preemptions") > 0
    assert draft_counts(llm)[0] > 0

    def free(tokens, count):
        """A seed's draws depend on the position alone."""
        return (
            tokens_of(run(llm, [tokens], SamplingParams(**few | {"max_tokens": count})))[0] if count else []
        )

    for tokens, output, (_, _, left) in zip(prompts, outputs, cases, strict=True):
        thought = [] if left is None else free(tokens, left) + ENDING
        assert output == thought + free(tokens + thought, len(output) - len(thought))


def test_a_right_draft_does_not_run_past_the_budget(llm, module, monkeypatch):
    tokens = [*prompt(4), START]
    drafter = Informed([tokens], [families.greedy(module, tokens, 12)])
    drafter.tokens = NGRAM["num_speculative_tokens"]
    llm.collective_rpc(lambda worker: monkeypatch.setattr(worker._runner, "drafter", drafter))
    for budget in (4, 5):
        (output,) = tokens_of(run(llm, [tokens], greedy(12, thinking_token_budget=budget)))
        usual = families.likeliest(module, tokens, output)
        assert output == usual[:budget] + ENDING + usual[budget + len(ENDING) :]
    llm.collective_rpc(lambda worker: worker._runner.next_drafts())  # ends this drafter's last step


@pytest.mark.filterwarnings("ignore:max_rollback_tokens:DeprecationWarning")  # vLLM's call of xgrammar
@pytest.mark.parametrize("budget", [0, 6, 7])
def test_a_grammar_takes_over_after_the_forced_end(llm, budget):
    pattern = StructuredOutputsParams(regex="(ab[0-2]-){3}!")
    params = SamplingParams(
        temperature=0, logit_bias={70: 50}, structured_outputs=pattern, thinking_token_budget=budget
    )
    params.max_tokens = 40
    (result,) = run(llm, [[*prompt(5), *[70] * 3, *ENDING, 67, 68, START]], params)
    assert result.outputs[0].token_ids[: budget + 3] == [70] * budget + ENDING
    assert result.outputs[0].text.endswith("-!")
    assert result.outputs[0].finish_reason == "stop"


@pytest.mark.filterwarnings("ignore:max_rollback_tokens:DeprecationWarning")
def test_a_grammar_that_holds_during_reasoning_outranks_the_budget(module, tmp_path):
    """With markers and no parser, vLLM applies a grammar from the first token."""
    folder = add_tokenizer(save(tmp_path, module, CONFIG), ["<think>", "</think>"])
    markers = ReasoningConfig(reasoning_start_str="<think>", reasoning_end_str="</think>")
    pattern = StructuredOutputsParams(regex="(ab[0-2]-){3}!")
    params = [
        SamplingParams(temperature=0, structured_outputs=pattern, thinking_token_budget=budget)
        for budget in (None, 0, 3)
    ]
    with engine(str(folder), reasoning_config=markers) as llm:
        outputs = [result.outputs[0] for result in run(llm, [[*prompt(5), START]] * 3, params)]
    assert {(output.text, output.finish_reason) for output in outputs} == {(outputs[0].text, "stop")}

import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.harness.scheduler import Request, Scheduler
from tests.runtime import families
from tests.runtime.families import prompt
from vllm_mlx.runtime.layout import Layout
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.pool import BlockPool, Change
from vllm_mlx.runtime.runner import Runner
from vllm_mlx.runtime.sequence import SamplingOptions, Sequence


@pytest.fixture(scope="module")
def model():
    return prepare(families.module("llama"))


def mixed(seed=0):
    return [Request(prompt(5 + 9 * row, seed), 3 + 2 * row) for row in range(6)]


@pytest.mark.parametrize("start", [0, 30])
def test_prompt_logprobs_across_chunks(model, start, monkeypatch):
    monkeypatch.setattr("vllm_mlx.runtime.prefill.SCORED_PASS_TOKENS", 10)
    tokens = prompt(50)
    runner = Scheduler(model, 256).runner
    options = SamplingOptions(prompt_logprobs=2, prompt_logprobs_start=start)
    runner.add(Sequence("a", list(tokens), 50, [[1, 2, 3, 4]], options=options))
    runner.forward({"a": 23})
    assert runner.sample().prompt_logprobs == {}
    runner.forward({"a": 27})
    scores = runner.sample().prompt_logprobs["a"]

    expected = np.array(families.logprobs(model.module, tokens))[start:-1]
    assert scores.tokens[:, 0].tolist() == tokens[start + 1 :]
    assert scores.tokens[:, 1:].tolist() == np.argsort(-expected)[:, :2].tolist()
    np.testing.assert_allclose(
        scores.values, np.take_along_axis(expected, np.array(scores.tokens), 1), atol=1e-4
    )


def test_random_outputs_survive_batching_and_preemption(model):
    def requests():
        penalties = {"frequency_penalty": 1.0, "repetition_penalty": 1.2}
        return [Request(prompt(30), 40, SamplingOptions(0.8, seed=seed, **penalties)) for seed in range(5)]

    alone = [Scheduler(model, 256).generate([request])[0] for request in requests()]
    crowded = Scheduler(model, 160, workspace_tokens=2048)
    assert crowded.generate(requests()) == alone
    assert crowded.preemptions > 0
    assert len(set(map(tuple, alone))) == 5


def test_a_bad_word_is_matched_against_the_token_just_sampled(model):
    usual = families.greedy(model.module, prompt(10), 6)
    options = SamplingOptions(bad_words=(tuple(usual[2:5]),))
    (output,) = Scheduler(model, 256).generate([Request(prompt(10), 6, options)])
    assert output[:4] == usual[:4]
    assert output[4] != usual[4]


@pytest.mark.parametrize("workspace_tokens", [100, 4096], ids=["streamed", "dense"])
def test_the_pool_is_never_copied(model, workspace_tokens):
    scheduler = Scheduler(model, 2**19, workspace_tokens, step_tokens=32)
    one_array = scheduler.runner.pool.nbytes / len(model.layers)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    scheduler.generate(mixed())
    assert mx.get_peak_memory() - before < one_array / 8


def test_two_writes_in_a_row_do_not_copy_the_pool(model):
    pool = BlockPool(Layout(model.layers), 2**14)
    slow = mx.ones((500, 500))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    for cell in range(1, 9):
        contents = (slow @ slow)[:1, :256]
        pool.write([Change(0, np.array([cell], np.int32), contents)])
    assert pool.read(0, mx.arange(10), mx.float32)[:, 0].tolist() == [0, *[500] * 8, 0]
    assert mx.get_peak_memory() - before < pool.nbytes / 8


def test_a_token_that_runs_twice_enters_a_recurrent_state_once():
    """The newcomer hits an old state, and keys that the other request's last token completes in this step."""
    module, tokens = families.module("lfm2"), prompt(16)
    model = prepare(module)
    layout = Layout(model.layers, 16)
    runner = Runner(model, BlockPool(layout, 8), 2**20)

    def add(name, tokens, keys, states, computed=0):
        tables = [list(states if group.recurrent else keys) for group in layout.groups]
        runner.add(Sequence(name, list(tokens), len(tokens), tables, computed))

    add("old", tokens, [1], [2])
    runner.forward({"old": 16})
    runner.sample()
    runner.remove("old")
    add("same", tokens, [3], [4])
    add("longer", [*tokens, 7], [3, 5], [2, 6], computed=16)
    runner.forward({"same": 16, "longer": 1})
    expected = [module(mx.array([row]))[0, -1] for row in ([*tokens, 7], tokens)]
    assert mx.allclose(runner._logits[:, 0], mx.stack(expected), atol=1e-2)


@pytest.mark.parametrize("family", ["gemma3-window", "qwen3.5"])
def test_blocks_that_are_freed_and_reused_while_rows_stay_dense(family):
    module = families.module(family)
    scheduler = Scheduler(prepare(module), 2048, block_size=16)
    work = [(prompt(10, 1), 90), (prompt(21, 2), 110)]
    scheduler.blocks.take(len(scheduler.blocks.free) - 2 * scheduler.layout.blocks_needed(131, 21))
    assert scheduler.generate([Request(*job) for job in work]) == [
        families.greedy(module, *job) for job in work
    ]
    assert scheduler.preemptions == 0


def test_finished_requests_leave_nothing_behind(model):
    scheduler = Scheduler(model, 1024)
    held = []
    for seed in range(3):
        scheduler.generate(mixed(seed))
        mx.synchronize()
        held.append(mx.get_active_memory())
    assert held[2] <= held[0]
    assert not scheduler.runner.sequences


def test_the_runtime_imports_neither_vllm_nor_torch():
    program = """
import pkgutil, sys
sys.modules.update(vllm=None, torch=None)
import vllm_mlx.distributed, vllm_mlx.runtime as runtime
for found in pkgutil.iter_modules(runtime.__path__):
    print(__import__(f"vllm_mlx.runtime.{found.name}") and found.name)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "runner" in result.stdout.split()

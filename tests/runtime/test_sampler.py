"""The batched sampler against a plain NumPy reference, one row at a time."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from scipy import special, stats

from vllm_mlx.runtime.sampler import Sampler, SamplerSettings
from vllm_mlx.runtime.sequence import SamplingOptions, Sequence

VOCAB = 40
LOGITS = np.random.default_rng(0).normal(0, 1.5, VOCAB).astype(np.float32)
BEST = np.argsort(-LOGITS).tolist()
PROMPT = [BEST[0], BEST[-1]]
OUTPUT = [BEST[1], BEST[1], BEST[2]]
RAW = SamplerSettings()
PROCESSED = SamplerSettings(report_processed=True)
CASES = {
    "plain": {},
    "cold": {"temperature": 0.5},
    "top-k": {"top_k": 5},
    "top-k-beyond-vocab": {"top_k": 1000},
    "top-p": {"top_p": 0.7},
    "top-p-tiny": {"top_p": 1e-9},
    "top-k-then-top-p": {"top_k": 6, "top_p": 0.8, "temperature": 1.5},
    "min-p": {"min_p": 0.2, "temperature": 1.3},
    "repetition": {"repetition_penalty": 1.8},
    "frequency": {"frequency_penalty": 0.9},
    "presence": {"presence_penalty": -1.1},
    "bias": {"logit_bias": {BEST[-1]: 6.0, BEST[0]: -100.0}},
    "allowed": {"allowed_tokens": (3, 4, 5), "logit_bias": {6: 50.0, 3: 1.0}},
    "bad-words": {"bad_words": ((BEST[0],), (BEST[2], BEST[3]), (BEST[1], BEST[4]), (*PROMPT, *OUTPUT, 7))},
    "too-early-to-stop": {"min_tokens": 4, "stop_tokens": (BEST[0], BEST[3])},
    "late-enough-to-stop": {"min_tokens": 3, "stop_tokens": (BEST[0],)},
}


def options(name, **more):
    return SamplingOptions(**{"temperature": 1.0, "seed": 0} | CASES[name] | more)


def row(options, output=OUTPUT):
    return Sequence("", PROMPT + output, len(PROMPT), [], options=options)


def sample(rows, settings=RAW, masks=None):
    return Sampler(rows, VOCAB, settings)(mx.array(np.tile(LOGITS, (len(rows), 1))), masks or {})


def reference(options, output=OUTPUT):
    """The probability of each token."""
    scores = LOGITS.astype(np.float64)
    for token in range(VOCAB):
        scores[token] += options.logit_bias.get(token, 0)
        if token in PROMPT + output:
            scores[token] *= options.repetition_penalty ** (-1 if scores[token] > 0 else 1)
        scores[token] -= options.frequency_penalty * output.count(token)
        scores[token] -= options.presence_penalty * (token in output)
        if (
            token not in (options.allowed_tokens or range(VOCAB))
            or (token in options.stop_tokens and len(output) < options.min_tokens)
            or any((*output, token)[-len(word) :] == word for word in options.bad_words)
        ):
            scores[token] = -np.inf
    shares = special.softmax(scores / options.temperature)
    shares[shares < options.min_p * shares.max()] = 0
    order = np.argsort(-shares)
    shares[order[options.top_k or VOCAB :]] = 0
    enough = np.searchsorted(np.cumsum(shares[order]) / shares.sum(), options.top_p) + 1
    if options.top_p < 1:
        shares[order[enough:]] = 0
    return shares / shares.sum()


def shares_in(logprobs, index):
    shares = np.zeros(VOCAB)
    shares[np.array(logprobs.tokens[index])] = np.exp(np.array(logprobs.values[index]))
    return shares


@pytest.mark.parametrize("name", CASES)
def test_draws_follow_the_reference(name):
    draws = 4000
    tokens, _ = sample([row(options(name, seed=seed)) for seed in range(draws)])
    counts, expected = np.bincount(np.array(tokens), minlength=VOCAB), reference(options(name))
    assert not counts[expected == 0].any()
    low, high = stats.binom.interval(1 - 1e-5, draws, expected)
    assert ((low <= counts) & (counts <= high)).all()


@pytest.mark.parametrize("names", [list(CASES), ["plain", "top-k", "top-k-then-top-p"]], ids=["all", "top-k"])
def test_rows_of_one_batch_keep_their_own_options(names):
    _, logprobs = sample([row(options(name, logprobs=VOCAB)) for name in names], PROCESSED)
    for index, name in enumerate(names):
        np.testing.assert_allclose(
            shares_in(logprobs, index), reference(options(name)), atol=1e-6, err_msg=name
        )


def test_greedy_rows_stay_greedy_among_random_ones():
    rows = [row(SamplingOptions(temperature=2 * (seed % 2), seed=seed)) for seed in range(100)]
    tokens = sample(rows)[0].tolist()
    assert set(tokens[::2]) == {BEST[0]}
    assert len(set(tokens[1::2])) > 10


def test_a_draw_depends_on_seed_and_position_only():
    rows = [row(options("plain", seed=seed)) for seed in (-5, 2**63, *range(30))]
    together = sample(rows)[0].tolist()
    assert together == [sample([one])[0].item() for one in rows]
    assert together != sample([replace(one, in_flight=1) for one in rows])[0].tolist()


def test_penalties_count_tokens_that_never_left_the_device():
    chosen = options("frequency", repetition_penalty=1.3, presence_penalty=0.4, logprobs=VOCAB)
    sequence = row(chosen, [])
    sampler, output = Sampler([sequence], VOCAB, PROCESSED), []
    for _ in range(12):
        token, logprobs = sampler(mx.array(LOGITS[None]), {})
        np.testing.assert_allclose(shares_in(logprobs, 0), reference(chosen, output), atol=1e-6)
        output.append(token.item())
        sequence.in_flight += 1


def test_logprobs_are_those_of_the_raw_logits():
    rows = [row(options("allowed", logprobs=3)), row(options("cold", logprob_tokens=(9, 8)))]
    tokens, logprobs = sample(rows)
    first, second = tokens.tolist()
    assert logprobs.tokens[0].tolist() == [first, *BEST[:3]]
    assert logprobs.tokens[1, :3].tolist() == [second, 9, 8]
    assert logprobs.ranks.tolist() == [BEST.index(first) + 1, BEST.index(second) + 1]
    np.testing.assert_allclose(
        logprobs.values, special.log_softmax(LOGITS)[logprobs.tokens.tolist()], atol=1e-5
    )


def test_logits_can_be_reported_instead():
    _, logprobs = sample([row(SamplingOptions(logprobs=0))], SamplerSettings(report_logits=True))
    assert logprobs.values.tolist() == [[LOGITS.max()]]


def test_bitmasks_and_masked_tokens_rule_tokens_out():
    only_31_and_35 = np.array([-(2**31), 1 << 3], np.int32)
    rows = [row(options("plain", logprobs=VOCAB))] * 2
    settings = SamplerSettings(masked_tokens=(0, 1))
    _, logprobs = sample(rows, settings, masks={1: only_31_and_35})
    assert np.flatnonzero(shares_in(logprobs, 0)).tolist() == list(range(2, VOCAB))
    assert np.flatnonzero(shares_in(logprobs, 1)).tolist() == [31, 35]

"""Scoring a query against many documents, against mlx-vlm's own model on padded batches. Interleaved."""

import random
from importlib import import_module

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.harness.bench import LARGE
from benchmarks.harness.models import random_tokens
from vllm_mlx.runtime.backbones import backbone_classes
from vllm_mlx.runtime.embedding import ENCODER_STEP_TOKENS, Embedder, encoder_limits
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.sequence import Sequence

PAIRS, QUERY_TOKENS = 64, 12
# sentence-transformers' default.
THEIR_BATCH = 32


def bert(layers, hidden, heads, vocab):
    return {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_attention_heads": heads,
        "vocab_size": vocab,
        "max_position_embeddings": 512,
    }


# The larger have the shapes of ms-marco-MiniLM-L6-v2 and of BERT large.
SIZES = {"tiny": bert(1, 32, 1, 512), "minilm": bert(6, 384, 12, 30522), "large": bert(24, 1024, 16, 30522)}


def build(model_class, arguments):
    mx.random.seed(0)
    module = model_class(arguments).eval()
    mx.eval(module.parameters())
    return module


def padded_scores(module, pairs):
    tokens = np.zeros((len(pairs), max(map(len, pairs))), np.int32)
    for row, pair in zip(tokens, pairs, strict=True):
        row[: len(pair)] = pair
    is_real = tokens > 0
    types = (is_real & (np.arange(tokens.shape[1]) >= QUERY_TOKENS)).astype(np.int32)
    return module(mx.array(tokens), mx.array(is_real), mx.array(types)).logits


def steps(pairs):
    """As vLLM schedules an encoder by default: whole prompts in their order, while the step has room."""
    counts = {}
    for index, pair in enumerate(pairs):
        if sum(counts.values()) + len(pair) > ENCODER_STEP_TOKENS:
            yield counts
            counts = {}
        counts[str(index)] = len(pair)
    yield counts


@pytest.mark.parametrize("size", ["tiny", *(pytest.param(name, marks=LARGE) for name in ("minilm", "large"))])
def test_rerank(mlx_benchmark, note, size):
    """Pairs have 32 to 256 tokens. Both sides are in float32."""
    config, lengths, count = SIZES[size], random.Random(0), 8 if size == "tiny" else PAIRS
    pairs = [random_tokens(config, lengths.randint(32, 256), seed) for seed in range(count)]
    served_class, arguments_class = backbone_classes(config)
    arguments = arguments_class.from_dict(config)
    stock = build(import_module("mlx_vlm.models.bert").SequenceClassificationModel, arguments)
    model = prepare(build(served_class, arguments))
    embedder = Embedder(model, None, encoder_limits(config["num_attention_heads"], mx.float32.size), "CLS")

    def theirs():
        batches = [pairs[start : start + THEIR_BATCH] for start in range(0, count, THEIR_BATCH)]
        return mx.concatenate([padded_scores(stock, batch) for batch in batches])

    def ours():
        for index, pair in enumerate(pairs):
            embedder.add(
                Sequence(str(index), pair, len(pair), [], second_segment=range(QUERY_TOKENS, len(pair)))
            )
        scores = []
        for counts in steps(pairs):
            _, states = embedder.embed(counts)
            scores.append(model.module.classify(states))
            mx.eval(scores[-1])  # the worker answers each step before the next
        return mx.concatenate(scores)

    # On CUDA, float32 products round to TF32.
    assert mx.allclose(theirs(), ours(), atol=1e-2)
    mlx_benchmark.configure(items=(count, "pairs"), output_tolerance=None)
    result = mlx_benchmark.compare(theirs, ours)
    note(f"{result.speedup:.3f} times as fast as mlx-vlm ({result.low:.3f} to {result.high:.3f})")

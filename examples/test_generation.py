"""A whole generation with mlx-lm and a real tokenizer, with the two rates that mlx-lm measures itself."""

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
from mlx_lm import stream_generate
from mlx_lm.models import llama
from mlx_lm.utils import load_tokenizer

TOKENS = 16


@pytest.fixture(scope="module")
def model_and_tokenizer():
    """In your own project, return mlx_lm.load(...). This model is small and random, so it runs anywhere."""
    tokenizer = load_tokenizer("openai-community/gpt2")
    mx.random.seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 192, "num_attention_heads": 2}
    args = llama.ModelArgs("llama", rms_norm_eps=1e-5, vocab_size=tokenizer.vocab_size, **sizes)
    return llama.Model(args), tokenizer


@pytest.mark.mlx_benchmark(
    tokens=TOKENS,
    rates={
        "prompt": lambda steps: steps[-1].prompt_tps,
        "generation": lambda steps: steps[-1].generation_tps,
    },
)
def test_generation(mlx_benchmark, model_and_tokenizer):
    model, tokenizer = model_and_tokenizer
    steps = mlx_benchmark(stream_generate, model, tokenizer, "Once upon a time", max_tokens=TOKENS)
    assert len(steps) == TOKENS

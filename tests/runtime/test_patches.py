import mlx.core as mx
import pytest

from benchmarks.harness.models import LLAMA_TINY, build
from vllm_mlx.runtime import patches


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("rows", "tokens"), [(5, 1), (3, 4)])
def test_a_batch_is_one_product_with_the_same_logits(monkeypatch, tied, rows, tokens):
    module = build(LLAMA_TINY | {"tie_word_embeddings": tied}, bits=4)
    batch = mx.arange(rows * tokens).reshape(rows, tokens)
    expected = module(batch)
    shapes, logged, stock = set(), [], mx.quantized_matmul

    def watched(x, *arguments, **options):
        shapes.add(x.shape[:-1])
        return stock(x, *arguments, **options)

    monkeypatch.setattr(mx, "quantized_matmul", watched)
    monkeypatch.setattr(patches.logger, "info", lambda *message: logged.append(message[0] % message[1:]))
    patches.flatten_quantized_products(module)
    assert logged == [f"Patched {15 if tied else 16} quantized layers: a batch is one product."]
    found = module(batch)
    assert shapes == {(rows * tokens,)}
    assert found.shape == expected.shape
    assert mx.allclose(found, expected, atol=1e-4)

import io
import re
from functools import partial

import mlx.core as mx
import pytest

from benchmarks.harness.models import LLAMA_TINY, build
from vllm_mlx.runtime import fusion
from vllm_mlx.runtime.model import prepare


def count_products(run):
    graph = io.StringIO()
    mx.export_to_dot(graph, run())
    return len(re.findall(r'label ?="(?:Matmul|AddMM|QuantizedMatmul)"', graph.getvalue()))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(("bits", "bias"), [(None, False), (None, True), (4, True)])
def test_a_layer_takes_three_products_fewer_for_the_same_logits(bits, bias, rows):
    module = build(LLAMA_TINY | {"attention_bias": bias, "mlp_bias": bias}, bits=bits)
    run = partial(module, mx.arange(3 * rows).reshape(rows, 3))
    expected, products = run(), count_products(run)
    fusion.fuse(module)
    assert count_products(run) == products
    with fusion.active():
        assert count_products(run) == products - 3 * LLAMA_TINY["num_hidden_layers"]
        assert mx.allclose(run(), expected, atol=1e-4)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_long_pass_keeps_its_products_apart_for_the_same_output(bits):
    mlp = build(LLAMA_TINY, bits=bits).layers[0].mlp
    run = partial(mlp, mx.random.normal((2, fusion.JOINT_TOKENS, LLAMA_TINY["hidden_size"])))
    expected, products = run(), count_products(run)
    fusion.fuse(mlp)
    with fusion.active():
        assert count_products(run) == products
        assert mx.allclose(run(), expected, atol=1e-4)


def test_layers_of_different_widths_stay_apart():
    mlp = build(LLAMA_TINY).layers[0].mlp
    mlp.gate_proj, mlp.up_proj = mlp.gate_proj.to_quantized(bits=4), mlp.up_proj.to_quantized(bits=8)
    assert fusion.fuse(mlp) == []


def test_siblings_may_get_different_inputs():
    mlp = build(LLAMA_TINY).layers[0].mlp
    first, second = mx.random.normal((2, 3, LLAMA_TINY["hidden_size"]))
    expected = mlp.gate_proj(first) + mlp.up_proj(second) + mlp.up_proj(second)
    assert len(fusion.fuse(mlp)) == 1
    with fusion.active():
        found = mlp.gate_proj(first) + mlp.up_proj(second) + mlp.up_proj(second)
    assert mx.allclose(found, expected, atol=1e-5)


def test_the_weights_are_held_once():
    module = build(LLAMA_TINY | {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 8})
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    model = prepare(module)
    mx.synchronize()
    assert mx.get_active_memory() - before < 0.01 * model.weight_bytes
    assert mx.get_peak_memory() - before < 0.5 * model.weight_bytes

"""Metal's graph, as it is built on a CPU, against the graph that a real GPU gets. Nothing is evaluated."""

import itertools
from fnmatch import fnmatch
from functools import partial

import mlx.core as mx
import pytest
from mlx import nn, optimizers

from pytest_mlx.counting.count import count_work
from pytest_mlx.counting.metal import MetalGraph, why_unfused
from pytest_mlx.counting.work import VIEWS

pytestmark = pytest.mark.skipif(not mx.device_count(mx.gpu), reason="needs a GPU")
ATTENTION = "ScaledDotProductAttention"
ROWS, ROW, HEADS, KEYS = (2, 64, 256), (256,), (2, 4, 128, 64), (2, 2, 128, 64)


def evaluated(shape, dtype=mx.bfloat16):
    array = mx.ones(shape, dtype, stream=mx.cpu)
    mx.eval(array)
    return array


def attention(q, k, v, **options):
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, **options)


def dequantize(scales, *biases, mode="affine"):
    return mx.dequantize(mx.zeros((64, 32), mx.uint32), scales, *biases, mode=mode)


# Each has a function, and the shapes of its operands.
CALLS = {
    "rms_norm": (lambda x, weight: mx.fast.rms_norm(x, weight, 1e-5), ROWS, ROW),
    "rms_norm-bare": (lambda x: mx.fast.rms_norm(x, None, 1e-5), ROWS),
    "rms_norm-mixed": (lambda x, weight: mx.fast.rms_norm(x, weight.astype(mx.float32), 1e-5), ROWS, ROW),
    "layer_norm": (lambda x, weight, bias: mx.fast.layer_norm(x, weight, bias, 1e-5), ROWS, ROW, ROW),
    "layer_norm-bare": (lambda x: mx.fast.layer_norm(x, None, None, 1e-5), ROWS),
    "rope": (lambda x: mx.fast.rope(x, 64, traditional=False, base=1e4, scale=1.0, offset=3), HEADS),
    "attention": (attention, HEADS, HEADS, HEADS),
    "attention-causal": (partial(attention, mask="causal"), HEADS, KEYS, KEYS),
    "attention-one-query": (attention, (2, 4, 1, 64), KEYS, KEYS),
    "cross_entropy": (lambda x: mx.fast.cross_entropy(x, mx.zeros(ROWS[:2], mx.int32)), ROWS),
    "quantize": (lambda x: mx.quantize(x)[1], ROWS),
    "quantize-mxfp4": (lambda x: mx.quantize(x, mode="mxfp4")[1], ROWS),
    "dequantize": (dequantize, (64, 4), (64, 4)),
    "dequantize-mxfp4": (lambda scales: dequantize(scales.astype(mx.uint8), mode="mxfp4"), (64, 8)),
}


def gradient(function):
    def differentiate(*operands):
        loss = lambda operands: function(*operands).square().sum()  # noqa: E731
        return mx.value_and_grad(loss)(operands)

    return differentiate


TRANSFORMS = {
    "plain": lambda function: function,
    "compiled": mx.compile,
    "shapeless": partial(mx.compile, shapeless=True),
    "gradient": gradient,
    "compiled-gradient": lambda function: mx.compile(gradient(function)),
}

# The cases that differ on CUDA, by their names' patterns.
DIFFERENT = {
    "rope/shapeless": "the CPU's chain cannot be compiled without shapes",
    "dequantize-mxfp4/shapeless": "the CPU's chain cannot be compiled without shapes",
    "layer_norm/*gradient": "the bias's sum is counted by itself, and is inside the real kernel",
    "*quantize/*gradient": "the gradient is counted as one kernel, and is plain operations",
    "attention-one-query/*gradient": "CUDA fuses the forward pass, and by the table Metal does not",
}


def case(*parts):
    name = "/".join(parts)
    reasons = [why for pattern, why in DIFFERENT.items() if fnmatch(name, pattern)]
    return pytest.param(*parts, id=name, marks=[pytest.mark.xfail(reason=why) for why in reasons])


def count_real(build):
    with mx.stream(mx.gpu):
        return count_work(build())


def count_marked(build):
    with mx.stream(mx.cpu), MetalGraph().building():
        return count_work(build())


def kernels(work):
    return {name: one.calls for name, one in work.by_operation.items() if name not in VIEWS}


def assert_alike(marked, real, bytes_error=0.02):
    assert (marked.missing, real.missing) == ((), ())
    assert kernels(marked) == kernels(real)
    assert marked.flops == pytest.approx(real.flops, rel=0.02)
    assert marked.bytes == pytest.approx(real.bytes, rel=bytes_error)


def call_of(name, transform):
    """Return the call between two elementwise steps, which mx.compile must not fuse with it."""
    function, *shapes = CALLS[name]

    def surrounded(first, *others):
        return function(first * 2 + 1, *others) * 3 + 1

    return partial(TRANSFORMS[transform](surrounded), *map(evaluated, shapes))


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        case(name, transform)
        for name, transform in itertools.product(CALLS, TRANSFORMS)
        if not ("mxfp4" in name and "gradient" in transform)  # its scales are integers
    ],
)
def test_a_fused_call_has_the_real_graph(name, transform):
    if name == "cross_entropy" and not hasattr(mx.fast, name):
        pytest.skip("this MLX lacks it")
    build = partial(call_of, name, transform)
    # The real kernel also writes the outputs that nothing uses, which mx.compile drops from the chain.
    assert_alike(count_marked(build), count_real(build), 0.1 if name.startswith("quantize") else 0.02)


@pytest.mark.skipif(not hasattr(mx.fast, "gated_delta_update"), reason="this MLX lacks it")
@pytest.mark.parametrize("transform", ["plain", "compiled"])
def test_a_gated_delta_update_is_one_kernel(transform):
    """MLX gives no shapes for the real one. CUDA has no kernel for its gradient, and crashes if shapeless."""

    def build():
        function = TRANSFORMS[transform](lambda *operands: mx.fast.gated_delta_update(*operands)[0])
        return partial(function, *map(evaluated, [(1, 16, 16, 128)] * 3 + [(1, 16, 16)] * 2))

    assert kernels(count_marked(build))["GatedDeltaUpdate"] == 1
    assert kernels(count_real(build))["GatedDeltaUpdate"] == 1


def llama_call(step_name):
    llama = pytest.importorskip("mlx_lm.models.llama")
    model = llama.Model(llama.ModelArgs("llama", 256, 2, 512, 4, 1e-5, 512, num_key_value_heads=2))
    model.set_dtype(mx.bfloat16)
    model.update(nn.utils.tree_map(lambda one: evaluated(one.shape), model.parameters()))
    tokens, caches = evaluated((1, 128), mx.int32), model.make_cache()
    if step_name == "prefill":
        return lambda: model(tokens, caches)
    if step_name == "decoding":
        for cache in caches:
            mx.eval(cache.update_and_fetch(evaluated((1, 2, 64, 64)), evaluated((1, 2, 64, 64))))
        return lambda: model(tokens[:, :1], caches)
    optimizer = optimizers.AdamW(1e-5)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]
    mx.eval(state)

    def step(tokens):
        loss_of = lambda: nn.losses.cross_entropy(model(tokens), tokens, reduction="mean")  # noqa: E731
        loss, gradients = nn.value_and_grad(model, loss_of)()
        optimizer.update(model, gradients)
        return loss

    return partial(mx.compile(step, state, state) if step_name == "compiled-training" else step, tokens)


@pytest.mark.parametrize("step_name", ["prefill", "decoding", "training", "compiled-training"])
def test_a_llama_has_the_real_graph(step_name):
    build = partial(llama_call, step_name)
    marked, real = count_marked(build), count_real(build)
    assert_alike(marked, real)


@pytest.mark.skipif(not mx.metal.is_available(), reason="the table is of Metal")
@pytest.mark.parametrize("in_gradient", [False, True])
@pytest.mark.parametrize("mask", [None, "causal", "array"])
def test_the_table_says_which_attention_metal_fuses(hardware, mask, in_gradient):
    sizes = [(size, size) for size in (32, 64, 72, 80, 96, 128, 192, 256, 512)] + [(96, 64), (192, 128)]
    lengths = [(1, 64), (4, 64), (8, 64), (8, 4), (9, 64), (64, 16), (1024, 1024)]
    wrong = []
    for (size, value_size), (queries, keys), grouping in itertools.product(sizes, lengths, (1, 8)):
        shapes = (1, grouping, queries, size), (1, 1, keys, size), (1, 1, keys, value_size)
        q, k, v = map(evaluated, shapes)
        options = {"mask": evaluated((queries, keys), mx.bool_) if mask == "array" else mask}
        function = TRANSFORMS["gradient" if in_gradient else "plain"](partial(attention, **options))
        real = count_real(partial(partial, function, q, k, v))
        why = why_unfused(q, k, v, options, in_gradient, bool(hardware.nax))
        if (ATTENTION in real.by_operation) != (why is None):
            wrong.append(f"{shapes}: the table says {why or 'that it is fused'}")
    assert not wrong, "\n".join(wrong)

"""Only a GPU builds the kernels that need stand-ins, but the stand-ins run anywhere."""

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx.counting.count import count_work
from pytest_mlx.counting.matching import match
from pytest_mlx.counting.shapes import export
from pytest_mlx.counting.stand_ins import exportable
from pytest_mlx.measure.graph import Graph, Listing, Node

MASKS = {"boolean": lambda: mx.tri(128, dtype=mx.bool_), "additive": lambda: mx.tri(128, dtype=mx.bfloat16)}


def normal(*shape, dtype=mx.float32):
    array = mx.random.normal(shape, dtype, key=mx.random.key(sum(shape)))
    mx.eval(array)
    return array


def attention_loss(q, k, v, **options):
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, **options).square().sum()


def assert_same_under_stand_ins(kind, loss, *arrays):
    def run():
        value, gradients = mx.value_and_grad(loss, range(len(arrays)))(*arrays)
        return [value, *gradients]

    with exportable([kind]):
        found = run()
    assert all(mx.allclose(a, b, rtol=1e-2, atol=1e-2) for a, b in zip(found, run(), strict=True))


@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "additive"])
@pytest.mark.parametrize("sinks", [False, True])
def test_attention_computes_the_same(mask, sinks):
    masks = {"none": None, "causal": "causal", "boolean": normal(3, 5) > -1, "additive": normal(3, 5)}
    options = {"mask": masks[mask], "sinks": normal(4) if sinks else None}
    arrays = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6)
    assert_same_under_stand_ins(
        "ScaledDotProductAttentionVJP", lambda *qkv: attention_loss(*qkv, **options), *arrays
    )


@pytest.mark.skipif(not hasattr(mx.fast, "cross_entropy"), reason="MLX has no fused cross entropy")
def test_cross_entropy_computes_the_same():
    assert_same_under_stand_ins(
        "CrossEntropy", lambda x: mx.fast.cross_entropy(x, mx.array([2, 0])).sum(), normal(2, 5)
    )


def test_a_kernel_and_its_vjp_get_their_shapes():
    q, k, v, gradient = normal(1, 4, 3, 8), normal(1, 2, 5, 8), normal(1, 2, 5, 6), normal(1, 4, 3, 6)
    with exportable(["ScaledDotProductAttentionVJP"]):
        _, gradients = mx.vjp(
            lambda *qkv: mx.fast.scaled_dot_product_attention(*qkv, scale=1), [q, k, v], [gradient]
        )
    exported = export(Listing(gradients).graph(), gradients)
    # As MLX lists them on CUDA.
    forward = Node("ScaledDotProductAttention", ["q", "k", "v"], ["out", "sums"])
    backward = Node(
        "ScaledDotProductAttentionVJP", ["q", "k", "v", "out", "sums", "gradient"], ["dq", "dk", "dv"]
    )

    specs = {name: exported.specs[twin] for name, twin in zip(backward.outputs, exported.roots, strict=True)}

    found = match(Graph([forward, backward], backward.outputs, specs), exported)

    assert [[exported.specs[name].shape for name in node.inputs + node.outputs] for node, _ in found] == [
        [one.shape for one in (q, k, v, gradient, q, k, v)],
        [one.shape for one in (q, k, v, gradient)],
    ]


@pytest.mark.parametrize("mask", [None, "causal", "boolean", "additive"])
@pytest.mark.parametrize("transform", [mx.grad, mx.value_and_grad])
def test_the_gradient_of_attention_is_counted(mask, transform):
    q, k, v = (normal(1, heads, 128, 128, dtype=mx.bfloat16) for heads in (4, 2, 2))
    mask = MASKS[mask]() if mask in MASKS else mask
    work = count_work(transform(lambda *qkv: attention_loss(*qkv, mask=mask), (0, 1, 2)), q, k, v * 2)
    assert work.missing == ()
    # Two products forward, and four back. A fused or fallen-back VJP computes one or two of them again.
    assert 6 <= work.flops / (2 * 4 * 128**3) < 8.3


@pytest.mark.parametrize("mask", MASKS)
def test_masked_attention_is_counted(mask):
    q = normal(1, 4, 128, 128, dtype=mx.bfloat16)
    work = count_work(lambda: mx.fast.scaled_dot_product_attention(q, q, q, scale=1, mask=MASKS[mask]()))
    assert work.missing == ()
    assert work.flops == pytest.approx(4 * 4 * 128**3, rel=0.03)


@pytest.mark.parametrize("dtype", [mx.int32, mx.uint32, mx.int64])
@pytest.mark.parametrize("transform", [lambda loss: loss, mx.grad, mx.value_and_grad])
def test_cross_entropy_is_counted(dtype, transform):
    x, w, targets = normal(4, 256), normal(256, 32), mx.zeros(4, dtype)
    work = count_work(transform(lambda w: nn.losses.cross_entropy(x @ w, targets).mean()), w)
    assert work.missing == ()
    assert work.flops == pytest.approx(work.by_operation["Matmul"].calls * 2 * 4 * 256 * 32, rel=0.03)

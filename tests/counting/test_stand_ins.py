"""Only a GPU builds the kernels that need stand-ins, but the stand-ins run anywhere."""

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx.counting.count import count_work
from pytest_mlx.counting.shapes import export, match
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

    assert [[exported.specs[name][0] for name in node.inputs + node.outputs] for node in found.values()] == [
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


def block(x, w):
    return x + nn.silu(x @ w)


@pytest.mark.parametrize("compiled", [False, True])
def test_checkpoints_are_counted_with_what_they_compute_again(compiled):
    def loss(w, x, wrap):
        for _ in range(3):
            x = wrap(block)(x, w=w)
        return x.square().sum()

    def count(wrap):
        def step(w, x):
            return mx.value_and_grad(loss)(w, x, wrap)

        return count_work(mx.compile(step) if compiled else step, normal(64, 64), normal(8, 64))

    plain, checkpointed = count(lambda fun: fun), count(lambda fun: mx.checkpoint(fun))
    assert checkpointed.missing == ()
    assert checkpointed.by_operation["CustomTransforms"].bytes == 0
    again = checkpointed.by_operation["Matmul"].flops - plain.by_operation["Matmul"].flops
    assert again == 3 * 2 * 8 * 64 * 64


def test_a_checkpoint_computes_the_same():
    def loss(x, w):
        return mx.checkpoint(lambda x, w: {"y": block(x, w), "n": 2})(x, w)["y"].square().sum()

    assert_same_under_stand_ins("CustomTransforms", loss, normal(2, 8), normal(8, 8))


def test_a_custom_function_is_counted_unless_its_gradient_is_taken():
    custom = mx.custom_function(block)
    custom.vjp(lambda inputs, gradient, _: (gradient, inputs[1]))
    x, w = normal(8, 64), normal(64, 64)
    work, plain = count_work(custom, x, w), count_work(block, x, w)
    assert (work.missing, work.flops, work.bytes) == ((), plain.flops, plain.bytes)
    with exportable(["CustomTransforms"]):
        found = custom(x, w)
    assert mx.array_equal(found, custom(x, w))

    gradient = mx.grad(lambda x: custom(x, w).square().sum())
    work = count_work(gradient, x)
    assert work.unknown == {"flops", "bytes"}
    assert "a gradient through mx.custom_function" in work.missing[0]
    assert mx.allclose(gradient(x), 2 * custom(x, w))


def test_a_compiled_region_with_unrelated_outputs_is_counted():
    def rotate(a, b, angles):
        cos, sin = mx.cos(angles), mx.sin(angles)
        return mx.concatenate([a * cos - b * sin, a * sin + b * cos])

    arrays = normal(4, 8), normal(4, 8) + 1, normal(4, 8) * 2
    work = count_work(mx.compile(rotate), *arrays)
    assert (work.missing, work.flops) == ((), count_work(rotate, *arrays).flops)


needs_grouped_mm = pytest.mark.skipif(not hasattr(mx, "grouped_mm"), reason="MLX has no grouped_mm")


@needs_grouped_mm
@pytest.mark.parametrize(("rows", "read"), [(6, 4), (2, 2)])
def test_a_grouped_product_reads_no_more_matrices_than_it_has_rows(rows, read):
    starts = mx.minimum(mx.array([0, 1, 1, 4]), rows)
    work = count_work(mx.grouped_mm, normal(rows, 16), normal(4, 16, 8), token_offsets=starts)
    assert (work.missing, work.flops) == ((), 2 * rows * 16 * 8)
    assert work.bytes == 4 * (rows * 16 + read * 16 * 8 + 4 + rows * 8)


@needs_grouped_mm
@pytest.mark.skipif(mx.default_device() == mx.cpu, reason="MLX runs grouped_mm only on a GPU")
def test_a_grouped_product_computes_the_same():
    def product():
        return mx.grouped_mm(normal(6, 16), normal(4, 16, 8), token_offsets=mx.array([0, 1, 1, 4]))

    with exportable(["GroupedMM"]):
        found = product()
    assert mx.allclose(found, product(), atol=1e-2)

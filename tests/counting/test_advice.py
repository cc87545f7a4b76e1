"""Each rule finds its mistake at its line, and is silent once the advice is followed."""

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx import count_work
from pytest_mlx.counting.count import count_workload
from pytest_mlx.counting.metal import MetalGraph
from pytest_mlx.counting.work import METAL
from pytest_mlx.measure.workload import Workload


def counted(fn, *args):
    with MetalGraph().building():
        workload = Workload(fn, args)
        workload.first_call()
        return count_workload(workload)


def check(kind, text, mistaken, mended, *args):
    """Return the piece, after checking that its saving is within a factor of two of the real one."""
    before, after = counted(mistaken, *args), counted(mended, *args)
    piece = before.advice[0]
    assert (piece.kind, text in piece.source) == (kind, True), before.advice
    assert piece.source == before.by_line[piece.line].source
    assert not after.advice
    saved = 1 - METAL.of_work(after) / METAL.of_work(before)
    assert saved / 2 < piece.saving < 2 * saved
    return piece


def ones(*shape):
    array = mx.ones(shape, mx.float16)
    mx.eval(array)
    return array


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("wrap", [lambda fn: fn, mx.compile], ids=["plain", "compiled"])
def test_a_promotion_is_named_where_float32_begins(wrap, bits):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))
    model.set_dtype(mx.float16)
    if bits:
        nn.quantize(model, bits=bits)
    mx.eval(model.parameters())

    def forward(x, keep, mend=False):
        mask = 1.0 - keep
        mask = -2 * mask
        return model(x + (mask.astype(x.dtype) if mend else mask))

    mended = wrap(lambda x, keep: forward(x, keep, True))
    check("promotion", "1.0 - keep", wrap(forward), mended, ones(8, 512), mx.ones(512, mx.int32))


def test_float32_that_is_cast_back_is_no_promotion():
    def forward(x, w):
        return mx.tanh(x.astype(mx.float32)).astype(x.dtype) @ w

    assert not counted(forward, ones(8, 512), ones(512, 512)).advice


def test_weights_that_are_dequantized_at_each_call():
    def mistaken(x, *packed):
        w = mx.dequantize(*packed)
        return x @ w.T

    check(
        "conversion",
        "dequantize",
        mistaken,
        mx.quantized_matmul,
        ones(1, 1024),
        *mx.quantize(ones(1024, 1024)),
    )


def test_training_may_cast_its_weights():
    def loss(w, x):
        return mx.square(x @ w.astype(x.dtype)).sum()

    arguments = mx.ones((512, 512)), ones(8, 512)
    assert [one.kind for one in counted(loss, *arguments).advice] == ["conversion"]
    assert not counted(mx.value_and_grad(loss), *arguments).advice


def by_hand(q, k, v, cap=lambda scores: scores):
    scores = cap(q @ k.swapaxes(-1, -2) * 0.125)
    scores = mx.where(mx.tri(q.shape[-2], dtype=mx.bool_), scores, -mx.inf)
    weights = mx.softmax(scores.astype(mx.float32), -1).astype(v.dtype)
    return weights @ v


def fast(q, k, v):
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, mask="causal")


def test_attention_by_hand():
    check("attention", "mx.softmax", by_hand, fast, *(ones(1, 8, 256, 64) for _ in "qkv"))


def test_attention_that_no_kernel_could_replace_is_left_alone():
    assert not counted(by_hand, *(ones(1, 4, 64, 40) for _ in "qkv")).advice
    assert not counted(by_hand, *(ones(1, 4, 64, 64) for _ in "qkv"), mx.tanh).advice


def test_fast_attention_that_metal_does_not_fuse():
    def padded(*operands):
        return fast(*(mx.pad(one, [(0, 0)] * 3 + [(0, 4)]) for one in operands))[..., :60]

    piece = check("unfused", "mx.fast", fast, padded, *(ones(1, 8, 512, 60) for _ in "qkv"))
    assert "no kernel for head size 60" in piece.message


def test_the_chains_of_mx_fast_on_a_cpu_are_not_taken_for_code_by_hand():
    def block(x):
        return fast(x, mx.fast.rms_norm(x, None, 1e-5), mx.fast.layer_norm(x, None, None, 1e-5))

    workload = Workload(block, (ones(1, 4, 64, 64),))
    workload.first_call()
    assert not count_workload(workload).advice


def test_a_norm_by_hand():
    def rms(x, axis=-1):
        return x * mx.rsqrt(mx.square(x).mean(axis, keepdims=True) + 1e-5)

    def layer(x):
        return (x - x.mean(-1, keepdims=True)) / mx.sqrt(x.var(-1, keepdims=True) + 1e-5)

    check("norm", "mx.rsqrt", rms, lambda x: mx.fast.rms_norm(x, None, 1e-5), ones(256, 512))
    assert [one.kind for one in counted(layer, ones(256, 512)).advice] == ["norm"]
    assert not counted(rms, ones(256, 512), 0).advice


def test_a_cache_that_is_copied_whole():
    cache = {"grown": ones(4096, 256), "ahead": ones(8192, 256)}

    def grow(x):
        cache["grown"] = mx.concatenate([cache["grown"], 2 * x])
        return cache["grown"].sum(0)

    def assign(x):
        cache["ahead"][4096:4097] = 2 * x
        return cache["ahead"][:4097].sum(0)

    check("copy", "mx.concatenate", grow, assign, ones(1, 256))
    assert not counted(lambda a, b: mx.concatenate([a, b]), ones(512, 256), ones(512, 256)).advice


def test_an_unsorted_expert_gather():
    def unsorted(x, w, chosen):
        return mx.gather_mm(x, w, rhs_indices=chosen)

    def in_order(x, w, chosen):
        order = mx.argsort(chosen)
        return mx.gather_mm(x[order], w, rhs_indices=chosen[order], sorted_indices=True)[mx.argsort(order)]

    x, w, chosen = mx.ones((128, 1, 256)), mx.ones((4, 256, 256)), mx.arange(128) % 4
    check("gather", "gather_mm", unsorted, in_order, x, w, chosen)
    assert not counted(unsorted, x[:2], w, chosen[:2]).advice


def test_a_wait_in_each_layer():
    def waiting(x):
        for _ in range(8):
            x = x / x.max().item()
        return x

    def lazy(x):
        for _ in range(8):
            x = x / x.max()
        return x

    assert "8 times" in check("wait", ".item()", waiting, lazy, ones(64)).message


def test_a_wait_that_ends_the_overlap():
    def generate(token, ahead):
        for _ in range(8):
            following = token + 1
            mx.async_eval(following)
            (token if ahead else following).item()
            token = following

    check("wait", ".item()", lambda x: generate(x, False), lambda x: generate(x, True), ones(1))


def test_a_function_that_is_traced_at_each_call():
    def gate(x):
        return x * mx.sigmoid(x)

    def again(x):
        return mx.compile(lambda x: gate(x))(x)

    check("trace", "mx.compile", again, mx.compile(gate), ones(64))


def test_a_count_without_shapes_gives_none(tmp_path):
    mx.save(tmp_path / "x.npy", ones(4))
    work = count_work(
        lambda x: [(x + 1).max().item() for _ in range(4)] and mx.load(tmp_path / "x.npy") + x, ones(4)
    )
    assert not work.knows("bytes")
    assert not work.advice


def test_state_that_no_output_reads_gets_advice_and_a_cache_does_not(project):
    project.write("""
        def step(state, x):
            state["cache"] = state["cache"] @ x
            state["statistics"] = state["statistics"] + x @ x
            return state["cache"].sum()

        def test_it(mlx_benchmark):
            x = mx.eye(256)
            mlx_benchmark(step, {"cache": x + 1, "statistics": x + 2}, x)
    """)
    (piece,) = project.record("--mlx-count-only").results["test_it"]["advice"]
    assert (piece["kind"], piece["source"].startswith('state["statistics"]')) == ("unread", True)

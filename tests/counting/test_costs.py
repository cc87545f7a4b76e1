"""Counts against arithmetic."""

import hashlib
import math
import re
from pathlib import Path

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlx.counting.costs import RULES, RULES_VERSION, Call, Operand
from pytest_mlx.counting.count import count_work
from pytest_mlx.hardware import detect_hardware
from pytest_mlx.measure import bandwidth, operators
from pytest_mlx.measure.device import Target, default_device_name


def ones(*shape, dtype=mx.float32):
    return mx.ones(shape, dtype)


def test_equal_operations_count_as_often_as_they_run():
    a, w = ones(4, 8), ones(8, 16)
    work = count_work(lambda: a @ w + a @ w)
    assert (work.operations, work.waits, work.complete) == (3, 0, True)
    assert work.by_operation["Matmul"] == (2, 2 * 2 * 4 * 8 * 16, 2 * 4 * (32 + 128 + 64), ("float32",))
    assert (work.flops, work.bytes) == (2048 + 64, 1792 + 3 * 4 * 64)


@pytest.mark.parametrize(
    ("fn", "shapes", "flops"),
    [
        (mx.matmul, [(3, 4, 8), (3, 8, 5)], 2 * 3 * 4 * 8 * 5),
        (mx.matmul, [(2, 1, 4, 8), (3, 8, 5)], 2 * 6 * 4 * 8 * 5),
        (mx.addmm, [(5,), (4, 8), (8, 5)], 2 * 4 * 8 * 5 + 20),
        (mx.conv2d, [(2, 9, 9, 4), (6, 3, 3, 4)], 2 * 2 * 7 * 7 * 6 * 36),
        (lambda x, w: mx.conv1d(x, w, groups=4), [(1, 10, 4), (4, 3, 1)], 2 * 8 * 4 * 3),
        (lambda x, w: mx.conv_transpose1d(x, w, stride=2), [(1, 10, 4), (6, 2, 4)], 2 * 10 * 4 * 6 * 2),
        (lambda x: x.sum(axis=0), [(4, 8)], 32),
        (lambda x: mx.fft.fft(x.astype(mx.complex64)), [(4, 8)], 5 * 32 * 3),
        (mx.sort, [(4, 8)], 32 * 3),
        (lambda x: mx.argsort(x, axis=0), [(5, 8)], 40 * 3),
        (lambda x: mx.topk(x, 2), [(4, 16)], 64 * 4),
        (lambda x: x.astype(mx.int32) + 1, [(4, 8)], 0),
    ],
)
def test_flops(fn, shapes, flops):
    work = count_work(fn, *(ones(*shape) for shape in shapes))
    assert (work.flops, work.complete) == (flops, True)


def test_attention_is_two_products_fused_or_not():
    q, k, v = ones(2, 8, 32, 128), ones(2, 2, 256, 128), ones(2, 2, 256, 128)
    work = count_work(mx.fast.scaled_dot_product_attention, q, k, v, scale=1.0)
    assert work.flops == pytest.approx(4 * 2 * 8 * 32 * 256 * 128, rel=0.015)


def test_a_gathered_product_reads_only_the_chosen_experts():
    x, experts, chosen = ones(1, 1, 64), ones(8, 32, 64), mx.array([1, 5])
    quantized = mx.quantize(experts)
    dense = count_work(mx.gather_mm, x, experts.swapaxes(1, 2), rhs_indices=chosen).by_operation["GatherMM"]
    packed = count_work(mx.gather_qmm, x, *quantized, rhs_indices=chosen).by_operation["GatherQMM"]
    assert dense.flops == packed.flops == 2 * 2 * 32 * 64
    assert dense.bytes - experts.nbytes // 4 == packed.bytes - sum(one.nbytes for one in quantized) // 4 < 900


@pytest.mark.parametrize(("is_sorted", "experts_read"), [(False, 64), (True, 4)])
def test_an_unsorted_gather_reads_an_expert_for_each_row(is_sorted, experts_read):
    x, quantized = ones(64, 1, 64), mx.quantize(ones(4, 512, 64))
    work = count_work(mx.gather_qmm, x, *quantized, rhs_indices=mx.arange(64) // 16, sorted_indices=is_sorted)
    rows = x.nbytes + 64 * 512 * x.itemsize + 2 * 64 * 4  # read, written, and both lists of indices
    expert = sum(one.nbytes for one in quantized) // 4
    assert work.by_operation["GatherQMM"].bytes == rows + experts_read * expert


@pytest.mark.parametrize(
    ("fn", "elements"),
    [
        (lambda a: mx.broadcast_to(a.reshape(8, 8, 32).T[None, ::2], (3, 16, 8, 8)), 0),
        (lambda a: mx.split(a, 2), 0),
        (mx.contiguous, 0),
        (lambda a: mx.contiguous(a.T), 2 * 2048),
        (lambda a: a.T.reshape(-1), 2 * 2048),
        (lambda a: mx.repeat(a, 3, axis=0), 4 * 2048),
        (lambda a: a + a[:1], 2 * 2048 + 32),
        (lambda a: a[:2] * 3, 2 * 64),
        (lambda a: mx.take(a, mx.array([3, 4]), axis=0), 2 * 64 + 2),
        (lambda a: a.__setitem__(3, a[4:5] * 2), 4 * 32),
        (lambda a: a.at[3].add(1), 2 * 2048 + 32),
        (mx.sort, 5 * 2 * 2048),
        (lambda a: mx.argpartition(a, 3, axis=0), 6 * 4 * 2048),
        (lambda a: mx.sort(a[..., None]), 2 * 2048),
    ],
)
def test_bytes(fn, elements):
    assert count_work(fn, ones(64, 32)).bytes == 4 * elements


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 4), min_size=2, max_size=4), st.data())
def test_a_reshape_costs_bytes_exactly_when_mlx_allocates(shape, data):
    axes = data.draw(st.permutations(range(len(shape))))
    cut = data.draw(st.integers(0, len(shape)))
    a = ones(*shape)
    wanted = (math.prod(shape[axis] for axis in axes[:cut]), -1)
    moved = count_work(lambda: a.transpose(axes).reshape(wanted)).bytes
    mx.synchronize()
    before = mx.get_active_memory()
    mx.eval(reshaped := a.transpose(axes).reshape(wanted))
    assert moved == (2 * reshaped.nbytes if mx.get_active_memory() > before else 0)


@pytest.mark.parametrize("name", bandwidth.DEFINITIONS)
def test_the_bandwidth_kernels(name):
    kernel = bandwidth.bandwidth_kernel(name, Target(detect_hardware(), default_device_name()), 2**22)
    row_sums = 2**22 // bandwidth.WIDTH if name == "read" else 0  # which the suite leaves out of its rate
    assert count_work(kernel.run).bytes == kernel.bytes + row_sums


def test_the_matrix_kernels():
    target = Target(detect_hardware(), default_device_name())
    dense, quantized = operators.matmul_kernel(target, "float16", 64), operators.quantized_kernel(target, 4)
    assert count_work(dense.run).flops == dense.flops
    work = count_work(quantized.run)
    assert (work.flops, work.bytes) == (quantized.flops, quantized.bytes)


def test_dtypes_are_those_computed_in():
    a, stored = ones(8, 8, dtype=mx.bfloat16), ones(8, 8)
    assert count_work(lambda: (a * 2.0 @ stored.astype(mx.bfloat16)).argmax()).dtypes == {"bfloat16"}
    assert count_work(lambda: a @ stored).dtypes == {"float32"}
    assert count_work(lambda: (a @ a) * mx.array(2.0)).dtypes == {"bfloat16", "float32"}


def test_an_operation_with_no_rule_is_named():
    a = ones(8, 8)
    work = count_work(lambda: mx.linalg.svd(a @ a, stream=mx.cpu))
    assert (work.complete, work.missing) == (False, ("SVD has no cost rule",))
    assert work.unknown == {"flops"}
    assert work.flops == 1024


def test_each_rule_names_an_operation_of_mlx():
    headers = "".join(path.read_text() for path in Path(mx.__file__).parent.glob("include/mlx/*primitives.h"))
    if not headers:
        pytest.skip("this build of MLX has no headers")
    newer = {
        "GatedDeltaUpdate",
        "CrossEntropy",
        "CrossEntropyVJP",
        "FloorDivide",
        "SearchSorted",
        "SignBit",
        "ToFP8",
        "FromFP8",
    }
    newer.add("GroupedMM")
    assert set(RULES) - set(re.findall(r"\w+", headers)) <= newer


def test_inverting_a_permutation_costs_more_by_sorting_than_by_scattering():
    order = mx.argsort(mx.random.uniform(shape=(1, 32_000)))
    places = mx.arange(32_000, dtype=order.dtype)[None]
    scattered = count_work(lambda: mx.put_along_axis(mx.zeros_like(order), order, places, axis=-1))
    assert count_work(mx.argsort, order).bytes > 5 * scattered.bytes


@pytest.mark.skipif(not hasattr(mx, "searchsorted"), reason="MLX has no searchsorted")
def test_a_search_reads_a_few_elements_for_each_value():
    work = count_work(mx.searchsorted, ones(1023), ones(6))
    assert (work.flops, work.bytes) == (6 * 10, 4 * 6 * (10 + 2))


def test_changed_rules_have_a_new_version():
    operands = [Operand((2, 3, 5 + place, 64), mx.float16, (1, 1, 1, 1), str(place)) for place in range(5)]
    arguments = {"FFT": [[3], False, True], "Convolution": [None] * 4 + [[2]]}
    figures = [
        (name, rule.flops(call), rule.bytes(call))
        for name, rule in sorted(RULES.items())
        for kept in (False, True)
        for call in [Call(operands[:4], operands[4:], arguments.get(name, [3]), kept)]
    ]
    digest = hashlib.sha256(repr(figures).encode()).hexdigest()[:12]
    assert (RULES_VERSION, digest) == (3, "f5dbc6477c63"), "raise RULES_VERSION, then put both here"
    assert count_work(mx.sort, ones(4)).rules == RULES_VERSION


def test_contiguous_copies_a_slice_that_would_keep_a_large_buffer():
    x = ones(256, 256)
    whole, row = count_work(lambda: mx.contiguous(-x)), count_work(lambda: mx.contiguous((-x)[:1]))
    assert [work.by_operation["Contiguous"].bytes for work in (whole, row)] == [0, 2 * 256 * x.itemsize]

"""Reading a call's output and judging it, with both sides in this process."""

import dataclasses
import time
import types

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.outputs import first_output
from pytest_mlx.judge.outputs import compare_outputs
from pytest_mlx.measure.workload import Workload
from pytest_mlx.report.wording import describe


def read(fn, arguments, tolerance, locate):
    mx.random.seed(0)
    workload = Workload(fn, arguments())
    workload.prepare_first()
    return first_output(workload, tolerance, locate)[2]


def verdict(old, new, arguments=tuple, tolerance=None, new_arguments=None):
    now, base, locate = [], [], ""
    for _ in range(2):
        base.append(read(old, arguments, tolerance, locate))
        now.append(read(new, new_arguments or arguments, tolerance, locate))
        finding = compare_outputs(now, base)
        locate = finding.status
    return finding


def large():
    return (mx.random.normal((3, 100_000)),)


@pytest.mark.parametrize("index", [0, 1021, 299_999])
@pytest.mark.parametrize(("value", "status"), [(mx.nan, "broken"), (mx.inf, "broken"), (9.0, "changed")])
def test_one_wrong_element_of_a_large_array_is_seen(index, value, status):
    def spoiled(x):
        return mx.where(mx.arange(x.size).reshape(x.shape) == index, value, x)

    assert verdict(lambda x: x + 0, spoiled, large).status == status


def test_the_sample_is_bounded_and_keeps_the_size_of_the_error():
    assert len(read(mx.abs, large, None, "").parts["output"].sample) < 2000
    finding = verdict(lambda x: x + 0, lambda x: x + 0.02 * mx.random.normal(x.shape), large)
    assert finding.now == pytest.approx(0.02, rel=0.1)


def test_a_small_array_does_not_hide_behind_a_large_one():
    finding = verdict(lambda x: (x * 1e6, x[0, :2] * 1e-6), lambda x: (x * 1e6, x[0, :2] * 2e-6), large)
    assert (finding.status, finding.details[0], finding.now) == ("changed", "output.1", pytest.approx(0.5))


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ([1, -mx.inf, 2], [1, -mx.inf, 2], "same"),
        ([1, -mx.inf, 2], [1, -mx.inf, mx.nan], "broken"),
        ([1, -mx.inf, 2], [1, -mx.inf, -mx.inf], "changed"),
        ([1, -mx.inf, 2], [1, 2, -mx.inf], "changed"),
        ([1, mx.nan], [1, mx.nan], "same"),
        ([1, mx.nan], [1.0, 0.0], "changed"),
        ([0.0, 0.0], [0.0, 1e-20], "changed"),
        ([1 + 1j], [1 - 1j], "changed"),
        ([1.0, 2.0], [[1.0, 2.0]], "changed"),
        ([2**30], [2**30 + 1], "changed"),
        ([], [], "same"),
    ],
)
@pytest.mark.parametrize("kind", [mx.array, np.array])
def test_values_at_the_edges(kind, old, new, status):
    assert verdict(lambda: kind(old), lambda: kind(new)).status == status


@pytest.mark.parametrize(("dtype", "status"), [(mx.float32, "changed"), (mx.bfloat16, "same")])
def test_the_tolerance_follows_the_type_that_was_computed_in(dtype, status):
    def scaled(factor):
        return lambda x: (x.astype(dtype) * 3).astype(mx.float32) * factor

    with mx.stream(mx.cpu):
        assert verdict(scaled(1), scaled(1.004), large).status == status


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ([5, 6, 7, 8], [5, 6, 9, 8], "output[2]"),
        ([5, 6, 7], [5, 6], "output[2]"),
        ("a cat", "a cow", "output[3]"),
        ([{"p": 0.5, "token": 1}, {"token": 2}], [{"p": 0.9, "token": 1}, {"token": 3}], "output.1.token"),
    ],
)
def test_tokens_give_the_position_at_which_they_part(old, new, place):
    assert describe(verdict(lambda: old, lambda: new)).endswith(f"part at {place}")


@dataclasses.dataclass(slots=True)
class Response:
    logits: object
    prompt_tps: float
    peak_memory: float


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def circular(value):
    holder = {"value": value}
    holder["self"] = holder
    return holder


@pytest.mark.parametrize(
    "wrap", [lambda x: Response(x, 1.0, 1.0), lambda x: types.SimpleNamespace(a=[x]), Slotted, circular, iter]
)
def test_arrays_are_found_in_any_container(wrap):
    assert verdict(lambda: wrap(mx.ones(2)), lambda: wrap(mx.ones(2))).status == "same"
    assert verdict(lambda: wrap(mx.ones(2)), lambda: wrap(mx.zeros(2))).status == "changed"


def test_clocks_and_paths_are_left_out(tmp_path):
    def timed(speed, folder):
        return lambda: (Response(mx.ones(2), speed, speed), time.perf_counter(), str(folder))

    assert verdict(timed(1.0, tmp_path), timed(2.0, tmp_path.parent)).status == "same"


def test_nothing_to_compare_is_not_same():
    assert verdict(lambda: None, lambda: None).status == "absent"
    assert verdict(time.perf_counter, time.perf_counter).why == "unrepeatable"
    many = verdict(lambda: [(1,)] * 50_002, lambda: None)
    assert "cannot be read: ValueError('it has over 50,000 parts')" in describe(many)


def test_state_that_is_updated_in_place_is_compared():
    def write(value):
        def call(cache):
            cache["keys"][7] = value
            mx.eval(cache)

        return call

    def cache():
        return ({"keys": mx.zeros((64, 64))},)

    assert verdict(write(1), write(1), cache).status == "same"
    assert verdict(write(1), write(2), cache).details[0] == "argument 0.keys"
    assert verdict(write(1), lambda cache: None, cache).status == "changed"
    assert (
        verdict(lambda cache: 1, lambda cache: cache.update(mask=-mx.inf + mx.ones(2)) or 1, cache).status
        == "same"
    )


@pytest.mark.parametrize("kind", [mx.array, np.array, list])
def test_other_inputs_are_no_change(kind):
    def total(x):
        return mx.array(x).sum()

    finding = verdict(total, total, lambda: (kind([1, 2]),), new_arguments=lambda: (kind([1, 3]),))
    assert (finding.status, finding.why, finding.details) == ("unknown", "other_inputs", ("argument 0",))


def test_weights_that_are_only_doubled_are_other_inputs():
    finding = verdict(mx.sin, mx.sin, lambda: (mx.ones(4096),), new_arguments=lambda: (mx.ones(4096) * 2,))
    assert finding.why == "other_inputs"


def test_a_nan_that_the_base_has_at_times_is_not_the_changes():
    values = iter([1.0, mx.nan])
    assert verdict(lambda: mx.array(next(values)), lambda: mx.array(mx.nan)).why == "unrepeatable"


def test_float64_is_read():
    def arguments():
        return (mx.array(np.ones(3), mx.float64),)

    with mx.stream(mx.cpu):
        assert verdict(lambda x: x + 1, lambda x: x + 2, arguments).now == pytest.approx(1 / 3)


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.inner, self.out, self._factor = nn.Linear(8, 8), nn.Linear(8, 8), mx.array(factor)

    def __call__(self, x):
        return self.out(self.inner(x) * self._factor)


@pytest.mark.parametrize("transform", [lambda fn: fn, mx.compile, mx.grad])
def test_the_module_named_is_the_one_whose_arguments_still_agree(transform):
    def call(model, x):
        return transform(lambda x: model(x).sum())(x)

    def arguments(factor):
        return lambda: (nn.Sequential(nn.Linear(8, 8), Scaled(factor), nn.ReLU()), mx.ones(8))

    finding = verdict(call, call, arguments(1.0), new_arguments=arguments(9.0))
    assert finding.details[1] == "argument 0.layers.1 (Scaled)"


@pytest.mark.parametrize("transform", [lambda fn: fn, mx.compile])
def test_a_mask_that_the_base_has_too_is_not_blamed(transform):
    def attend(x, power):
        masked = mx.where(x > 0, x, -mx.inf)
        weights = mx.softmax(masked, -1)
        return (weights - 0.5) ** power

    old, new = (lambda x: transform(attend)(x, 2)), (lambda x: transform(attend)(x, 0.5))
    (cause,) = verdict(old, new, large).causes
    assert cause.source == "return (weights - 0.5) ** power"


def test_locating_leaves_the_state_as_after_one_call():
    state = {"x": mx.zeros(2)}
    read(lambda state: state.update(x=state["x"] + 1), lambda: (state,), None, "changed")
    assert state["x"].tolist() == [1, 1]


@pytest.mark.parametrize(("tolerance", "status"), [(0, "changed"), (0.01, "changed"), (0.2, "same")])
@pytest.mark.parametrize("kind", [int, float])
def test_a_given_tolerance_replaces_the_rounding(kind, tolerance, status):
    assert verdict(lambda: kind(100), lambda: kind(110), tolerance=tolerance).status == status


@pytest.mark.parametrize(("typed", "value"), [(0.05, 0.05), (" 5 % ", 0.05), ("1e-3", 0.001), (0, 0)])
def test_output_tolerance_as_it_is_typed(typed, value):
    options = BenchmarkOptions().updated({"output_tolerance": None}).updated({"output_tolerance": typed})
    assert options.output_tolerance == value


@pytest.mark.parametrize(("typed", "cause"), [(5, "ambiguous"), (-1, "negative"), (True, "not a number")])
def test_a_bad_output_tolerance_is_named(typed, cause):
    with pytest.raises(ValueError, match=f"output_tolerance: .*{cause}"):
        BenchmarkOptions().updated({"output_tolerance": typed})


def test_a_generation_of_mlx_lm_is_compared_without_its_clocks():
    generate, llama = map(pytest.importorskip, ("mlx_lm.generate", "mlx_lm.models.llama"))

    def arguments():
        return llama.Model(llama.ModelArgs("llama", 32, 1, 32, 2, 1e-5, 64)), mx.arange(8)

    def responses(sampler):
        def call(model, prompt):
            steps = generate.generate_step(prompt, model, max_tokens=4, sampler=sampler)
            for count, (token, logprobs) in enumerate(steps):
                clock = time.perf_counter()
                yield generate.GenerationResponse("", token, logprobs, False, 8, clock, count, clock, clock)

        return call

    greedy, contrary = responses(lambda x: x.argmax(-1)), responses(lambda x: x.argmin(-1))
    assert compare_outputs(*([read(greedy, arguments, None, "")] for _ in range(2))).status == "same"
    assert describe(verdict(greedy, contrary, arguments)).endswith("part at output.0.token")


def test_a_masks_fill_hides_no_error_beside_it():
    def masked(sign=1, fill=-1e9, over=3):
        return lambda x: mx.where(x > over, fill, sign * x).astype(mx.bfloat16)

    others = (masked(fill=-mx.inf), masked(sign=-1), masked(over=3.9))
    assert [verdict(masked(), other, large).status for other in others] == ["same", "changed", "changed"]


def test_a_nan_is_broken_also_in_a_new_place():
    assert verdict(lambda x: x + 0, lambda x: (x * mx.nan, None), large).status == "broken"


@pytest.mark.parametrize("dropped", [False, True])
def test_an_update_that_only_one_side_makes_is_a_change(dropped):
    def updating(x):
        x[0] = 1
        return mx.ones(1)

    sides = (updating, lambda x: mx.ones(1))
    assert verdict(*(sides if dropped else sides[::-1]), large).status == "changed"


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_a_fused_kernel_alone_is_no_change(dtype):
    def by_hand(q, k, v):
        return mx.softmax(q * 0.1 @ k.swapaxes(-1, -2), axis=-1) @ v

    def fused(q, k, v):
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.1)

    assert (
        verdict(by_hand, fused, lambda: [mx.random.normal((1, 1, 64, 64), dtype) for _ in "qkv"]).status
        == "same"
    )

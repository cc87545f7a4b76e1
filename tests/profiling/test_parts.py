"""A compiled function and a backward pass, divided by line. Products have FLOPs that are known beforehand."""

from dataclasses import replace

import mlx.core as mx
import pytest
from mlx import nn, optimizers

from pytest_mlx.counting.count import count_workload
from pytest_mlx.counting.work import OperationWork, Site
from pytest_mlx.hardware import detect_hardware
from pytest_mlx.profiling.parts import count_parts
from pytest_mlx.profiling.profile import Profile, Stack
from pytest_mlx.profiling.run import profile_workload
from pytest_mlx.report.profile_text import by_line, by_module, describe_profile, profile_tables, timed_seconds
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import dump_run, read_run
from tests.profiling.test_profile import started


def training(model, loss, *batch, compiled=False):
    optimizer, gradient = optimizers.SGD(1e-3), nn.value_and_grad(model, loss)
    optimizer.init(model.trainable_parameters())

    def step(*batch):
        value, grads = gradient(*batch)
        optimizer.update(model, grads)
        return value

    state = [model.state, optimizer.state]
    return started(mx.compile(step, state, state) if compiled else step, *batch)


def flops(workload, text):
    """Return the forward and the backward FLOPs of a line."""
    found = {"": 0, "backward": 0}
    for parts in count_parts(workload, str).values():
        for origin, work in parts.items():
            found[origin.role] += work.flops * (text in origin.sites[0].source)
    return found[""], found["backward"]


def module_flops(profile, module):
    parts = [part for stack in profile.stacks for part in stack.parts if part.module == module]
    return [sum(part.counted.flops for part in parts if part.role == role) for role in ("", "backward")]


class Branches(nn.Module):
    """Two products that differ only in size, and read one array."""

    def __init__(self):
        super().__init__()
        self.first, self.narrow, self.wide = (nn.Linear(16, width, bias=False) for width in (16, 4, 32))

    def __call__(self, x):
        h = self.first(x)
        narrow = self.narrow(h.astype(mx.float32))  # which returns h itself
        wide = self.wide(h)
        wide += 1
        waves = mx.sin(wide)
        return narrow.sum() + waves.sum() + h.sum()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_operation_goes_to_the_line_whose_gradient_it_is(compiled):
    model = Branches()
    workload = training(model, model, mx.ones((8, 16)), compiled=compiled)
    work, product = count_workload(workload), 2 * 8 * 16
    assert flops(workload, "self.first") == (product * 16, product * 16)  # the input needs no gradient
    for text, width in (("self.narrow", 4), ("self.wide", 32)):
        forward, backward = flops(workload, text)
        assert forward == product * width
        assert 0 <= backward - 2 * forward <= 2 * 8 * 16  # the sum of h's gradients
    assert flops(workload, "gradient(") == (0, 0)
    assert sum(flops(workload, "")) == work.flops
    assert count_workload(workload) == work


def test_what_reads_no_gradient_goes_with_its_reader():
    def loss(x):
        waves = mx.sin(x)
        return waves.sum()

    assert flops(started(mx.grad(loss), mx.ones(100)), "mx.sin")[1] == 200  # a cosine and a product


def test_a_checkpoint_has_its_forward_work_twice():
    def inner(x):
        y = x @ x
        return mx.sin(y)

    workload = started(mx.value_and_grad(lambda x: mx.checkpoint(inner)(x).sum()), mx.ones((8, 8)))
    assert flops(workload, "x @ x") == (2 * 2 * 8**3, 2 * 2 * 8**3 + 8 * 8)


def test_the_taps_leave_the_training_as_it_is():
    weights = []
    for advance in (lambda workload: count_parts(workload, str), lambda workload: workload.run(3)):
        mx.random.seed(0)
        model = Branches()
        advance(training(model, model, mx.ones((8, 16))))
        weights.append(model.first.weight)
    assert mx.array_equal(*weights)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, bias=False), nn.Conv2d(8, 2, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm(8)

    def __call__(self, x):
        return self.second(nn.relu(self.norm(self.first(x)))).sum()


def test_the_backward_pass_of_a_convolutional_net_is_divided_by_module():
    model = ConvNet()
    workload = training(model, model, mx.random.normal((4, 10, 10, 3)))
    profile = profile_workload(workload, count_workload(workload).operations, 0.0)
    first, second = (2 * 4 * 8 * 8 * 9 * channels for channels in (3 * 8, 8 * 2))
    # The forward lines are timed, so they are no parts.
    assert (module_flops(profile, "first"), module_flops(profile, "second")) == ([0, first], [0, 2 * second])
    assert module_flops(profile, "norm")[1] > 0


def test_a_compiled_step_with_lora_is_divided_by_line_and_module(tmp_path):
    names = ("models.llama", "tuner.trainer", "tuner.utils")
    llama, trainer, utils = (pytest.importorskip(f"mlx_lm.{name}") for name in names)
    model = llama.Model(llama.ModelArgs("llama", 64, 1, 128, 2, 1e-5, 128))
    model.freeze()
    utils.linear_to_lora_layers(model, 1, {"rank": 4, "scale": 20.0, "dropout": 0.0})
    batch = mx.arange(17)[None], mx.array([[0, 16]])
    workload = training(model, lambda *batch: trainer.default_loss(model, *batch)[0], *batch, compiled=True)
    work = count_workload(workload)
    profile = profile_workload(workload, work.operations, 0.0)
    # A frozen layer needs only its input's gradient, and the first ones not even that.
    assert module_flops(profile, "model.layers.*.mlp.down_proj.linear") == [2 * 16 * 128 * 64] * 2
    assert module_flops(profile, "model.layers.*.self_attn.q_proj.linear") == [2 * 16 * 64 * 64, 0]
    assert "model.layers.*.mlp.up_proj" in by_module(profile)
    assert "mlx_lm/tuner/lora.py" in {line.frame.path for line in by_line(profile, work)}

    (path := tmp_path / "run.json").write_text(
        dump_run(Run(detect_hardware(), (Result("test", 0.1, profile=profile),)))
    )
    assert read_run(path).results[0].profile == profile


def test_a_whole_is_shared_by_counted_cost_at_the_measured_ceilings_and_says_so():
    frames = tuple(Site("m.py", line, "f", text) for line, text in enumerate(["step()", "a @ b", "c + d"]))
    parts = (
        Stack((0, 1), "mlp", 1, None, counted=OperationWork(1, 10**10, 0, ("float32",))),
        Stack((0, 1), "mlp", 2, None, "backward", counted=OperationWork(2, 2 * 10**10, 0, ("float32",))),
        Stack((0, 2), "", 1, None, counted=OperationWork(1, 0, 10**9)),
    )
    profile = Profile(0.0, 0.0, 8.0, frames=frames, stacks=(Stack((0,), "", 4, 8.0, "compiled", parts),))
    profile = replace(profile, ceiling_bandwidth_gbs=1.0, ceiling_gflops={"float32": 10.0})
    lines, modules = profile_tables(Result("test", 8.0, profile=profile), 5)
    assert lines.figures == {
        "time": ["~6.00 s", "~2.00 s"],
        "of call": ["75%", "25%"],
        "backward": ["67%", ""],
    }
    assert (modules.texts["module"], modules.figures["time"]) == (["mlp"], ["~6.00 s"])
    assert timed_seconds(profile) == 8
    assert "by their counted cost" in describe_profile(profile)[-1]


def test_a_gradient_that_cannot_be_counted_stays_whole_and_says_why():
    @mx.custom_function
    def doubled(x):
        return 2 * x

    doubled.vjp(lambda _, gradient, __: 2 * gradient)
    workload = started(mx.value_and_grad(lambda x: doubled(mx.sin(x)).sum()), mx.ones(8))
    profile = profile_workload(workload, 8, 1.0)
    assert not any(stack.parts for stack in profile.stacks)
    assert "stays whole, on the line that calls it, because" in describe_profile(profile)[-1]

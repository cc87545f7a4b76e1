"""Answering for another machine when code asks MLX about its device, while MLX stays on the CPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from pytest_mlx.hardware.info import GIB
from pytest_mlx.hardware.machines import Machine
from pytest_mlx.measure.intercept import call_function, intercepted, leaves
from pytest_mlx.measure.kernel_marks import FILLER, tagged

__tracebackhide__ = True
_FUNCTION, _CPU, _GPU = type(mx.add), mx.Device(mx.cpu), mx.Device(mx.gpu)


@contextlib.contextmanager
def answering_for(machine: Machine, make_up: Callable[..., None] = lambda *_: None) -> Iterator[None]:
    """`make_up` is told of a custom kernel's outputs and operands."""
    hardware, wired_limits = machine.hardware, [0]
    info = {
        "device_name": hardware.device_name or f"Apple {hardware.chip_name}",
        "architecture": _architecture(machine),
        "memory_size": round((hardware.total_memory_gb or 0) * GIB),
        "max_recommended_working_set_size": machine.limit_bytes,
        "max_buffer_length": machine.buffer_bytes,
        "free_memory": machine.limit_bytes,
    }

    def set_wired_limit(limit: int) -> int:
        if limit > machine.limit_bytes:
            raise ValueError(f"a wired limit over the working set of {machine.name} is not allowed")
        wired_limits.append(limit)
        return wired_limits.pop(0)

    def custom_kernel(*, inputs: list[Any], output_shapes: Any, output_dtypes: Any, **_: object) -> Any:
        """Its source cannot run here, so only what it reads and writes is known."""
        operands = leaves(inputs)
        forms = zip(output_shapes, output_dtypes, strict=True)
        outputs = tagged(
            "CustomKernel", [call_function(mx.full, shape, FILLER, dtype) for shape, dtype in forms], operands
        )
        make_up(outputs, operands)
        return list(map(mx.stop_gradient, outputs))  # an ordinary call, which gives the kernel a line

    functions = vars(mx.fast) | vars(mx.metal)
    answers: dict[object, Callable[..., object]] = {
        mx.metal.is_available: lambda: hardware.backend == "metal",
        mx.cuda.is_available: lambda: hardware.backend == "cuda",
        functions.get("is_nax_available"): lambda: bool(hardware.nax),
        mx.default_device: lambda: _GPU,
        mx.device_info: lambda *_, **__: dict(info),
        mx.metal.device_info: lambda: dict(info),
        mx.set_wired_limit: set_wired_limit,
        mx.fast.metal_kernel: lambda *_, **__: custom_kernel,
        mx.fast.cuda_kernel: lambda *_, **__: custom_kernel,
    }

    def hook(call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if type(function) is not _FUNCTION or (args and type(args[0]) is mx.array and "stream" not in kwargs):
            return call(function, args, kwargs)
        if function in answers:
            return answers[function](*args, **kwargs)
        return call(function, map(_on_cpu, args), {name: _on_cpu(one) for name, one in kwargs.items()})

    with mx.stream(_CPU), intercepted(hook):
        yield


def _on_cpu(argument: object) -> object:
    if argument is mx.gpu:
        return mx.cpu
    return _CPU if type(argument) is mx.Device else argument


def _architecture(machine: Machine) -> str:
    """Like "applegpu_g15s": the generation, from 13 for an M1, and the size of the GPU."""
    chip = machine.hardware.chip
    if chip is None:
        return "sm"
    size = {"": "g", "Ultra": "d"}.get(chip.tier, "s")
    return f"applegpu_g{chip.generation + (12 if chip.family == 'M' else -1)}{size}"

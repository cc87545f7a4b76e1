"""From a count to its time and memory on a machine. This module needs no MLX.

docs/estimates.md gives the constants' origin and the error; benchmarks/studies/estimate_error.py fits them.
"""

import functools
from dataclasses import replace

from pytest_mlx.counting.work import METAL, Estimate, Speed, Weights, Work
from pytest_mlx.hardware.chips import builtin_chips
from pytest_mlx.hardware.machines import Machine, every_mac

# The shares of the published peaks that MLX's kernels reach.
BANDWIDTH_SHARE, FLOPS_SHARE = 0.9, 0.75
KERNEL_SECONDS = 2.2e-6  # from the end of one kernel to the start of the next
SLOWER_KERNEL_START = 1.7  # so many times as long on an M1 or M2, and again across an Ultra's two dies
EMULATED_BFLOAT16 = 1.75  # an M1 or M2 has no bfloat16, and takes so many times as long for it
IN_FLIGHT_BYTES = 650_000_000  # MLX queues ahead of the GPU, and allocates as it queues
ERROR_RANGE = (0.9, 1.5)  # measured over estimated time, for 8 in 10 of the runs that were held out
_FLOAT32_ON_MATRIX_UNITS = 2


def weights_of(machine: Machine) -> Weights:
    """Raises ValueError."""
    if not machine.tflops:
        raise ValueError(
            f"the GPU's rate is unknown for {machine.name}: give a result file of the built-in suite, "
            "or tflops= in mlx_chips"
        )
    hardware, slow_types, kernel_seconds = machine.hardware, [], KERNEL_SECONDS
    if hardware.chip and hardware.chip[:2] in (("M", 1), ("M", 2)):
        slow_types.append(("bfloat16", EMULATED_BFLOAT16))
        kernel_seconds *= SLOWER_KERNEL_START
    if hardware.chip and hardware.chip.tier == "Ultra":
        kernel_seconds *= SLOWER_KERNEL_START
    if hardware.nax or hardware.backend == "cuda":
        slow_types.append(("float32", _FLOAT32_ON_MATRIX_UNITS))
    bandwidth_share, flops_share = (1, 1) if machine.measured else (BANDWIDTH_SHARE, FLOPS_SHARE)
    wait_seconds = machine.dispatch_seconds or METAL.wait_seconds
    return Weights(
        bandwidth_share * machine.bandwidth_gbs * 1e9,
        flops_share * machine.tflops * 1e12,
        kernel_seconds,
        wait_seconds,
        METAL.host_seconds,
        wait_seconds,
        machine.name,
        tuple(slow_types),
    )


@functools.cache
def _macs() -> list[Machine]:
    return every_mac(builtin_chips())


@functools.cache
def _fastest() -> dict[str, Machine]:
    macs = sorted(_macs(), key=lambda mac: (mac.hardware.chip_name.split()[0], mac.tflops or 0))
    return {mac.hardware.chip_name: mac for mac in macs if mac.tflops}


@functools.cache
def chip_table() -> list[Weights]:
    """Return the weights of each chip's fastest bin, by the chip's name."""
    return [weights_of(replace(mac, name=name)) for name, mac in _fastest().items()]


def estimate(work: Work, machine: Machine, rates: dict[str, list[float]]) -> Estimate:
    """Each rate has its value on the machine, and then, if they are known, those on the chip table."""
    found = Estimate(machine.name, machine.limit_bytes, machine.buffer_bytes)
    if not work.knows("bytes"):
        return found
    (_, own), *chips = (
        (
            weights.name,
            Speed(weights.of_calls(work), {name: each[row] for name, each in rates.items() if each[row:]}),
        )
        for row, weights in enumerate([weights_of(machine), *chip_table()])
    )
    low, high = ERROR_RANGE
    return replace(
        found,
        seconds=own.seconds,
        seconds_range=(low * own.seconds, high * own.seconds),
        rates=own.rates,
        rate_ranges={name: (rate / high, rate / low) for name, rate in own.rates.items()},
        chips=dict(chips),
    )


def with_memory(found: Estimate, work: Work, total_bytes: int | None) -> Estimate:
    """Add the memory that it needs, and where that fits. `total_bytes` is the least: see MemoryUse."""
    # Without a time, the total lacks the call's own arrays, and so can only show that it does not fit.
    if total_bytes is None or (found.seconds is None and total_bytes <= found.limit_bytes):
        return found
    needed = total_bytes + min(IN_FLIGHT_BYTES, work.bytes)

    def holds(machine: Machine | Estimate) -> bool:
        return needed <= machine.limit_bytes and work.largest_bytes <= (machine.buffer_bytes or needed)

    fitting = list(filter(holds, _macs()))
    least_gb = {
        name: mac.hardware.total_memory_gb
        for mac in reversed(fitting)
        for name, top in _fastest().items()  # the bin whose time the row shows
        if (mac.hardware.chip_name, mac.tflops, mac.bandwidth_gbs) == (name, top.tflops, top.bandwidth_gbs)
    }
    return replace(
        found,
        memory_bytes=needed,
        fits=holds(found),
        smallest_mac=fitting[0].name if fitting else None,
        chips={name: speed._replace(memory_gb=least_gb.get(name)) for name, speed in found.chips.items()},
    )

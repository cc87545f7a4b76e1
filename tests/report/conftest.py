"""Made-up runs. Their figures are no measurement of any machine."""

from dataclasses import replace

import pytest

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.results.records import Change, Result, Run

AWKWARD_NAMES = (
    "</script><script>window.injected = 1</script>",
    '<img src=x onerror="window.injected = 1">',
    '<a href="https://example.invalid">link</a>',
    "a|b",
    r"a\|b",
    "=1+1",
    "red\x1b[31m\x07",
    "two\nlines\r\n::error::forged",
    "`tick` **bold** [link](x) &amp; 100%0A",
    "__proto__",
    "größe 速度",
)


def kernel(name, gbs, kind="bandwidth", **fields):
    figures = {"bandwidth_gbs": gbs, "peak_bandwidth_gbs": 400, "efficiency": gbs / 400, **fields}
    return Result(
        f"suite::test_{kind}[{name}]", 1 / gbs, "gpu", kind=kind, name=name, verdict="same", **figures
    )


def slowed(name):
    return Result(
        name,
        0.003,
        "gpu",
        "failed",
        file="tests/test_model.py",
        line=12,
        bytes=10**8,
        flops=10**9,
        bandwidth_gbs=33.3,
        gflops=333.0,
        spread=0.01,
        verdict="slower",
        change=Change(0.5, 0.4, 0.6, 0.05, 0.002, 5, versions=("MLX 0.32.4 -> 0.32.5",)),
    )


@pytest.fixture
def run():
    """The built-in suite, a steady benchmark and one that is 50% slower."""
    return Run(
        HardwareInfo("M3 Max", 128, 400, 40, backend="metal", virtual=False),
        (
            kernel("copy", 320.0),
            kernel("triad", 352.0, spread=0.005),
            kernel("1MiB", 90.0, "sweep", array_bytes=2**20),
            kernel("64MiB", 340.0, "sweep", array_bytes=2**26),
            Result("suite::test_matmul[float16]", 0.01, "gpu", kind="matmul", name="float16", gflops=12000.0),
            Result("tests/test_model.py::test_steady", 0.002, "gpu", verdict="new"),
            slowed("tests/test_model.py::test_slowed"),
        ),
        time="2026-03-01T12:00:00+00:00",
        commit="0123456789abcdef",
        versions={"MLX": "0.32.5"},
    )


@pytest.fixture
def awkward_run(run):
    results = tuple(replace(slowed(name), failure=name) for name in AWKWARD_NAMES)
    return replace(run, results=results, branch=AWKWARD_NAMES[0], commit="<b>0</b>", judging=AWKWARD_NAMES[1])


@pytest.fixture
def other_machine(run):
    hardware = HardwareInfo("M1", 7, 68.25, None, backend="metal", virtual=True)
    triad = kernel("triad", 30.0, peak_bandwidth_gbs=68.25, efficiency=0.44)
    return replace(run, hardware=hardware, results=(triad,), time="2026-02-01T12:00:00+00:00")


@pytest.fixture
def sweep_run(run):
    results = tuple(
        Result(
            f"test_ops.py::test_add[{size}-dtype{width}]",
            size * width * 0.25e-6,
            "gpu",
            test="test_ops.py::test_add",
            parameters={"size": str(size), "dtype": f"float{8 * width}"},
            bandwidth_gbs=4 / width,
        )
        for width in (2, 4)
        for size in (4096, 256)
    )
    return replace(run, results=results)

"""A browser, and made-up runs whose figures are no measurement of any machine."""

import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import Error, sync_playwright

from pytest_mlx.counting.work import OperationWork, Work
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.report.page import render_html
from pytest_mlx.results.records import Against, Change, Result, Run
from pytest_mlx.results.upgrade import upgrade

BROWSERS = ("chromium-headless-shell", "chromium", "google-chrome")  # the first starts much sooner
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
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


def stored(*arguments, **fields):
    """A result whose findings follow from its keys."""
    return upgrade(Result(*arguments, **fields))


def kernel(name, gbs, kind="bandwidth", **fields):
    figures = {"bandwidth_gbs": gbs, "peak_bandwidth_gbs": 400, "efficiency": gbs / 400, **fields}
    return stored(
        f"suite::test_{kind}[{name}]", 1 / gbs, "gpu", kind=kind, name=name, verdict="same", **figures
    )


def slowed(name):
    return stored(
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
            stored("tests/test_model.py::test_steady", 0.002, "gpu", verdict="new"),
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


@pytest.fixture
def crowded_runs(run):
    """Three runs of 26 counted benchmarks whose names begin alike, and a run on three other machines."""

    def attention(length, index, dtype):
        matmul = OperationWork(1, length * 10**9, 10**8)
        return stored(
            f"test_ops.py::test_scaled_dot_product_attention[{length}-dtype{index}]",
            length * 0.001 / (1 + index),
            "gpu",
            test="test_ops.py::test_scaled_dot_product_attention",
            parameters={"length": str(length), "dtype": dtype},
            work=Work(1, matmul.flops, matmul.bytes, by_operation={"Matmul": matmul}, repeatable=True),
        )

    results = [attention(n, *dtype) for dtype in enumerate(["float32", "float16"]) for n in range(1, 14)]
    wide = Change(0.1, 0.06, 3.0, 0.05, 0.001, 4)
    paired = upgrade(replace(results[0], verdict="slower", change=wide, against=Against("base")))
    runs = [
        replace(run, time=f"2026-03-0{day}T12:00:00+00:00", results=(*run.results[:5], first, *results[1:]))
        for day, first in enumerate([results[0], results[0], paired], 1)
    ]
    hardware = [replace(run.hardware, chip_name=chip, virtual=True) for chip in ("M1", "M2 Pro", "M4 Max")]
    return [*runs, *(replace(runs[0], hardware=other) for other in hardware)]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        program = next(filter(None, map(shutil.which, BROWSERS)), None)
        try:
            chromium = playwright.chromium.launch(executable_path=program, args=FLAGS)
        except Error:
            if program or os.environ.get("CI"):
                raise
            pytest.skip("needs Chromium: run .ci/install-tools")
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser, tmp_path):
    """Any script error, and any request but for the file itself, fails the test."""
    faults = []
    path = tmp_path / "report.html"

    def open_with(runs, **settings):
        path.write_text(render_html(runs), encoding="utf-8")
        page = browser.new_page(offline=True, **settings)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri())
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")  # drawn
        return page

    yield open_with
    for context in browser.contexts:
        context.close()
    assert faults == []

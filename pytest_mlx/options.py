"""The plugin's flags, and their values from the command line, the environment and the ini file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pytest

from pytest_mlx import values

T = TypeVar("T")

SUITES = ("on", "off", "only")
DEVICES = ("auto", "gpu", "cpu")
TURNS = ("call", "process")
FAIL_ON = ("skip", "new", "inconclusive")
SUITE_ID = "mlx-suite"  # the first part of every built-in benchmark's id
WORKER_PLUGIN = "mlx-paired-worker"  # registered in each side of a paired run
DEFAULT_HISTORY = ".mlx-bench"
DEFAULT_TOLERANCE = 0.05
DEFAULT_AGAINST_SECONDS = 120.0

_SWITCHES = {
    "bench": "Run the built-in suite, time mlx_benchmark tests, and judge both against profile and history.",
    "count-only": "With --mlx-bench: judge work and memory, and time nothing.",
    "profile": "With --mlx-bench: show where each benchmark's time goes, by source line.",
    "save": "Add this run to the history.",
    "operators": "Add attention, quantized matmul and other operators of real models to the built-in suite.",
    "isolate": "Seed MLX, NumPy and random before each test; restore MLX's device, streams and limits after.",
}
_FLAGS = {
    "suite": ("on|off|only", "The built-in suite beside your tests (default), left out, or alone."),
    "device": ("auto|gpu|cpu", "The device to run on (default: auto)."),
    "tf32": ("on|off", "Whether float32 products may use TF32 (default: MLX decides)."),
    "min-efficiency": ("PCT", "Fail when the best bandwidth is below this share of peak."),
    "peak-bandwidth": ("GBS", "The peak bandwidth of a machine that has no profile, in GB/s."),
    "simulate": ("CHIP|cuda|cpu|FILE", "Select tests as that chip, Linux backend or machine file would."),
    "expect": ("SPEC", "Stop at once unless this machine matches the chip spec."),
    "fail-on": ("skip,new,inconclusive", "Also fail on a hardware skip, on no baseline, or on no verdict."),
    "history": ("DIR", f"The folder of saved runs (default: {DEFAULT_HISTORY} in the rootdir)."),
    "tolerance": ("PCT", "The smallest slowdown that counts (default: 5)."),
    "against": ("REF", "Compare the working tree with its merge base with REF, both measured now, in turns."),
    "against-python": ("PATH", "The base's interpreter. Alone, it compares two environments on this tree."),
    "against-time": ("SECONDS", "The most to spend on benchmarks that stay inconclusive (default: 120)."),
    "against-turns": ("call|process", "With process, the two sides are never alive at once (default: call)."),
    "against-source": ("DIR,...", "The folders from which the project's modules are imported, like src."),
    "against-helpers": ("PATH,...", "Further files and folders that go with a new benchmark to the base."),
    "json": ("FILE", "Write the result file."),
    "markdown": ("FILE", "Write a Markdown report."),
    "html": ("FILE", "Write a self-contained HTML report."),
}
_ENVIRONMENT = {"device": "PYTEST_MLX_DEVICE", "simulate": "PYTEST_MLX_SIMULATE"}


# Not a dataclass: this module loads in every pytest run, and a NamedTuple is quicker to define.
class Options(NamedTuple):
    bench: bool
    count_only: bool
    profile: bool
    save: bool
    operators: bool
    isolate: bool
    tf32: bool | None
    suite: str
    device: str
    min_efficiency: float | None  # a fraction, like tolerance
    peak_bandwidth_gbs: float | None
    simulate: str | None
    simulate_folder: Path  # where a relative machine file is looked for
    expect: str | None
    fail_on: frozenset[str]
    history: Path
    tolerance: float
    against: str | None
    against_python: Path | None
    against_seconds: float
    against_turns: str
    against_source: tuple[Path, ...]
    against_helpers: tuple[Path, ...]
    json: Path | None
    markdown: Path | None
    html: Path | None
    given: bool  # whether any of them was set


_OPTIONS = pytest.StashKey[Options]()
INITIAL_ENVIRON = pytest.StashKey[dict[str, str]]()  # from before any conftest.py


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("mlx", "MLX hardware and benchmarks")
    for name, text in _SWITCHES.items():
        group.addoption(f"--mlx-{name}", action="store_true", help=text)
        parser.addini(_ini_name(name), text, type="bool", default=False)
    for name, (metavar, text) in _FLAGS.items():
        group.addoption(f"--mlx-{name}", metavar=metavar, help=text)
        parser.addini(_ini_name(name), text, default=None)
    parser.addini("mlx_chips", "Chips to add or correct, one a line: M7 Max: bandwidth=700", type="linelist")


def get_options(config: pytest.Config) -> Options:
    if _OPTIONS not in config.stash:
        config.stash[_OPTIONS] = _parse(config)
    return config.stash[_OPTIONS]


def override_options(config: pytest.Config, **changes: Any) -> None:
    config.stash[_OPTIONS] = get_options(config)._replace(**changes)


def early_tf32(config: pytest.Config) -> bool | None:
    """--mlx-tf32 before the command line is fully parsed. A bad value is left for get_options to report."""
    try:
        return _parse_on_off(config.known_args_namespace.mlx_tf32 or config.getini("mlx_tf32"))
    except (TypeError, ValueError):
        return None


class _Setting(NamedTuple):
    text: str
    source: str
    folder: Path


def _parse(config: pytest.Config) -> Options:
    settings = {name: found for name in _FLAGS if (found := _find(config, name))}
    switches = {name: bool(config.getoption(_ini_name(name)) or _ini(config, name)) for name in _SWITCHES}

    def read(name: str, parse: Callable[[str], T]) -> T | None:
        if name not in settings:
            return None
        try:
            return parse(settings[name].text)
        except ValueError as error:
            raise pytest.UsageError(f"{settings[name].source}: {error}") from None

    def path(name: str) -> Path | None:
        return read(name, lambda text: settings[name].folder / os.path.expanduser(_filled(text)))  # noqa: PTH111

    def paths(name: str) -> tuple[Path, ...]:
        return read(name, lambda text: split_paths(text, settings[name].folder)) or ()

    tolerance = read("tolerance", values.parse_percent)
    against_seconds = read("against-time", values.parse_number)
    count_only = switches["count-only"] and switches["bench"]
    suite = read("suite", lambda text: values.parse_choice(text, SUITES)) or "on"
    if count_only and (suite == "only" or config.getoption("mlx_operators")):
        raise pytest.UsageError(
            "the built-in suite times the machine, so it cannot run with --mlx-count-only"
        )
    return Options(
        bench=switches["bench"],
        count_only=count_only,
        profile=switches["profile"],
        save=switches["save"],
        operators=switches["operators"],
        isolate=switches["isolate"],
        tf32=read("tf32", _parse_on_off),
        suite="off" if count_only else suite,
        device=read("device", lambda text: values.parse_choice(text, DEVICES)) or "auto",
        min_efficiency=read("min-efficiency", values.parse_share),
        peak_bandwidth_gbs=read("peak-bandwidth", values.parse_bandwidth),
        simulate=read("simulate", _filled),
        simulate_folder=settings["simulate"].folder if "simulate" in settings else config.rootpath,
        expect=read("expect", _filled),
        fail_on=read("fail-on", _parse_fail_on) or frozenset(),
        history=path("history") or config.rootpath / DEFAULT_HISTORY,
        tolerance=DEFAULT_TOLERANCE if tolerance is None else tolerance,
        against=read("against", _filled),
        against_python=path("against-python"),
        against_seconds=DEFAULT_AGAINST_SECONDS if against_seconds is None else against_seconds,
        against_turns=read("against-turns", lambda text: values.parse_choice(text, TURNS)) or "call",
        against_source=paths("against-source"),
        against_helpers=paths("against-helpers"),
        json=path("json"),
        markdown=path("markdown"),
        html=path("html"),
        given=bool(settings) or any(switches.values()),
    )


def _find(config: pytest.Config, name: str) -> _Setting | None:
    here = config.invocation_params.dir
    if (text := config.getoption(_ini_name(name))) is not None:
        return _Setting(text, f"--mlx-{name}", here)
    if name in _ENVIRONMENT and (text := os.environ.get(_ENVIRONMENT[name], "").strip()):
        return _Setting(text, _ENVIRONMENT[name], here)
    value = _ini(config, name)
    if value is None or value == "":
        return None
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return _Setting(text, _ini_name(name), config.inipath.parent if config.inipath else config.rootpath)


def _ini(config: pytest.Config, name: str) -> object:
    try:
        return config.getini(_ini_name(name))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{_ini_name(name)}: {error}") from None


def _ini_name(name: str) -> str:
    return "mlx_" + name.replace("-", "_")


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("needs a value")
    return text.strip()


def split_paths(text: str, folder: Path) -> tuple[Path, ...]:
    """Return the paths of a setting, which commas or lines separate."""
    names = map(str.strip, _filled(text).replace(",", "\n").splitlines())
    return tuple(folder / name for name in names if name)


def _parse_fail_on(text: str) -> frozenset[str]:
    return frozenset(values.parse_choice(word, FAIL_ON) for word in text.replace(",", " ").split())


def _parse_on_off(value: object) -> bool:
    return values.parse_choice(value, ("on", "off")) == "on"

"""The plugin's flags, and their values from the command line, the environment and the ini file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_mlx import values

SUITE_ID = "mlx-suite"  # the first part of every built-in benchmark's id
WORKER_PLUGIN = "mlx-paired-worker"  # registered in each side of a paired run
ESTIMATOR_PLUGIN = "mlx-estimator"
DEFAULT_HISTORY = ".mlx-bench"
DEFAULT_TOLERANCE = 0.05

_SWITCHES = {
    "bench": "Run the built-in suite, time mlx_benchmark tests, and judge both against profile and history.",
    "count_only": "Judge the benchmarks' work and memory, and time nothing. It implies --mlx-bench.",
    "profile": "With --mlx-bench: show where each benchmark's time goes, by source line.",
    "save": "Add this run to the history.",
    "operators": "Add attention, quantized matmul and other operators of real models to the built-in suite.",
    "isolate": "Seed MLX, NumPy and random before each test; restore MLX's device, streams and limits after.",
}


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("needs a value")
    return text.strip()


def parse_path(text: str) -> Path:
    """The shell leaves the ~ in --html=~/report.html alone."""
    return Path(os.path.expanduser(_filled(text)))  # noqa: PTH111 (pathlib's raises for an unknown user)


def _paths(text: str) -> list[Path]:
    """Commas or lines separate them."""
    return [parse_path(name) for name in _filled(text).replace(",", "\n").splitlines() if name.strip()]


def _one_of(*choices: str) -> Callable[[str], str]:
    return lambda text: values.parse_choice(text, choices)


def _fail_on(text: str) -> frozenset[str]:
    return frozenset(map(_one_of("skip", "new", "inconclusive", "changed"), text.replace(",", " ").split()))


def _on_off(text: str) -> bool:
    return _one_of("on", "off")(text) == "on"


class _Flag(NamedTuple):
    metavar: str
    help: str
    parse: Callable[[str], Any] = _filled
    default: object = None


_FLAGS = {
    "suite": _Flag(
        "on|off|only",
        "The built-in suite beside your tests (default), left out, or alone.",
        _one_of("on", "off", "only"),
        "on",
    ),
    "device": _Flag(
        "auto|gpu|cpu", "The device to run on (default: auto).", _one_of("auto", "gpu", "cpu"), "auto"
    ),
    "tf32": _Flag("on|off", "Whether float32 products may use TF32 (default: MLX decides).", _on_off),
    "min_efficiency": _Flag(
        "PCT", "Fail when the best bandwidth is below this share of peak.", values.parse_share
    ),
    "peak_bandwidth": _Flag(
        "GBS", "The peak bandwidth of a machine that has no profile, in GB/s.", values.parse_bandwidth
    ),
    "simulate": _Flag("MACHINE|cuda|cpu", "Select tests as that Mac, machine file or Linux backend would."),
    "estimate": _Flag(
        "MACHINE",
        "Estimate the benchmarks on that machine, computing no large array. It implies --mlx-bench.",
    ),
    "expect": _Flag("SPEC", "Stop at once unless this machine matches the chip spec."),
    "fail_on": _Flag(
        "skip,new,inconclusive,changed",
        "Also fail on a hardware skip, on no baseline, on no verdict, or on a changed output.",
        _fail_on,
        frozenset(),
    ),
    "history": _Flag(
        "DIR", f"The folder of saved runs (default: {DEFAULT_HISTORY} in the rootdir).", parse_path
    ),
    "tolerance": _Flag(
        "PCT", "The smallest slowdown that counts (default: 5).", values.parse_percent, DEFAULT_TOLERANCE
    ),
    "against": _Flag(
        "REF", "Compare the working tree with its merge base with REF, both measured now, in turns."
    ),
    "against_python": _Flag(
        "PATH", "The base's interpreter. Alone, it compares two environments on this tree.", parse_path
    ),
    "against_time": _Flag(
        "SECONDS",
        "The most to spend on benchmarks that stay inconclusive (default: 120).",
        values.parse_number,
        120.0,
    ),
    "against_turns": _Flag(
        "call|process",
        "With process, the two sides are never alive at once (default: call).",
        _one_of("call", "process"),
        "call",
    ),
    "against_source": _Flag(
        "DIR,...", "The folders from which the project's modules are imported, like src.", _paths, ()
    ),
    "against_helpers": _Flag(
        "PATH,...", "Further files and folders that go with a new benchmark to the base.", _paths, ()
    ),
    "json": _Flag("FILE", "Write the result file.", parse_path),
    "markdown": _Flag("FILE", "Write a Markdown report.", parse_path),
    "html": _Flag("FILE", "Write a self-contained HTML report.", parse_path),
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
    peak_bandwidth: float | None
    simulate: str | None
    estimate: str | None  # it is `simulate` too
    simulate_folder: Path  # where a relative machine file is looked for
    cpu_named: bool  # as the user has set it: a paired run's workers are always given a device
    expect: str | None
    fail_on: frozenset[str]
    history: Path
    tolerance: float
    against: str | None
    against_python: Path | None
    against_time: float
    against_turns: str
    against_source: tuple[Path, ...]
    against_helpers: tuple[Path, ...]
    json: Path | None
    markdown: Path | None
    html: Path | None
    given: bool  # whether any of them was set

    @property
    def only_selects(self) -> bool:
        """Whether the machine is simulated and the figures are not its own, so that they get no verdict."""
        return self.simulate is not None and self.estimate is None


_OPTIONS = pytest.StashKey[Options]()
INITIAL_ENVIRON = pytest.StashKey[dict[str, str]]()  # from before any conftest.py


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("mlx", "MLX hardware and benchmarks")
    for name, text in _SWITCHES.items():
        group.addoption(_flag(name), action="store_true", help=text)
        parser.addini(f"mlx_{name}", text, type="bool", default=False)
    for name, flag in _FLAGS.items():
        group.addoption(_flag(name), metavar=flag.metavar, help=flag.help)
        parser.addini(f"mlx_{name}", flag.help, default=None)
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
        return _on_off(config.known_args_namespace.mlx_tf32 or config.getini("mlx_tf32"))
    except (TypeError, ValueError):
        return None


class Setting(NamedTuple):
    text: str
    source: str  # where it was given, for an error
    folder: Path  # where its paths start


def estimate_setting(config: pytest.Config) -> Setting | None:
    """Return --mlx-estimate, also before the command line is fully parsed."""
    typed = config.known_args_namespace
    if typed.mlx_estimate is not None:
        return Setting(typed.mlx_estimate, "--mlx-estimate", config.invocation_params.dir)
    # In the ini file, it applies only to the runs that benchmark.
    if typed.mlx_bench or typed.mlx_count_only or _ini(config, "bench"):
        return _from_ini(config, "estimate")
    return None


def ini_setting(name: str, value: object, folder: Path) -> Setting | None:
    if value in (None, "", []):
        return None
    return Setting(
        ",".join(map(str, value)) if isinstance(value, list) else str(value), f"mlx_{name}", folder
    )


def read_setting(name: str, setting: Setting | None) -> Any:
    """Return the value of the flag `name`, or its default. Raises ValueError."""
    if setting is None:
        return _FLAGS[name].default
    try:
        value = _FLAGS[name].parse(setting.text)
    except ValueError as error:
        raise ValueError(f"{setting.source}: {error}") from None
    if isinstance(value, list):
        return tuple(setting.folder / path for path in value)
    return setting.folder / value if isinstance(value, Path) else value


def _parse(config: pytest.Config) -> Options:
    settings = {name: _find(config, name) for name in _FLAGS} | {"estimate": estimate_setting(config)}
    switches = {name: bool(config.getoption(f"mlx_{name}") or _ini(config, name)) for name in _SWITCHES}
    try:
        flags = {name: read_setting(name, setting) for name, setting in settings.items()}
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    flags["history"] = flags["history"] or config.rootpath / DEFAULT_HISTORY
    given = any(settings.values()) or any(switches.values())

    # In the ini file, it applies only to the runs that benchmark.
    switches["bench"] |= config.getoption("mlx_count_only")
    switches["count_only"] &= switches["bench"]
    if flags["estimate"]:
        switches["bench"] = switches["count_only"] = True
        settings["simulate"], flags["simulate"] = settings["estimate"], flags["estimate"]
    if switches["count_only"]:
        if flags["suite"] == "only" or config.getoption("mlx_operators"):
            raise pytest.UsageError(
                "the built-in suite times the machine, so it cannot be counted or estimated"
            )
        flags["suite"] = "off"
    simulate = settings["simulate"]
    flags |= switches
    folder = simulate.folder if simulate else config.rootpath
    return Options(**flags, simulate_folder=folder, cpu_named=flags["device"] == "cpu", given=given)


def _find(config: pytest.Config, name: str) -> Setting | None:
    here = config.invocation_params.dir
    if (text := config.getoption(f"mlx_{name}")) is not None:
        return Setting(text, _flag(name), here)
    if name in _ENVIRONMENT and (text := os.environ.get(_ENVIRONMENT[name], "").strip()):
        return Setting(text, _ENVIRONMENT[name], here)
    return _from_ini(config, name)


def _from_ini(config: pytest.Config, name: str) -> Setting | None:
    return ini_setting(name, _ini(config, name), config.inipath.parent if config.inipath else config.rootpath)


def _ini(config: pytest.Config, name: str) -> object:
    try:
        return config.getini(f"mlx_{name}")
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"mlx_{name}: {error}") from None


def _flag(name: str) -> str:
    return "--mlx-" + name.replace("_", "-")


def is_built_in(item: pytest.Item) -> bool:
    return item.nodeid.startswith(f"{SUITE_ID}::")


def is_benchmark(item: pytest.Item) -> bool:
    return "mlx_benchmark" in getattr(item, "fixturenames", ()) or is_built_in(item)

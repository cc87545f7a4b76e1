"""What a run records. These classes are the result file's format: add fields, never change one."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from pytest_mlx.counting.work import Advice, Estimate, LineWork, Work
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.profiling.profile import FunctionTime, Profile

FORMAT = 1
# How benchmarks are measured. Raise it when times, memory or counts of unchanged code may move.
METHOD = 5
EVERYTHING = "*"  # among an acceptance's ids
IMPOSSIBLE_SHARE = 1.05  # an efficiency above this is a measuring error

# The metrics that are compared with a baseline, and the statuses of those that differ from it.
TIMES = ("time", "rate")
MEMORY = ("peak_memory", "total_memory", "retained_memory", "leak")
# "comparison" stands for all of them.
COMPARED = (*TIMES, "work", "estimated_rate", *MEMORY, "output", "comparison")
WORSE, BETTER = ("slower", "more", "larger"), ("faster", "less", "smaller")
DIFFERENT = ("changed", "broken")  # of an output


@dataclass(frozen=True)
class Change:
    """A result against its baseline. Fractions are of time: 0.1 is 10% slower."""

    estimate: float
    low: float
    high: float
    tolerance: float
    baseline_seconds: float
    baseline_runs: int  # in a paired run, the pairs of processes
    baseline_commit: str | None = None
    versions: tuple[str, ...] = ()  # what differs from the baseline, like "MLX 0.32.4 -> 0.32.5"
    conditions: tuple[str, ...] = ()  # likewise for settings, power and load
    seconds: float | None = None  # this run's time, of the same kind as baseline_seconds
    statistic: str | None = None  # that kind: "fastest" round, "median" or "mean"
    paired: bool = False  # whether the sides were measured in turns
    median: float | None = None  # the change in the median, if the mean is what was judged


@dataclass(frozen=True)
class Anchor:
    """The levels that a benchmark is held to, handed from run to run so that small steps cannot add up."""

    seconds: float | None
    control_seconds: dict[str, float] = field(default_factory=dict, hash=False)  # method 1 only
    peak_memory_bytes: int | None = None
    commit: str | None = None
    mlx_version: str | None = None  # method 1 only
    input_memory_bytes: int | None = None
    retained_memory_bytes: int | None = None
    work: Work | None = None  # the cheapest count so far, unless that is the result's own
    work_commit: str | None = None
    total_memory_bytes: int | None = None


@dataclass(frozen=True)
class Against:
    """The other side of a paired run."""

    commit: str | None = None  # None if it is this tree in another environment
    versions: dict[str, str] = field(default_factory=dict, hash=False)
    python: str | None = None  # None if both sides share an environment
    seconds: float | None = None  # per call
    ratios: tuple[float, ...] = ()  # this side's time over the other's, one for each pair of processes
    profile: Profile | None = None  # with --mlx-profile
    borrowed: bool = False  # it lacks the benchmark, so this side's ran on its code


@dataclass(frozen=True)
class Cause:
    """A source line that accounts for a change."""

    kind: str  # "edit", "promotion", "work", "wait", "python", "memory", "retained" or "broken"
    path: str  # relative to the folder that it is imported from
    line: int
    function: str
    amount: str = ""  # like "17% more work"
    source: str = ""  # the line's text
    detail: str = ""  # like "new: 1 ArgSort"
    file: str | None = None  # from the repository's root; None for a file outside it
    # The judge gives these, from which `amount` and `detail` are worded.
    size: float = 0.0  # a share of the call's cost, bytes or seconds; below 0 for a saving
    before: LineWork | None = None
    after: LineWork | None = None
    base_seconds: float = 0.0
    leads_to: str = ""  # for an edit, the costly line that it calls or feeds


@dataclass(frozen=True)
class Finding:
    """What is known of one metric of one benchmark. docs/reference.md lists the metrics and statuses."""

    metric: str
    status: str
    now: float | None = None
    base: float | None = None  # the baseline's figure, or the limit
    interval: Change | None = None  # of a time or a rate
    causes: tuple[Cause, ...] = ()
    fails: bool = False
    name: str = ""  # a rate's; among a run's own findings, a benchmark's id
    unit: str | None = None  # what a rate counts
    tolerance: float | None = None
    commit: str | None = None  # the baseline's
    why: str = ""  # a word for why it is unknown, or for what made it fail
    details: tuple[str, ...] = ()  # names, errors and other text that goes with it
    counts: tuple[Work, Work] | None = None  # the baseline's and this one, until they have been worded

    @property
    def change(self) -> float | None:
        """The figure against the baseline's: 0.1 is 10% more."""
        return self.now / self.base - 1 if self.now is not None and self.base else None

    @property
    def is_step(self) -> bool:
        """Whether it differs from its baseline, either way."""
        return self.metric in COMPARED and (self.fails or self.status in (*WORSE, *BETTER, *DIFFERENT))

    @property
    def is_regression(self) -> bool:
        """Whether it fails against its baseline, so that an acceptance would excuse it."""
        return self.fails and self.is_step and self.status != "new"


@dataclass(frozen=True)
class Result:
    """One benchmark in one run, as it is stored and shown. A figure that does not apply is None.

    Each of its rates has a row of its own, with `rate_of` set, in which `seconds` is the inverse of the rate.
    """

    id: str
    seconds: float | None  # the median per call; None if the benchmark was only counted
    device: str | None = None  # "gpu" or "cpu"
    outcome: str = "passed"  # or "failed", "xfailed"
    # Built in: "bandwidth", "sweep", "dispatch", "matmul", "quantized", "operator" or "error". Else None.
    kind: str | None = None
    name: str | None = None  # a built-in benchmark's short name, like "triad" or "float16"
    file: str | None = None  # from the repository's root, or else from the rootdir
    line: int | None = None  # counted from 1
    workload: dict[str, str] = field(default_factory=dict, hash=False)
    code: str | None = None  # a digest of the benchmark's own code
    test: str | None = None  # the id without its parameters, if it has any
    parameters: dict[str, str] = field(default_factory=dict, hash=False)  # as short text, like "float16"
    group: str | None = None  # from pytest-benchmark's marker
    rate_of: str | None = None  # for a rate `TEST::name`, the id of the benchmark whose calls gave it

    samples: tuple[float, ...] = ()  # seconds per call, one a round
    rounds: int | None = None
    calls_per_sample: int | None = None
    spread: float | None = None  # half the samples' interquartile range, as a fraction of their median
    first_call_seconds: float | None = None
    warmup_seconds: float | None = None
    dispatch_seconds: float | None = None  # what an almost empty call costs on this device

    bytes: int | None = None  # this and the next three are per call
    flops: int | None = None
    tokens: int | None = None
    items: int | None = None
    unit: str | None = None  # what the items are, like "images"
    array_bytes: int | None = None  # the size of each array of a built-in kernel
    bandwidth_gbs: float | None = None
    gflops: float | None = None
    tokens_per_second: float | None = None
    items_per_second: float | None = None
    peak_bandwidth_gbs: float | None = None
    efficiency: float | None = None  # of peak_bandwidth_gbs
    ceiling_bandwidth_gbs: float | None = None  # the ceilings are measured, in the same run
    ceiling_gflops: float | None = None
    ceiling_efficiency: float | None = None  # of the ceiling that bounds the work
    bound: str | None = None  # "memory", "compute" or "dispatch"
    tf32: bool | None = None  # whether this float32 matmul, or the one behind ceiling_gflops, ran as TF32

    peak_memory_bytes: int | None = None  # the rise during a call
    total_memory_bytes: int | None = None  # all that is held for it at that peak, weights included
    leftover_memory_bytes: int | None = None  # see MemoryUse.leftover_bytes
    input_memory_bytes: int | None = None  # the arrays that a call is given, weights included
    retained_memory_bytes: int | None = None  # still in use after a call, while its output lives
    cache_memory_bytes: int | None = None  # MLX's buffer cache after a call that began with it empty
    peak_memory_wander: float | None = None  # method 1 only
    growth_bytes_per_call: int | None = None  # what every call adds for good, whoever holds it
    leak_bytes_per_call: int | None = None  # the part of that which no argument holds

    # These three describe the control workloads of method 1, and are empty in later runs.
    control_seconds: dict[str, float] = field(default_factory=dict, hash=False)
    control_spread: dict[str, float] = field(default_factory=dict, hash=False)
    control_response: dict[str, tuple[float, ...]] = field(default_factory=dict, hash=False)

    work: Work | None = None
    first_work: Work | None = None  # the first call's, if it differs
    functions: tuple[FunctionTime, ...] | None = None  # in a saved run, to explain a later slowdown
    profile: Profile | None = None  # with --mlx-profile
    estimate: Estimate | None = None  # with --mlx-estimate; and beside a time on a Mac of the chip table

    tolerance: float | None = None  # the test's own, if it has one
    against: Against | None = None  # set if the verdicts come from a paired run, not from the history
    anchor: Anchor | None = None
    acceptances: tuple[str, ...] = ()  # those that this benchmark has honoured on this machine
    findings: tuple[Finding, ...] = ()

    # These are filled from the findings, by report.wording.worded.
    verdict: str | None = None  # on time
    reason: str | None = None  # what a reader must know beside the verdicts
    change: Change | None = None
    memory_verdict: str | None = None
    baseline_memory_bytes: int | None = None  # the baseline's peak
    memory_reason: str | None = None  # which figures grew or shrank
    work_verdict: str | None = None
    work_change: float | None = None  # in estimated cost: 0.1 is 10% more
    work_compared: tuple[str, ...] = ()  # which of "operations", "flops" and "bytes" the verdict rests on
    work_reason: str | None = None  # how the work differs, or why some of it was not compared
    output_verdict: str | None = None  # "same", "changed" or "broken"
    advice: tuple[Advice, ...] = ()  # the largest saving first
    causes: tuple[Cause, ...] = ()  # of a change in work, time or memory; the likeliest first
    failure: str | None = None  # the message with which it failed its test

    speedup: float | None = None  # of the candidate over the baseline, from mlx_benchmark.compare
    speedup_low: float | None = None
    speedup_high: float | None = None

    @property
    def is_regression(self) -> bool:
        return any(finding.is_regression for finding in self.findings)

    @property
    def raised(self) -> bool:
        """Whether its test ended in an error, which leaves it without figures."""
        return any(finding.metric == "error" for finding in self.findings)


@dataclass(frozen=True)
class Requirements:
    """The ids of the tests that have hardware markers."""

    ran: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()


@dataclass(frozen=True)
class Run:
    hardware: HardwareInfo
    results: tuple[Result, ...] = ()
    time: str | None = None  # ISO 8601, in UTC
    commit: str | None = None
    branch: str | None = None
    dirty: bool | None = None
    versions: dict[str, str] = field(default_factory=dict, hash=False)  # "MLX", "Python", "macOS", ...
    conditions: dict[str, str] = field(default_factory=dict, hash=False)  # load, power, settings
    judging: str | None = None  # how the bandwidth was judged, in a sentence
    complete: bool = True  # False if the run was cut off
    requirements: Requirements = Requirements()
    vanished: tuple[str, ...] = ()  # ids that the history has and the project no longer does
    method: int = 1  # see METHOD
    tolerance: float | None = None  # the project's; None if it was given on the command line
    findings: tuple[Finding, ...] = ()  # on the whole run, and on benchmarks that have no result


class Past(NamedTuple):
    """A stored result, with its run."""

    result: Result
    run: Run


@dataclass(frozen=True)
class Acceptance:
    name: str  # what results record once they have honoured it
    ids: tuple[str, ...]
    reason: str
    time: str | None = None

    def covers(self, result_id: str) -> bool:
        return any(selects(one, result_id) for one in self.ids)


def selects(given: str, result_id: str) -> bool:
    """As on pytest's command line, a folder, file, class or function stands for everything in it."""
    given = given.rstrip("/")
    within = (given + "[", given + "::", given + "/")
    forms = (result_id, typeable(result_id))
    return given == EVERYTHING or any(one == given or one.startswith(within) for one in forms)


def typeable(result_id: str) -> str:
    """An id that has control characters, escaped as pytest does by default. Any other is left as it is."""
    return result_id if result_id.isprintable() else result_id.encode("unicode_escape").decode()


def parse_time(text: str | None) -> datetime:
    """A run without a time sorts first."""
    moment = datetime.fromisoformat(text) if text else datetime.min
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")

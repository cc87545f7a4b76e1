"""Are the times of --mlx-profile true?

python -m benchmarks.studies.line_times

On a GPU the model has the shape of Llama 3.2 1B; on a CPU it has 4 million parameters.
"""

import time

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from benchmarks.harness.models import LLAMA_1B, LLAMA_4M, build
from benchmarks.harness.scripts import parse, parser_for
from pytest_mlx.bench.ceilings import Ceilings
from pytest_mlx.counting.count import count_workload
from pytest_mlx.hardware import detect_hardware
from pytest_mlx.measure.device import Target, default_device_name
from pytest_mlx.measure.workload import Workload
from pytest_mlx.profiling.run import profile_workload
from pytest_mlx.report.profile_text import by_line, timed_seconds

ON_GPU = default_device_name() == "gpu"
OPERATIONS = {
    "sort": lambda x: mx.sort(x),
    "product": lambda x: x[: len(x) // 4] @ x,
    "exponential": lambda x: mx.exp(x),
    "softmax": lambda x: mx.softmax(x, -1),
    "running sum": lambda x: mx.cumsum(x, 0),
    "transposed copy": lambda x: mx.contiguous(x.T),
    "largest": lambda x: mx.argmax(x, -1),
}


def started(fn, *args):
    workload = Workload(fn, args)
    workload.first_call()
    return workload


def fastest(workload):
    return min(workload.time_round(1) for _ in range(7))


def profiled(workload, dispatch):
    """Return the profile, and the seconds that it took."""
    work, start = count_workload(workload), time.perf_counter()
    profile = profile_workload(workload, work.operations, dispatch.of_call(work.operations, work.waits))
    return profile, time.perf_counter() - start


def against_each_alone(width, dispatch):
    x = mx.random.normal((width, width))
    profile, _ = profiled(started(lambda: [operation(x) for operation in OPERATIONS.values()]), dispatch)
    print(f"an empty evaluation: {dispatch.call_seconds * 1e6:.0f} us")
    for name, operation in OPERATIONS.items():
        (line,) = (row for row in by_line(profile, None) if row.frame.source.startswith(f'"{name}"'))
        alone = fastest(started(operation, x))
        print(f"{name}: {alone * 1e6:,.0f} us alone; its line has {line.total.seconds / alone:.2f} of that")


def against_the_call(name, workload, dispatch):
    profile, seconds = profiled(workload, dispatch)
    call = fastest(workload)
    outcome = f"the lines add up to {timed_seconds(profile) / call:.2f} of that"
    outcome = "bound by dispatch" if profile.dispatch_bound else outcome
    print(f"{name}: {call * 1e3:.1f} ms; {outcome}; the profile took {seconds:.1f} s")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--width", type=int, default=12_288 if ON_GPU else 512, help="of the lines' matrix")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 512, 2048] if ON_GPU else [1, 32])
    options = parse(parser, width=128, tokens=[1])
    dispatch = Ceilings(Target(detect_hardware(), default_device_name())).dispatch
    against_each_alone(options.width, dispatch)
    model = build(LLAMA_1B, mx.bfloat16) if ON_GPU else build(LLAMA_4M)
    for length in options.tokens:
        workload = started(
            lambda tokens: model(tokens, cache=make_prompt_cache(model)), mx.arange(length)[None]
        )
        against_the_call(f"a pass of {length} tokens", workload, dispatch)


if __name__ == "__main__":
    main()

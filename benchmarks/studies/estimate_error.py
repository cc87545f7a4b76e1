"""The error of --mlx-estimate against others' published runs of mlx-lm on Macs, and the fit of its constants.

    python -m benchmarks.studies.estimate_error [--half=fit] [--fit] [--cache=FOLDER]

Each model is counted once for each length of prompt, with a few generated tokens, and the counts are kept in
--cache. A step's work grows in line with the context, so the last two steps give those of the whole run.
--check compares that with the estimate of a whole run.

Where a source does not give the GPU's cores, the run is priced for every bin that it may have, and the
geometric mean is taken. Where it gives no lengths, the prompt has 64 tokens and 256 are generated.
"""

import gc
import pickle
import sys
import tempfile
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from scipy.optimize import least_squares

from benchmarks.harness.estimates import RATES, estimated, generate, mac
from benchmarks.harness.scripts import parser_for
from pytest_mlx.bench.estimator import Estimator
from pytest_mlx.counting import estimate
from pytest_mlx.counting.work import LineWork, Work
from pytest_mlx.hardware.chips import builtin_chips
from pytest_mlx.hardware.machines import Machine, every_mac
from pytest_mlx.measure.workload import Workload

# A count depends on the machine only by whether it has matrix units.
ESTIMATORS = {False: Estimator(mac("M4 Max")), True: Estimator(mac("M5 Max"))}
with ESTIMATORS[False].active():  # mlx-lm makes its Metal kernels as it loads
    from benchmarks.studies.published_models import PublishedRun, build, checkpoint, runs

CONSTANTS = [
    "BANDWIDTH_SHARE",
    "FLOPS_SHARE",
    "KERNEL_SECONDS",
    "SLOWER_KERNEL_START",
    "EMULATED_BFLOAT16",
    "IN_FLIGHT_BYTES",
]
TARGETS = {"generation_tps": 0.15, "prompt_tps": 0.25, "peak_gb": 0.10}
TOKENS, WORST_ROWS = 4, 6
USUAL_PROMPT_TOKENS, USUAL_TOKENS = 64, 256


def count(run, cache, tokens=TOKENS):
    """Return a generation's Work, its least memory, and the work of each of its evaluations."""
    machine, prompt = mac(run.machine), run.prompt_tokens or USUAL_PROMPT_TOKENS
    published = checkpoint(run.model)
    nax = bool(machine.hardware.nax) and prompt > 1024  # which fuses more kinds of attention
    name = (published.config, published.dtype, published.bits, published.group_size, prompt, tokens, nax)
    file = cache / ("-".join(map(str, (*name, published.mxfp4_experts))) + ".pickle")
    if not file.exists():
        print(f"counting {run.model} after {prompt} tokens", file=sys.stderr, flush=True)
        estimator = ESTIMATORS[nax]
        with estimator.active():
            model = build(run.model)
            mx.eval(model.parameters())
            workload = Workload(generate, (model, mx.arange(prompt) % 1000, tokens))
            _, measured = estimated(estimator, workload, RATES)
        file.write_bytes(pickle.dumps((measured.work, measured.memory.total_bytes, workload.evaluations)))
    return pickle.loads(file.read_bytes())


@dataclass
class Counted:
    """A published run, with what its estimate needs."""

    run: PublishedRun
    machines: list[Machine]  # that it may have run on
    work: Work
    total_bytes: int
    evaluations: list[LineWork]

    def rates(self, machine):
        """Return prompt_tps and generation_tps, as the clock of an estimate would give them."""
        weights = estimate.weights_of(machine)
        seconds = [weights.of_line(one) for one in self.evaluations if one.operations]
        tokens = self.run.generated_tokens or USUAL_TOKENS
        step = seconds[-1] + (seconds[-1] - seconds[-2]) * (tokens / 2 - TOKENS)
        prompt_tps = (self.run.prompt_tokens or USUAL_PROMPT_TOKENS) / sum(seconds[:-TOKENS])
        return prompt_tps, tokens / ((tokens - 1) * step)

    def ratios(self):
        """Return each published figure's estimate over it."""
        prompt_tps, generation_tps = np.exp(np.log(list(map(self.rates, self.machines))).mean(axis=0))
        peak_gb = estimate.with_memory(self.work.estimate, self.work, self.total_bytes).memory_bytes / 1e9
        found = {"generation_tps": generation_tps, "prompt_tps": prompt_tps, "peak_gb": peak_gb}
        return {name: found[name] / getattr(self.run, name) for name in found if getattr(self.run, name)}


def machines_of(run):
    named = mac(run.machine)
    if run.cores_known:
        return [named]
    alike = [one for one in every_mac(builtin_chips()) if one.hardware.chip == named.hardware.chip]
    if run.machine.endswith("GB"):
        alike = [one for one in alike if one.hardware.total_memory_gb == named.hardware.total_memory_gb]
    return list({one.hardware.gpu_cores: one for one in alike}.values())


def fit(counted):
    """Print the constants that give the least error, by a loss that a few far rows do not lead."""

    def errors(logarithms, rows):
        with patch.multiple(estimate, **dict(zip(CONSTANTS, np.exp(logarithms), strict=True))):
            return np.log([ratio for one in rows for ratio in one.ratios().values()])

    # The rows without their cores are of one machine. Which it is, is fitted too, or it would bias the rest.
    start, fits = np.log([getattr(estimate, name) for name in CONSTANTS]), []
    for choose in (min, max):
        rows = [replace(one, machines=[choose(one.machines, key=attrgetter("tflops"))]) for one in counted]
        fits.append(least_squares(errors, start, loss="soft_l1", f_scale=0.1, args=[rows]))
    for name, value in zip(CONSTANTS, np.exp(min(fits, key=attrgetter("cost")).x), strict=True):
        print(f"{name} = {value:.3g}")


def report(counted):
    times = []
    for name, target in TARGETS.items():
        rows = [(one.ratios()[name], one.run) for one in counted if getattr(one.run, name)]
        print(f"{name}: the median absolute error, whose target is {target:.0%}")
        for words, servers in {"all": (True, False), "direct": (False,), "through a server": (True,)}.items():
            ratios = np.array([ratio for ratio, run in rows if run.server in servers])
            if len(ratios):
                print(
                    f"  {words:17} {len(ratios):3} rows {np.median(abs(ratios - 1)):6.1%}; "
                    f"estimated over published {np.median(ratios):.2f}"
                )
        for ratio, run in sorted(rows, key=lambda row: -abs(np.log(row[0])))[:WORST_ROWS]:
            print(f"  {ratio:5.2f} {run.machine}, {run.model}, {run.prompt_tokens}{', server' * run.server}")
        if name != "peak_gb":
            times += [ratio for ratio, _ in rows]
    print("Measured over estimated time, 10th and 90th percentile:", np.percentile(times, [10, 90]).round(2))


def check(one, cache):
    """Print how the rates from a few tokens compare with those that an estimate of the whole run reads."""
    work, *_ = count(one.run, cache, one.run.generated_tokens)
    machine = mac(work.machine)
    for name, rate in zip(RATES, one.rates(machine), strict=True):
        print(f"{one.run.model}, {name}: {rate:.1f}, and {work.estimate.rates[name]:.1f} from the whole run")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--half", choices=["fit", "held_out"], default="held_out")
    parser.add_argument("--fit", action="store_true", help="fit the constants, on the half called fit")
    parser.add_argument("--check", metavar="MODEL", help="also estimate this model's whole run")
    parser.add_argument("--cache", type=Path, help="a folder for the counts; empty it when counting changes")
    options = parser.parse_args()
    half = "fit" if options.fit or options.smallest else options.half
    usable = [run for run in runs() if run.half == half and not run.excluded]
    if options.smallest:
        usable = [run for run in usable if run.model == "llama-3.2-1b-4bit"]
    gc.freeze()  # or each search for arrays would go through transformers and torch
    with tempfile.TemporaryDirectory() as folder:
        cache = options.cache or Path(folder)
        cache.mkdir(parents=True, exist_ok=True)
        counted = [Counted(run, machines_of(run), *count(run, cache)) for run in usable]
        if options.check:
            check(next(one for one in counted if one.run.model == options.check), Path(folder))
    if options.fit:
        fit(counted)
    report(counted)


if __name__ == "__main__":
    main()

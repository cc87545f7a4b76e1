"""Whether advice is right: do pieces drawn at random, once followed, lower the cost and keep the output?

    python -m benchmarks.studies.advice [--models PREFIX,...] [--seed 1] [--pieces 20] [--survey FILE]
    python -m benchmarks.studies.advice --time

It estimates the models of benchmarks/harness/zoo.py on an M3 Max, and draws from the distinct pieces that
reports would show. Each is followed in a copy of its package, by its entry in advice_edits.py. Costs are
estimated at full width, and outputs are compared as under --mlx-against, on the small model.
mlx_embeddings must be importable, at its commit 9b28270.

--survey keeps the pieces in a file, or reads them if it exists.
--time instead times pieces in mlx-vlm's whole vision towers, old and new in turns, on the default device.
"""

import contextlib
import importlib
import importlib.util
import json
import os
import random
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import mlx.core as mx

from benchmarks.harness import zoo
from benchmarks.harness.advice_edits import EDITS
from benchmarks.harness.scripts import parse, parser_for
from pytest_mlx.bench.estimator import Estimator
from pytest_mlx.bench.outputs import first_output
from pytest_mlx.counting.count import count_workload
from pytest_mlx.hardware.chips import builtin_chips
from pytest_mlx.hardware.machines import read_machine
from pytest_mlx.judge.outputs import compare_outputs
from pytest_mlx.measure.comparison import compare
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.workload import Workload
from pytest_mlx.report.wording import worded
from pytest_mlx.results.records import Result

PACKAGES = ("mlx_lm", "mlx_vlm", "mlx_audio", "mlx_embeddings")
SHOWN = 3
# Pieces in mlx-vlm whose saving does not depend on which kernels Metal has.
TIMED = [
    "mlx_vlm/models/sam3/position.py:131",
    "mlx_vlm/models/kimi_k25/vision.py:232",
    "mlx_vlm/models/step3p7/vision.py:30",
    "mlx_vlm/models/qwen2_vl/vision.py:143",
    "mlx_vlm/models/qwen3_omni_moe/vision.py:143",
]


def forget_packages():
    """Their modules ask for Metal as they load, so each setting imports them anew."""
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]
    importlib.invalidate_caches()


@contextlib.contextmanager
def source(line=None):
    """Import the packages as they are, or else from a copy in which the advice on this line is followed."""
    forget_packages()
    with tempfile.TemporaryDirectory() as folder:
        if line:
            path = line.rpartition(":")[0]
            package = Path(importlib.util.find_spec(path.partition("/")[0]).origin).parent
            shutil.copytree(package, Path(folder, package.name), copy_function=os.symlink)
            file = Path(folder, path)
            text = file.read_text(encoding="utf-8")
            for pattern, replacement in EDITS[line]:
                text, found = re.subn(pattern, replacement, text)
                if not found:
                    raise SystemExit(f"{path} has changed: it no longer has {pattern}")
            file.unlink()
            file.write_text(text, encoding="utf-8")
        sys.path.insert(0, folder)
        try:
            yield
        finally:
            sys.path.remove(folder)


def estimating():
    return Estimator(read_machine("M3 Max", Path(), builtin_chips())).active()


def count(name):
    workload = Workload(*zoo.build(name))
    workload.first_call()
    return count_workload(workload, again=False)


def survey(names):
    """Return the pieces that reports would show, each with the workload in which it saves most."""
    pieces, outcomes = {}, Counter()
    with source(), estimating():
        for name in names:
            try:
                work = count(name)
            except (Exception, SystemExit) as error:
                outcomes[name.partition("/")[0], "not built"] += 1
                print(f"{name}: not built: {error!r:.100}", flush=True)
                continue
            outcomes[name.partition("/")[0], "counted" if work.knows("bytes") else "without shapes"] += 1
            for one in worded(Result(name, None, work=work)).advice[:SHOWN]:
                print(f"{name}: {one.kind} at {one.line} saves {one.saving:.1%}: {one.source}", flush=True)
                key = f"{one.kind} {one.line}"
                pieces[key] = max(pieces.get(key, (0, "")), (one.saving, name))
    print(*(f"{package}: {number} {outcome}" for (package, outcome), number in outcomes.items()), sep="\n")
    return pieces


def follow(line, name):
    """Return the share of the cost that following a piece saves, and the finding on the output."""
    costs, outputs = [], []
    for side in (None, line):
        with source(side), estimating():
            work = count(name)
            costs.append(work.weights.of_work(work))
        with source(side):
            workload = Workload(*zoo.build(name, small=True))
            workload.prepare_first()
            outputs.append(first_output(workload, None)[2])
    return 1 - costs[1] / costs[0], compare_outputs(outputs[1:], outputs[:1])


def check(pieces, drawn):
    right, kinds = Counter(), Counter()
    for piece in drawn:
        (kind, line), (promised, name) = piece.split(), pieces[piece]
        kinds[kind] += 1
        if line not in EDITS:
            print(f"{piece}: advice_edits.py has no entry for it")
            continue
        saved, output = follow(line, name)
        right[kind] += saved > 0 and output.status == "same"
        error = f"{output.now or 0:.2g} of {output.tolerance or 0:.2g} {output.why}".strip()
        print(
            f"{piece}: promised {promised:.1%}, saved {saved:.1%}; output {output.status} ({error})",
            flush=True,
        )
    print(*(f"{kind}: {right[kind]} of {number}" for kind, number in kinds.items()), sep="; ")
    print(f"{right.total()} of {len(drawn)} lower the cost and keep the output; drawn from {len(pieces)}")


def time_in_turns(line, small):
    sides = []
    for side in (None, line):
        with source(side):
            sides.append(Workload(*zoo.vision_tower(line.split("/")[2], small, whole=not small)))
            sides[-1].first_call()
    found, _ = compare(*sides, StoppingRule(max_seconds=0.01 if small else 4))
    print(f"{line}: {found.speedup:.2f}x ({found.low:.2f} to {found.high:.2f})", flush=True)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--models", type=lambda text: tuple(text.split(",")), default=PACKAGES)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pieces", type=int, default=20)
    parser.add_argument("--survey", type=Path)
    parser.add_argument("--time", nargs="*", metavar="LINE")
    options = parse(parser, models=("mlx_vlm/kimi_k25",), pieces=1)
    if options.time is not None:
        print(mx.device_info().get("device_name"))
        for line in options.time or TIMED:
            time_in_turns(line, options.smallest)
        return
    if options.survey and options.survey.exists():
        pieces = json.loads(options.survey.read_text(encoding="utf-8"))
    else:
        pieces = survey([name for name in zoo.names() if name.startswith(options.models)])
        if options.survey:
            options.survey.write_text(json.dumps(pieces), encoding="utf-8")
    check(pieces, random.Random(options.seed).sample(sorted(pieces), min(options.pieces, len(pieces))))


if __name__ == "__main__":
    main()

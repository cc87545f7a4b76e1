"""Does a failure name the line at which a slowdown was planted?

python -m benchmarks.studies.planted_lines [--trials N] [--seed N] [FAMILY ...]

Each trial edits a copy of one of mlx-lm's files, at a random line that gives a floating array: it wraps the
line's value or adds a line after it, and moves the whole file down. Both versions are then counted as
mlx_benchmark does. The tolerance is 0, so that a plant too small to fail a test must be found too.
"""

import ast
import functools
import importlib
import itertools
import random
import sys
import tempfile
import types
from collections import Counter
from pathlib import Path

import mlx.core as mx
from mlx import nn, optimizers
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.trainer import default_loss

from benchmarks.harness.models import LLAMA_TINY
from benchmarks.harness.scripts import parse, parser_for
from pytest_mlx.counting.count import count_workload
from pytest_mlx.hardware import detect_hardware
from pytest_mlx.judge.lines import python_causes, work_causes
from pytest_mlx.judge.work import compare_work, weights_for
from pytest_mlx.measure.workload import Workload
from pytest_mlx.profiling.functions import slowest_functions
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Change

FAMILIES = ("qwen3", "gemma3_text", "phi3", "olmo2", "starcoder2")
CONFIG = LLAMA_TINY | {"head_dim": 32, "rope_theta": 1e4, "sliding_window_pattern": 2}
PLANTS = {
    "operation": ["mx.nan_to_num({})", "mx.clip({}, -1e4, 1e4)", "mx.abs({})"],
    "promotion": ["({}).astype(mx.float32)", "({}) * mx.ones(1)"],
    "wait": ["(v := {}, mx.eval(v))[0]", "(v := {}, v.sum().item())[0]"],
    "copy": ["mx.concatenate(mx.split({}, [1], -1), -1)", "mx.contiguous(mx.contiguous(({}).T).T)"],
    "Python": ["({}, sum(i * i for i in range(STEPS)))[0]", "({}, sorted(map(str, range(STEPS))))[0]"],
}
PYTHON_SHARE, STEP_SECONDS = 0.25, 1e-7  # Python work adds about this much to a call


def model_of(module, family):
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(CONFIG | {"model_type": family}))
    model.set_dtype(mx.float16)
    return model


def prefill(module, family):
    model, tokens = model_of(module, family), mx.arange(16)[None]
    return lambda: model(tokens, cache=make_prompt_cache(model))


def training(module, family):
    model, optimizer, batch = model_of(module, family), optimizers.SGD(0.0), mx.arange(9)[None]
    gradient = nn.value_and_grad(model, default_loss)

    def step():
        (loss, _), gradients = gradient(model, batch, mx.array([[0, 9]]))
        optimizer.update(model, gradients)
        return loss

    return step


def sampling(module, _):
    sampler = module.make_sampler(temp=0.7, top_p=0.9, min_p=0.05, top_k=40)
    logprobs = nn.log_softmax(mx.random.normal((2, 2048))).astype(mx.float16)
    return lambda: sampler(logprobs)


def load(original, source, folder, **names):
    """Import a version of a module from a folder of its own, as another checkout would be."""
    path = folder / f"version_{len(sys.modules)}" / Path(original.__file__).name
    path.parent.mkdir()
    path.write_text(source)
    module = sys.modules[path.parent.name] = types.ModuleType(path.parent.name)
    vars(module).update(names, __package__=original.__package__)
    exec(compile(source, path, "exec"), vars(module))
    return module


def candidates(build, original, source, folder):
    """Return each one-line assignment or return that gives a floating array, and what is known of it."""
    statements = {
        node.lineno: node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Assign | ast.Return) and node.value and node.lineno == node.end_lineno
    }
    lines, seen = source.splitlines(), {}
    for number, node in statements.items():
        lines[number - 1] = wrapped(lines[number - 1], node, "note({})")

    def note(value):
        frame = sys._getframe(1)
        if isinstance(value, mx.array) and value.ndim > 1 and mx.issubdtype(value.dtype, mx.floating):
            seen.setdefault(frame.f_lineno, []).append((value.dtype, frame.f_code.co_qualname))
        return value

    run = build(load(original, "\n".join(lines), folder, note=note))
    seen.clear()
    run()
    first = {number: runs[0] for number, runs in seen.items()}
    seen.clear()
    run()  # now without the Python of compiled functions
    return [(statements[number], *first[number], len(seen.get(number, ()))) for number in sorted(first)]


def wrapped(line, node, template):
    start, end = node.value.col_offset, node.value.end_col_offset
    return line[:start] + template.format(f"({line[start:end]})") + line[end:]


def planted(source, node, template, rng):
    """Return the new source, and the number of the guilty line."""
    lines, number, moved = source.splitlines(), node.lineno, rng.randrange(1, 20)
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and rng.random() < 0.5:
        name = node.targets[0].id
        lines.insert(number, f"{' ' * node.col_offset}{name} = {template.format(name)}")
        number += 1
    else:
        lines[number - 1] = wrapped(lines[number - 1], node, template)
    return "\n" * moved + "\n".join(lines), number + moved


def started(run):
    workload = Workload(run)
    workload.first_call()
    return workload


@functools.cache
def baseline(build, family, folder):
    name = "mlx_lm.sample_utils" if build is sampling else f"mlx_lm.models.{family}"
    original = importlib.import_module(name)
    source = Path(original.__file__).read_text()
    sites = candidates(lambda module: build(module, family), original, source, folder)
    workload = started(build(load(original, source, folder), family))
    return original, source, sites, workload, count_workload(workload)


def trial(kind, build, family, folder, rng):
    """Return the place of the guilty line among those named (None if it is not), and a description."""
    original, source, sites, before, work = baseline(build, family, folder)
    if kind == "promotion":
        sites = [site for site in sites if site[1] != mx.float32]
    if kind in ("wait", "Python"):  # neither can happen in a compiled function
        sites = [site for site in sites if site[3]]
    if not sites:
        return None
    node, _, function, runs = rng.choice(sites)
    template = rng.choice(PLANTS[kind])
    if kind == "Python":
        slowdown = PYTHON_SHARE * min(before.time_round(1) for _ in range(3))
        template = template.replace("STEPS", str(round(slowdown / runs / STEP_SECONDS)))
    text, number = planted(source, node, template, rng)
    after = started(build(load(original, text, folder), family))
    if kind == "Python":
        now, base = ([Measurement("", 0, functions=slowest_functions(one))] for one in (after, before))
        causes = python_causes(now, base, Change(PYTHON_SHARE, 0, 1, 0, slowdown / PYTHON_SHARE, 1))
        hits = [cause.function == function.replace(".<locals>", "") for cause in causes]
    else:
        weights = weights_for(mx.default_device().type.name, HARDWARE)
        now, base = ([Measurement("", 0, work=one)] for one in (count_workload(after), work))
        causes = work_causes(compare_work(now, base, weights, 0), weights)
        hits = [(cause.path, cause.line) == (Path(original.__file__).name, number) for cause in causes]
    named = [f"{cause.path}:{cause.line} ({cause.kind})" for cause in causes]
    return hits.index(True) if any(
        hits
    ) else None, f"{number}: {text.splitlines()[number - 1].strip()} -> {named}"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", default=FAMILIES)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parse(parser, families=FAMILIES[:1], trials=len(PLANTS))
    rng, outcomes = random.Random(options.seed), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for kind in itertools.islice(itertools.cycle(PLANTS), options.trials):
            outcome = None
            while outcome is None:  # until the workload has a line for this kind
                build, family = (
                    rng.choice([prefill] * 3 + [sampling, training]),
                    rng.choice(options.families),
                )
                outcome = trial(kind, build, family, Path(folder), rng)
            place, description = outcome
            for row in (kind, build.__name__, "all"):
                outcomes.update(
                    {(row, "trials"): 1, (row, "first"): place == 0, (row, "named"): place is not None}
                )
            if place != 0:
                print(
                    f"{'missed' if place is None else 'not first'}: {build.__name__}, {family}, {description}"
                )
    for row in (*PLANTS, "prefill", "sampling", "training", "all"):
        first, named, total = (outcomes[row, column] for column in ("first", "named", "trials"))
        print(f"{row}: first in {first} of {total}, among the first three in {named}")


if __name__ == "__main__":
    HARDWARE = detect_hardware()
    main()

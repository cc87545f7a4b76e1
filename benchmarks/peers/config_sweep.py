"""Sets each field of each family's configuration to another value, and compares with transformers.

    python -m benchmarks.peers.config_sweep [--only PATTERN] [--seed N] [FAMILY ...]

transformers saves a tiny checkpoint, which is loaded as the worker loads it. Its float32 logprobs must equal
transformers', or it must be refused. The prompt is longer than the window and the original context.
Then some random mixes of the fields that were equal are tried.
"""

import os
import random
import re
import sys
import warnings
from collections import Counter

from benchmarks.harness.engine import ENVIRONMENT

os.environ.update(ENVIRONMENT)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import gc

import transformers

from benchmarks.harness.scripts import parse, parser_for
from benchmarks.harness.sweep import FAMILIES, check, variants_of

MIXES, MIXED_FIELDS = 6, 8


def sweep(family, pattern, seed):
    """Each variant's label and outcome. They mean nothing for a family whose defaults cannot be compared."""
    variants = variants_of(family)
    defaults = check(family, variants.pop("defaults"))
    yield "defaults", defaults
    if defaults.verdict != "equal":
        return
    served = {}
    for label, candidates in variants.items():
        if re.search(pattern, label):
            outcome = check(family, candidates)
            yield label, outcome
            if outcome.verdict == "equal":
                served[label] = outcome.changes
    # Some fields matter only together.
    chooser = random.Random(f"{family} {seed}")
    for _ in range(MIXES if len(served) >= MIXED_FIELDS else 0):
        labels = chooser.sample(sorted(served), MIXED_FIELDS)
        changes = {name: value for label in labels for name, value in served[label].items()}
        yield "+".join(labels), check(family, [changes])


def main():
    parser = parser_for(__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", default=FAMILIES)
    parser.add_argument("--only", default="", metavar="PATTERN", help="the fields whose names match")
    parser.add_argument("--seed", type=int, default=0, help="for the mixes of fields")
    args = parse(parser, families=["llama"], only="rope")
    if unknown := set(args.families) - set(FAMILIES):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. The families are {', '.join(FAMILIES)}.")
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    gc.freeze()  # or each collection walks all of vLLM and torch
    counts = Counter()
    for family in args.families:
        for label, outcome in sweep(family, args.only, args.seed):
            counts[outcome.verdict] += 1
            print(f"{family:20} {label:40} {outcome.verdict:10} {outcome.detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return bool(counts["DIFFERENT"] or counts["CRASHED"] or not counts["equal"])


if __name__ == "__main__":
    sys.exit(main())

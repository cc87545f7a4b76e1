"""Estimates prefill and decoding for each of mlx-lm's architectures, and checks the counts.

    python -m benchmarks.studies.estimate_architectures [MODEL_TYPE ...]

Each is estimated with few layers that are wide enough to be hollow. The check is made on a narrow model, for
which nearly every array is taken to be large: that count must equal the one of a run that computes them all.
"""

import copy
import gc
import importlib
import os
import pkgutil
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import mlx.core as mx
from mlx import nn

from benchmarks.harness.estimates import RATES, estimated, generate, mac
from benchmarks.harness.scripts import parse, parser_for
from pytest_mlx.bench.estimator import Estimator
from pytest_mlx.counting import hollow
from pytest_mlx.counting.answers import answering_for
from pytest_mlx.counting.count import count_workload
from pytest_mlx.counting.metal import MetalGraph
from pytest_mlx.counting.work import VIEWS
from pytest_mlx.measure.workload import Workload

MACHINE = "M3 Max 64GB"
PROMPT_TOKENS, TOKENS = 40, 2
LOWERED_BYTES = 1024
# By how much each field of a narrow config grows.
WIDER = [
    (8, "hidden_size n_embd dim_model_base block_dim mamba_d_ssm mamba_d_head mamba_head_dim"),
    (8, "head_dim v_head_dim swa_head_dim swa_v_head_dim global_head_dim kv_lora_rank q_lora_rank"),
    (32, "intermediate_size n_inner moe_intermediate_size ffn_hidden_size expert_ffn_hidden_size"),
    (128, "vocab_size vocab_size_per_layer_input"),
]
FACTORS = {name: factor for factor, names in WIDER for name in names.split()}


def model_types():
    from mlx_lm import models

    names = [module.name for module in pkgutil.iter_modules(models.__path__)]
    source = {name: (Path(models.__path__[0]) / f"{name}.py").read_text() for name in names}
    return [name for name in names if "class Model(" in source[name]]


def narrow_config(model_type):
    """Return the config that the study of served architectures uses, or one that is made alike."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    from benchmarks.harness import architectures
    from vllm_mlx.serving.model_config import translate

    name = {"minimax": "minimax_m2"}.get(model_type, model_type)
    if name in architectures.ARCHITECTURES:
        stated = architectures.tiny_config(name)
    else:
        stated = architectures._text_config(name, model_type)
    kind = next(
        (known[name] for known in (_CONFIG_REGISTRY, CONFIG_MAPPING) if name in known), PreTrainedConfig
    )
    return translate(stated, kind.from_dict(copy.deepcopy(stated)), {}) | {"model_type": model_type}


def widened(config):
    wide = {}
    for name, value in config.items():
        if isinstance(value, dict):
            value = widened(value)
        elif type(value) is int:
            value *= FACTORS.get(name, 1)
        wide[name] = value
    return wide


def generation(config, dtype=mx.bfloat16):
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))
    model.set_dtype(dtype)
    nn.quantize(model, class_predicate=can_quantize)
    model.eval()
    mx.eval(model.parameters())
    return Workload(generate, (model, mx.arange(3, 3 + PROMPT_TOKENS), TOKENS))


def can_quantize(path, layer):
    return hasattr(layer, "to_quantized") and layer.weight.shape[-1] % 64 == 0


def count(config):
    workload = generation(config, mx.float32)  # a CPU has no other for its experts
    workload.first_call()
    work = count_workload(workload, again=False)
    # An estimate takes a slice of an evaluated array at once, so views count only where they move data.
    kernels = {name: one for name, one in work.by_operation.items() if one.bytes or name not in VIEWS}
    return kernels | {"waits": work.waits, "missing": work.missing}


def check(model_type, estimator):
    """Return a verdict, and its reason."""
    machine = mac(MACHINE)
    try:
        with answering_for(machine), MetalGraph().building():
            config = narrow_config(model_type)
            real = count(config)
    except (Exception, SystemExit) as error:
        return "no model", summary(error)
    try:
        with estimator.active():
            with patch.object(hollow, "_SMALL_BYTES", LOWERED_BYTES):
                narrow = count(config)
            found, measured = estimated(estimator, generation(widened(config)), RATES)
    except Exception as error:
        return "FAILED", summary(error)
    if narrow != real:
        return "DIFFERS", " ".join(sorted({name for name, _ in narrow.items() ^ real.items()}))
    notes = "; ".join([*measured.work.missing, *found.made_up[:-1]])
    if found.rates.keys() != RATES.keys() or found.memory_bytes is None:
        return "unknown", notes
    return "estimated", f"{found.rates['prompt']:7.0f} {found.rates['generation']:5.0f} tokens/s  {notes}"


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE")
    names = parse(parser, names=["llama"]).names
    importlib.import_module("vllm_mlx.serving.model_config")  # for the machine that it is really on
    estimator = Estimator(mac(MACHINE))
    with estimator.active():
        importlib.import_module("mlx_lm")
    names = names or model_types()
    counts = Counter()
    gc.freeze()  # or each search for arrays would go through vLLM and torch
    for model_type in names:
        verdict, reason = check(model_type, estimator)
        counts[verdict] += 1
        print(f"{model_type:24} {verdict:10} {reason}".rstrip(), flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return bool(counts["FAILED"] or counts["DIFFERS"] or not counts["estimated"])


if __name__ == "__main__":
    sys.exit(main())

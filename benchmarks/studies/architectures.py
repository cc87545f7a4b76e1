"""Lists each architecture that vLLM and mlx-lm share as served or refused.

    python -m benchmarks.studies.architectures [MODEL_TYPE ...]

Each gets a tiny checkpoint with random weights. "Served" means that vLLM gave the greedy float32 tokens and
logprobs of the module that the worker loads, for a ragged batch with chunked prompts and a shared prefix.
`benchmarks.peers.config_sweep` compares that module with transformers.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.harness.engine import ENVIRONMENT, add_tokenizer, engine

os.environ.update(ENVIRONMENT)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from vllm import SamplingParams
from vllm.transformers_utils.config import _CONFIG_REGISTRY, get_config

from benchmarks.harness.architectures import ARCHITECTURES, tiny_config
from benchmarks.harness.models import random_tokens, save, sensitive
from benchmarks.harness.scripts import parse, parser_for
from vllm_mlx.serving.checkpoint import load_faithfully, load_text_model
from vllm_mlx.serving.model_config import translate

OPTIONS = {"dtype": "float32", "max_model_len": 128, "max_num_batched_tokens": 48, "max_num_seqs": 4}
OPTIONS |= {"block_size": 16, "kv_cache_memory_bytes": 2**24, "language_model_only": True}
# Prompts with one seed share their beginning.
PROMPTS = [random_tokens({"vocab_size": 259}, *row) for row in [(35, 0), (1, 1), (21, 2), (40, 0)]]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
TOLERANCE = 1e-3
MEDIA = {"merge_kernel_size": 2, "temporal_merge_kernel_size": 4, "image_mean": [0] * 3, "image_std": [1] * 3}
PREPROCESSOR = {"image_processor_type": "CLIPImageProcessor", "media_proc_cfg": MEDIA}


def check(model_type, folder):
    """A verdict, and its reason."""
    if model_type not in CONFIG_MAPPING and model_type not in _CONFIG_REGISTRY:
        # Stands in for the class that such a checkpoint brings along, under --trust-remote-code.
        AutoConfig.register(model_type, type("RemoteConfig", (PreTrainedConfig,), {"model_type": model_type}))
    try:
        config = tiny_config(model_type)
        if model_type == "gemma4":
            config["vision_config"] = {}  # vLLM refuses one with no image encoder
        (folder / "config.json").write_text(json.dumps(config))
        resolved = get_config(folder, trust_remote_code=False)
        fields = translate(config, resolved, {})
        stock = sensitive(fields)
        score(stock, PROMPTS[0], [0])
    except (Exception, SystemExit) as error:
        return "refused", f"mlx-lm does not run it: {summary(error)}"
    # vLLM reads this for some families, even to serve their text alone.
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    if model_type == "ernie4_5_moe":
        # The original checkpoints have this, and mlx-lm's module does not.
        for mixture in (layer.mlp for layer in stock.layers if "gate" in layer.mlp):
            mixture.moe_statics = {"e_score_correction_bias": mx.zeros((1, config["moe_num_experts"]))}
    add_tokenizer(save(folder, stock, config))
    try:
        module = load_faithfully(
            load_text_model, folder, mx.float32, fields, resolved, OPTIONS["max_model_len"]
        )
        with engine(str(folder), **OPTIONS) as llm:
            results = llm.generate([{"prompt_token_ids": row} for row in PROMPTS], GREEDY, use_tqdm=False)
    except Exception as error:
        return "refused", summary(error)
    for prompt, output in zip(PROMPTS, (result.outputs[0] for result in results), strict=True):
        tokens, logprob = score(module, prompt, list(output.token_ids))
        if tokens != list(output.token_ids) or abs(logprob - output.cumulative_logprob) > TOLERANCE:
            return "WRONG", f"{output.token_ids} at {output.cumulative_logprob}, not {tokens} at {logprob}"
    return "served", ""


def score(module, prompt, output):
    """The likeliest token at each place of the output, and their summed logprobs, from one pass."""
    logits = module(mx.array([prompt + output]), cache=make_prompt_cache(module))[0, len(prompt) - 1 : -1]
    return logits.argmax(axis=1).tolist(), (logits.max(axis=1) - mx.logsumexp(logits, axis=1)).sum().item()


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE", default=sorted(ARCHITECTURES))
    names = parse(parser, names=["llama"]).names
    counts = Counter()
    for model_type in names:
        with tempfile.TemporaryDirectory() as folder:
            verdict, reason = check(model_type, Path(folder))
        counts[verdict] += 1
        print(f"{model_type:20} {ARCHITECTURES[model_type]:40} {verdict:12} {reason}".rstrip(), flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return bool(counts["WRONG"] or not counts["served"])


if __name__ == "__main__":
    sys.exit(main())

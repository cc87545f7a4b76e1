"""Compares each architecture with transformers, on a tiny checkpoint that transformers saved itself.

    python -m benchmarks.peers.transformers_checkpoints [MODEL_TYPE ...]

`benchmarks.architectures` shows that vLLM gives the tokens of mlx-lm's module. It cannot see a field of
config.json that mlx-lm misreads. Here that module is loaded as the worker loads it, and its float32 logprobs
for a prompt must equal those of transformers.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.architectures import PROMPTS, summary  # first, as it sets up vLLM's environment

# isort: split
import mlx.core as mx
import torch
import transformers
from mlx_lm.models.cache import make_prompt_cache
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from vllm.transformers_utils.config import get_config

from benchmarks.harness.architectures import ARCHITECTURES
from benchmarks.harness.torch_models import build_in_transformers
from vllm_mlx.runtime.loading import load_weights
from vllm_mlx.serving.model_config import translate

PROMPT = max(PROMPTS, key=len)
TOLERANCE = 0.01


def check(model_type, folder):
    """A verdict, and its reason."""
    try:
        model = build_in_transformers(model_type)
        expected = model(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0].log_softmax(-1)
        model.save_pretrained(folder)
    except (Exception, SystemExit) as error:
        return "unchecked", f"no reference can be built: {summary(error)}"
    try:
        stated = json.loads((folder / "config.json").read_text())
        config = translate(stated, get_config(folder, trust_remote_code=False), {})
        module = load_weights(folder, mx.float32, config=config)
        logits = module(mx.array([PROMPT]), cache=make_prompt_cache(module))[0].tolist()
    except (Exception, SystemExit) as error:
        return "refused", summary(error)
    gaps = (torch.tensor(logits).log_softmax(-1) - expected).abs().amax(-1)
    if gaps.max() <= TOLERANCE:
        return "equal", f"within {gaps.max():.1g}"
    return "DIFFERENT", f"by up to {gaps.max():.2g}, from token {(gaps > TOLERANCE).int().argmax()} on"


def main(names):
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    counts = Counter()
    for model_type in names or sorted(ARCHITECTURES.keys() & CONFIG_MAPPING_NAMES.keys()):
        with tempfile.TemporaryDirectory() as folder:
            verdict, reason = check(model_type, Path(folder))
        counts[verdict] += 1
        print(f"{model_type:20} {verdict:10} {reason}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))


if __name__ == "__main__":
    main(sys.argv[1:])

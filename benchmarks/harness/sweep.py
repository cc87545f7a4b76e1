"""Comparing the runtime with transformers, on a tiny checkpoint that transformers saved itself."""

import json
import tempfile
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from vllm.transformers_utils.config import get_config

from benchmarks.harness.architectures import ARCHITECTURES
from benchmarks.harness.models import random_tokens
from benchmarks.harness.torch_models import build_in_transformers, config_in_transformers, save_as_published
from benchmarks.harness.variants import variants
from vllm_mlx.runtime.layout import Layout
from vllm_mlx.runtime.loading import UnsupportedModelError
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.passes import stream
from vllm_mlx.runtime.pool import BlockPool
from vllm_mlx.runtime.sequence import Span
from vllm_mlx.runtime.vision.families import ADAPTERS, load_vision_model
from vllm_mlx.serving.checkpoint import load_faithfully, load_text_model
from vllm_mlx.serving.fidelity.lengths import longest_sequence
from vllm_mlx.serving.model_config import translate

# With this ending, a model is loaded as for images, through mlx-vlm.
WITH_IMAGES = "+images"
# olmo needs a package of its own, and transformers builds no tiny language model for the other two.
TEXT_FAMILIES = sorted(ARCHITECTURES.keys() & CONFIG_MAPPING_NAMES.keys() - {"olmo", "muse_spark", "step3p5"})
FAMILIES = TEXT_FAMILIES + [name + WITH_IMAGES for name in TEXT_FAMILIES if name in ADAPTERS]
PROMPT = random_tokens({"vocab_size": 128}, 56)
# A prefill, a second chunk, and decoding.
CUTS = (0, 40, 55, 56)
TOLERANCE = 0.001


@dataclass(frozen=True)
class Outcome:
    verdict: str  # equal, refused, unchecked, DIFFERENT or CRASHED
    detail: str = ""
    changes: dict | None = None


def variants_of(family):
    return variants(config_in_transformers(family.removesuffix(WITH_IMAGES)).get_text_config())


def check(family, candidates):
    """The outcome for the first of these changes with which transformers runs."""
    for changes in candidates:
        outcome = _check_once(family, changes, nudge=0)
        if outcome.verdict == "DIFFERENT":
            # Two experts may tie to within rounding. A nudge ends a tie, and no real difference.
            outcome = _check_once(family, changes, nudge=1e-4)
        if outcome.verdict != "unchecked":
            break
    return replace(outcome, changes=changes)


def _check_once(family, changes, nudge):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            model = build_in_transformers(family.removesuffix(WITH_IMAGES), **changes)
            for weight in model.parameters() if nudge else ():
                weight.add_(nudge * torch.randn_like(weight))
            expected = their_logprobs(model)
            save_as_published(model, folder)
            resolved = get_config(folder, trust_remote_code=False)
        except Exception as error:
            return Outcome("unchecked", summary(error))
        return compare(folder, resolved, expected, family.endswith(WITH_IMAGES))


def their_logprobs(model):
    logits = model(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0]
    if not logits.isfinite().all():
        raise ValueError("transformers' logits are not finite")
    return logits.log_softmax(-1).numpy()


def compare(folder, resolved, expected, with_images=False, tolerance=TOLERANCE):
    config = translate(json.loads((folder / "config.json").read_text()), resolved, {})
    longest, reason = longest_sequence(resolved.get_text_config())
    if longest is not None and longest < len(PROMPT):
        return Outcome("refused", reason)
    loader = load_vision_model if with_images else load_text_model
    try:
        model = prepare(load_faithfully(loader, folder, mx.float32, config, resolved, len(PROMPT)))
        found = our_logprobs(model)
    except UnsupportedModelError as error:
        return Outcome("refused", summary(error).replace(str(folder), "it"))
    except Exception as error:
        return Outcome("CRASHED", summary(error))
    gaps = np.abs(found - expected).max(axis=1)
    wrong = ~(gaps <= tolerance)
    if wrong.any():
        return Outcome("DIFFERENT", f"by up to {gaps.max():.2g}, from token {wrong.argmax()} on")
    return Outcome("equal", f"within {gaps.max():.1g}")


def our_logprobs(model):
    layout = Layout(model.layers)
    tables = 1 + np.arange(len(layout.groups) * 4).reshape(-1, 4)
    pool = BlockPool(layout, 1 + tables.size)
    parts = []
    for start, end in pairwise(CUTS):
        spans = [Span(tables.tolist(), start, end, range(start, end), arrival_length=len(PROMPT))]
        tokens = mx.array([PROMPT[start:end]])
        parts.append(stream(model.forward(spans), pool, spans, tokens, lambda logits: logits[0]))
    logits = mx.concatenate(parts)
    return np.array(logits - mx.logsumexp(logits, axis=1, keepdims=True))


def summary(error):
    text = " ".join(str(error).split())
    if len(text) > 240:
        text = f"{text[:120]} ... {text[-120:]}"
    return f"{type(error).__name__}: {text}"

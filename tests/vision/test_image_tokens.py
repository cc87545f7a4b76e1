"""The runtime's greedy float32 tokens equal mlx-vlm's and transformers', however the work is cut up."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from benchmarks.harness.images import image_bench_for
from benchmarks.harness.scheduler import Request, Scheduler
from tests.runtime.test_drafting import Informed
from tests.vision.checkpoints import FAMILIES, MAIN_FAMILIES
from vllm_mlx.runtime.images import Image, cut_outside
from vllm_mlx.runtime.loading import UnsupportedModelError, parameters
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.sequence import Span

COUNT = 10
ONE = ("Look: ", 0, " What is it?")
TWO = (1, " beside ", 2, " Compare them.")
MIXED = [ONE, ("Only text, and longer than a block.",), TWO, (0, 0, "?"), ("Hi",), ("See ", 3, ".")]

main_families = pytest.mark.parametrize("family", MAIN_FAMILIES)


def generate(checkpoint, prompts, module=None, **limits):
    limits = {"pool_tokens": 4096, "block_size": 16} | limits
    scheduler = Scheduler(prepare(module or checkpoint.module), **limits)
    inputs = map(checkpoint.for_runtime, prompts)
    return scheduler.generate([Request(tokens, COUNT, images=images) for tokens, images in inputs])


def check(checkpoint, prompts, **limits):
    assert generate(checkpoint, prompts, **limits) == [checkpoint.mlx_vlm(one, COUNT) for one in prompts]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_equals_both_references(tiny, family):
    check(tiny(family), MIXED if family in MAIN_FAMILIES else MIXED[1:3])
    assert tiny(family).mlx_vlm(TWO, COUNT) == tiny(family).transformers(TWO, COUNT)


@main_families
def test_another_image_of_the_same_size_changes_the_tokens(tiny, family):
    first, second = generate(tiny(family), [ONE, (ONE[0], 2, ONE[2])])
    assert first != second


@main_families
def test_passes_that_end_inside_an_image(tiny, family, monkeypatch):
    monkeypatch.setattr("vllm_mlx.runtime.prefill.PASS_TOKENS", 13)
    check(tiny(family), MIXED[:3])


@main_families
def test_padded_rows_and_rows_that_do_not_fit_the_workspace(tiny, family, monkeypatch):
    monkeypatch.setattr("vllm_mlx.runtime.thresholds.device", lambda: "cuda")
    check(tiny(family), MIXED, workspace_tokens=400)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_drafts_leave_the_tokens_as_they_are(tiny, family):
    checkpoint = tiny(family)
    inputs = [checkpoint.for_runtime(one) for one in MIXED[:3]]
    expected = [checkpoint.mlx_vlm(one, COUNT) for one in MIXED[:3]]
    scheduler = Scheduler(prepare(checkpoint.module), 4096, block_size=16)
    scheduler.runner.drafter = Informed([tokens for tokens, _ in inputs], expected)
    assert (
        scheduler.generate([Request(tokens, COUNT, images=images) for tokens, images in inputs]) == expected
    )
    assert 0 < scheduler.accepted < scheduler.drafted


@main_families
def test_a_checkpoint_that_mlx_vlm_quantized(tiny, family, tmp_path):
    """Quantizing while loading gives the same model."""
    from mlx_vlm.quant_utils import quantize_model
    from mlx_vlm.utils import skip_multimodal_module

    checkpoint = tiny(family)
    folder = shutil.copytree(checkpoint.folder, tmp_path / "4bit")
    config = json.loads((folder / "config.json").read_text())
    model, config = quantize_model(
        checkpoint.load().model,
        config,
        64,
        4,
        quant_predicate=lambda path, _: not skip_multimodal_module(path),
    )
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), parameters(model), metadata={"format": "mlx"})
    module = checkpoint.load(folder)
    assert any(name.endswith("scales") for name in parameters(module))
    expected = [checkpoint.generate_with(module, one, COUNT) for one in MIXED[:2]]
    assert generate(checkpoint, MIXED[:2], module) == expected
    assert generate(checkpoint, MIXED[:2], checkpoint.load(bits=4)) == expected


@main_families
def test_bfloat16_stays_bfloat16(tiny, family):
    """A float32 feature would widen the keys, which the pool then misreads."""
    module, (tokens, images) = tiny(family).load(dtype=mx.bfloat16), tiny(family).for_runtime(ONE)
    inputs = module.inputs_for([Span([], 0, len(tokens), range(len(tokens)), images=images)], {})
    logits = module(mx.array([tokens]), module.make_cache(), **inputs)
    assert inputs["features"].values.dtype == logits.dtype == mx.bfloat16


def test_a_checkpoint_without_its_encoder(tiny, tmp_path):
    checkpoint = tiny("qwen3_5")
    folder = shutil.copytree(checkpoint.folder, tmp_path / "text")
    text = tree_flatten({"language_model": checkpoint.module.model.language_model.parameters()})
    mx.save_safetensors(str(folder / "model.safetensors"), dict(text))
    with pytest.raises(
        UnsupportedModelError, match=r"no image encoder\. For text, add --language-model-only"
    ):
        checkpoint.load(folder)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5"])
def test_rope_scaling_that_mlx_vlm_lacks_is_refused(tiny, family, tmp_path):
    folder = shutil.copytree(tiny(family).folder, tmp_path / "scaled")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_parameters"] |= {"rope_type": "linear", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(
        UnsupportedModelError, match=r"(?i)mlx-vlm cannot load .*rope.scaling.*language-model-only"
    ):
        tiny(family).load(folder)


def test_transformers_keeps_its_own_processors(tiny):
    checkpoint = tiny("qwen3_vl")
    checkpoint.load()
    assert type(transformers.AutoProcessor.from_pretrained(checkpoint.folder)) is type(checkpoint.processor)


@pytest.mark.parametrize("name", ["tiny-smolvlm", "tiny-qwen3-vl"])
def test_the_benchmarks_race_equal_work_within_the_memory_estimate(name):
    bench = image_bench_for(name, mx.float32)
    image = bench.image(0)
    work = [(image, bench.prompt(image, 0))]
    assert bench.ours(work, 3) == bench.theirs(work, 3)
    peak, estimate = bench.encoder_memory()
    assert 0 < peak <= estimate


@given(st.sets(st.integers(0, 30), min_size=1), st.integers(0, 30), st.integers(1, 30))
def test_a_cut_parts_no_tile_and_makes_progress(places, start, size):
    stop = cut_outside([Image("", np.array(sorted(places)), {})], start, start + size)
    assert stop > start
    assert not {stop - 1, stop} <= places
    assert stop == start + size or {start + size - 1, start + size} <= places

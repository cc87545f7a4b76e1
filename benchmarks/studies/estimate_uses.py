"""Estimates the other things that users run: training, loading, streaming, mlx-vlm and mlx-audio."""

import sys
from functools import partial

import mlx.core as mx
import mlx.optimizers
import mlx_lm
import pytest
from mlx import nn
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers

from benchmarks.harness.engine import add_tokenizer
from benchmarks.harness.models import QWEN3_5_1B, build, llama, save
from benchmarks.harness.scripts import run_benchmarks

LLAMA = llama(layers=2, hidden=1024, intermediate=4096, heads=8, kv_heads=2, vocab=259)
QWEN3_5 = QWEN3_5_1B | {"text_config": QWEN3_5_1B["text_config"] | {"num_hidden_layers": 4}}
RATES = {"prompt": lambda last: last.prompt_tps, "generation": lambda last: last.generation_tps}


@pytest.mark.parametrize("use", ["greedy", "lazy", "sampled", "quantized cache", "draft"])
def test_stream_generate(mlx_benchmark, tmp_path, use):
    quantized = LLAMA | {"quantization": {"bits": 4, "group_size": 64}}
    folder = add_tokenizer(save(tmp_path, build(LLAMA, mx.bfloat16, bits=4), quantized))
    model, tokenizer = mlx_lm.load(folder, lazy=use == "lazy")
    options = {
        "sampled": {
            "sampler": make_sampler(0.7, top_p=0.9, top_k=40),
            "logits_processors": make_logits_processors(repetition_penalty=1.1),
        },
        "quantized cache": {"kv_bits": 4, "quantized_kv_start": 0},
        "draft": {"draft_model": model},
    }.get(use, {})
    mlx_benchmark.configure(rates=RATES)
    mlx_benchmark(lambda: list(mlx_lm.stream_generate(model, tokenizer, "Hello. " * 40, 8, **options))[-1])


def test_batch_generate(mlx_benchmark, tmp_path):
    model, tokenizer = mlx_lm.load(add_tokenizer(save(tmp_path, build(LLAMA, mx.bfloat16), LLAMA)))
    prompts = [list(range(3, 3 + length)) for length in (20, 100, 200)]
    mlx_benchmark.configure(rates=RATES)
    mlx_benchmark(lambda: mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=4).stats)


@pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])
@pytest.mark.parametrize("config", [LLAMA, QWEN3_5], ids=["llama", "qwen3_5"])
def test_lora_step(mlx_benchmark, config, compiled):
    """The step of mlx-lm's trainer."""
    model = build(config, mx.bfloat16, bits=4)
    model.freeze()
    linear_to_lora_layers(model, 2, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    model.train()
    optimizer = mlx.optimizers.Adam(1e-5)
    state = [model.state, optimizer.state, mx.random.state]

    def step(batch, lengths):
        (loss, _), gradients = nn.value_and_grad(model, default_loss)(model, batch, lengths)
        optimizer.update(model, gradients)
        return loss

    if compiled:
        step = partial(mx.compile, inputs=state, outputs=state)(step)
    batch, lengths = mx.ones((2, 17), mx.int32), mx.array([[0, 17]] * 2)
    mlx_benchmark(lambda: mx.eval(step(batch, lengths), state))


def generation_with_image(model, image_token, image_tokens, pixels, **options):
    from mlx_vlm.generate import generate_step

    model.set_dtype(mx.bfloat16)
    model.eval()
    tokens = mx.array([[5, 151652, *[image_token] * image_tokens, 7, 8]])
    return lambda: [token for token, _ in generate_step(tokens, model, pixels, None, max_tokens=3, **options)]


def test_qwen2_vl(mlx_benchmark):
    from mlx_vlm.models import qwen2_vl

    text = llama(layers=2, hidden=1536, intermediate=8960, heads=12, kv_heads=2, vocab=151936)
    text |= {"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    config = qwen2_vl.ModelConfig(
        qwen2_vl.TextConfig.from_dict(text), qwen2_vl.VisionConfig(depth=2), "qwen2_vl"
    )
    pixels, grid = mx.zeros((1024, 1176)), mx.array([[1, 32, 32]])
    mlx_benchmark(generation_with_image(qwen2_vl.Model(config), 151655, 256, pixels, image_grid_thw=grid))


def test_gemma3(mlx_benchmark):
    from mlx_vlm.models import gemma3

    text = gemma3.TextConfig("gemma3_text", 2560, 6, 10240)
    vision = gemma3.VisionConfig("siglip_vision_model", 2, 1152, 4304, 16, 14, image_size=896)
    model = gemma3.Model(gemma3.ModelConfig(text, vision, "gemma3", hidden_size=2560))
    mlx_benchmark(generation_with_image(model, 262144, 256, mx.zeros((1, 3, 896, 896))))


def test_whisper(mlx_benchmark):
    from mlx_audio.stt.models.whisper import audio, whisper

    model = whisper.Model(whisper.ModelDimensions(128, 1500, 1280, 20, 2, 51866, 448, 1280, 20, 2))
    sound, tokens = mx.zeros(30 * 16000), mx.array([[50258, 50259, 50360]])
    mlx_benchmark(lambda: model(audio.log_mel_spectrogram(sound, 128)[None].astype(mx.float16), tokens))


def test_audio_codec(mlx_benchmark):
    from mlx_audio.codec.models import DAC

    model, sound = DAC(n_codebooks=2), mx.zeros((1, 1, 44160))
    mlx_benchmark(lambda: model.decode(model.encode(sound)[0]))


if __name__ == "__main__":
    sys.argv.append("--mlx-estimate=M3 Max 64GB")
    run_benchmarks(__file__, __doc__, smallest="greedy")

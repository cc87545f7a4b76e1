"""Vision-language models with random weights, random images for them, and mlx-vlm's own generation."""

from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module

import mlx.core as mx
import numpy as np

from benchmarks.harness.models import llama, random_tokens
from benchmarks.harness.scheduler import Request, Scheduler
from pytest_mlx.measure.lockstep import lockstep
from vllm_mlx.runtime.images import Image
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.vision.families import ADAPTERS
from vllm_mlx.runtime.vlm_import import keeping_auto_processor

# `random_tokens` never draws these.
IMAGE_TOKEN, START_TOKEN = 1, 2
POOL_TOKENS = 2**15


def _smolvlm(text, layers, hidden, heads, side):
    vision = {"model_type": "idefics3", "num_hidden_layers": layers, "num_attention_heads": heads}
    vision |= {"hidden_size": hidden, "intermediate_size": 4 * hidden, "image_size": side, "patch_size": 16}
    return {"model_type": "idefics3", "text_config": text, "vision_config": vision, "scale_factor": 4}


def _qwen3_vl(text, layers, hidden, heads):
    text |= {"head_dim": 128, "rope_theta": 5e6}
    vision = {"depth": layers, "hidden_size": hidden, "intermediate_size": 4 * hidden, "num_heads": heads}
    vision |= {"out_hidden_size": text["hidden_size"], "patch_size": 16}
    vision["deepstack_visual_indexes"] = [layers * quarter // 4 - 1 for quarter in (1, 2, 3)]
    return {"model_type": "qwen3_vl", "text_config": text, "vision_config": vision}


# With each config, the size of an image: SmolVLM's tiles, or Qwen's patches along one side. SmolVLM makes
# 17 tiles of any square image, and 64 patches are 1,024 pixels.
MODELS = {
    "tiny-smolvlm": (_smolvlm(llama(2, 64, 192, 2, 1, 2048), layers=2, hidden=64, heads=2, side=128), 17),
    "tiny-qwen3-vl": (_qwen3_vl(llama(3, 64, 192, 2, 1, 2048), layers=4, hidden=64, heads=1), 16),
    "smolvlm-256m": (
        _smolvlm(llama(30, 576, 1536, 9, 3, 49280), layers=12, hidden=768, heads=12, side=512),
        17,
    ),
    "qwen3-vl-2b": (_qwen3_vl(llama(28, 2048, 6144, 16, 8, 151936), layers=24, hidden=1024, heads=16), 64),
}


def mlx_vlm_tokens(model, inputs, count):
    """Greedy tokens for a processor's output."""
    from mlx_vlm.generate import generate_step

    extra = {name: inputs[name] for name in ("pixel_attention_mask", "image_grid_thw") if name in inputs}
    pixels = inputs.get("pixel_values")
    steps = generate_step(inputs["input_ids"], model, pixels, None, max_tokens=-1, temperature=0, **extra)
    tokens = [next(steps)[0] for _ in range(count)]
    steps.close()
    return tokens


@dataclass(frozen=True)
class ImageBench:
    config: dict
    size: int
    scheduler: Scheduler

    def image(self, seed):
        """An image as its processor leaves it, on the host, at the start of a prompt."""
        vision, rng = self.config["vision_config"], np.random.default_rng(seed)
        if side := vision.get("image_size"):
            inputs = {"pixel_values": rng.random((self.size, 3, side, side), np.float32)}
            inputs["pixel_attention_mask"] = np.ones((self.size, side, side), bool)
            tokens = self.size * (side // 64) ** 2
        else:
            inputs = {"pixel_values": rng.random((self.size**2, 3 * 2 * 16 * 16), np.float32)}
            inputs["image_grid_thw"] = np.array([1, self.size, self.size])
            tokens = self.size**2 // 4
        return Image(str(seed), 1 + np.arange(tokens), inputs)

    def prompt(self, image, seed):
        """The image, and a question of 24 tokens."""
        question = random_tokens(self.config["text_config"], 24, seed)
        return [START_TOKEN, *[IMAGE_TOKEN] * len(image.places), *question]

    def encoder_memory(self):
        """The bytes that encoding an image takes at its peak, and those that the budget allows for.

        MLX may not run ahead of the device, as in a worker that has reached its limit.
        """
        image, module = self.image(0), self.scheduler.runner.model.module
        mx.synchronize()
        with lockstep():
            mx.reset_peak_memory()
            before = mx.get_active_memory()
            mx.eval(module.encode(image.inputs))
        return mx.get_peak_memory() - before, module.tower(len(image.places)).activations(module.dtype.size)

    def forget(self):
        self.scheduler.blocks.forget()
        self.scheduler.runner.model.encoded_images.clear()

    def ours(self, work, count):
        """Greedy outputs for pairs of an image and a prompt, all at once."""
        # mlx-vlm queues the next token's pass before it hands out a token, so run one more too.
        requests = [Request(prompt, count + 1, images=(image,)) for image, prompt in work]
        return [output[:count] for output in self.scheduler.generate(requests)]

    def theirs(self, work, count):
        """The same from mlx-vlm, one by one."""
        outputs = []
        for image, prompt in work:
            inputs = {name: mx.array(value)[None] for name, value in image.inputs.items()}
            if "image_grid_thw" in inputs:
                inputs["pixel_values"] = inputs["pixel_values"][0]
            inputs["input_ids"] = mx.array([prompt])
            outputs.append(mlx_vlm_tokens(self.scheduler.runner.model.module.model, inputs, count))
        return outputs


@lru_cache(maxsize=1)
def image_bench_for(name, dtype):
    config, size = MODELS[name]
    with keeping_auto_processor():
        package = import_module(f"mlx_vlm.models.{config['model_type']}")
    parts = {
        "text_config": package.TextConfig.from_dict(config["text_config"]),
        "vision_config": package.VisionConfig.from_dict(config["vision_config"]),
    }
    tokens = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": START_TOKEN}
    mx.random.seed(0)
    model = package.Model(package.ModelConfig.from_dict(config | parts | tokens))
    model.set_dtype(dtype)
    module = ADAPTERS[config["model_type"]](model).eval()
    return ImageBench(config, size, Scheduler(prepare(module), POOL_TOKENS))

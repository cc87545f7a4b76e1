"""Tiny checkpoints that transformers saves, and what it and mlx-vlm generate with them."""

import json
from functools import cache, cached_property

import mlx.core as mx
import numpy as np
import PIL.Image
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.harness.engine import add_tokenizer
from benchmarks.harness.images import mlx_vlm_tokens
from tests.runtime.families import DELTA_NET, EXPERTS
from vllm_mlx.runtime.images import Image
from vllm_mlx.runtime.vision.families import load_vision_model
from vllm_mlx.serving.model_config import translate

# Each family's special tokens follow the 259 of `add_tokenizer`, and the first stands for a feature.
IMAGE_TOKEN = 259
TEXT = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 320}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TILES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
TILES |= {"image_size": 32, "patch_size": 4}
ROPE = {"rope_type": "default", "rope_theta": 50.0}


def _idefics3(tokenizer):
    config = {"text_config": TEXT | {"model_type": "llama", "rope_parameters": ROPE}, "vision_config": TILES}
    config |= {"image_token_id": IMAGE_TOKEN, "scale_factor": 2, "pad_token_id": 0}
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokens = tokenizer(["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles])
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    return config, transformers.Idefics3Processor(images, tokens, image_seq_len=16), "<image>"


def _gemma3(tokenizer):
    text = TEXT | {"sliding_window": 24, "query_pre_attn_scalar": 16}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    scaled = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
    text["rope_parameters"] = {"sliding_attention": ROPE, "full_attention": scaled}
    config = {"text_config": text, "vision_config": TILES | {"vision_use_head": False}}
    config |= {
        "mm_tokens_per_image": 16,
        "image_token_index": 259,
        "boi_token_index": 260,
        "eoi_token_index": 261,
    }
    names = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    tokens = tokenizer(
        [*names.values(), *("\n" * count for count in (1, 2, 3, 4))], extra_special_tokens=names
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, transformers.Gemma3Processor(images, tokens, image_seq_length=16), "<start_of_image>"


def _qwen(deepstack, rope, **text):
    def describe(tokenizer):
        vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4}
        vision |= {
            "out_hidden_size": 64,
            "num_position_embeddings": 36,
            "deepstack_visual_indexes": deepstack,
        }
        config = {"text_config": TEXT | text | {"rope_parameters": ROPE | rope}, "vision_config": vision}
        names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
        config |= {name: IMAGE_TOKEN + index for index, name in enumerate(names)}
        tokens = tokenizer(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
        sizes = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
        images, videos = (
            transformers.Qwen2VLImageProcessor(**sizes),
            transformers.Qwen3VLVideoProcessor(**sizes),
        )
        placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
        return config, transformers.Qwen3VLProcessor(images, tokens, videos), placeholder

    return describe


FULL_ROPE = {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
HALF_ROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
MIXTURE = EXPERTS | {"num_experts": 4}
FAMILIES = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "gemma3": _gemma3,
    "qwen3_vl": _qwen([0, 1], FULL_ROPE),
    "qwen3_vl_moe": _qwen([0, 1], FULL_ROPE, **MIXTURE),
    "qwen3_5": _qwen([], HALF_ROPE, **DELTA_NET),
    "qwen3_5_moe": _qwen([], HALF_ROPE, **DELTA_NET, **MIXTURE, shared_expert_intermediate_size=64),
}
# One for each adapter.
MAIN_FAMILIES = ["idefics3", "gemma3", "qwen3_vl", "qwen3_5"]


@cache
def picture(seed):
    """Noise in large squares. Seeds of the same parity give the same size."""
    squares = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return PIL.Image.fromarray(squares).resize((24, 56) if seed % 2 else (48, 40), PIL.Image.NEAREST)


class Checkpoint:
    """A prompt is a tuple of parts: text, or the seed of a picture."""

    def __init__(self, family, folder):
        def tokenizer(extra_tokens, **options):
            return transformers.AutoTokenizer.from_pretrained(add_tokenizer(folder, extra_tokens), **options)

        self.folder = folder
        fields, self.processor, self.placeholder = FAMILIES[family](tokenizer)
        config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(fields)))
        torch.manual_seed(0)
        self.torch_model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        for name, weight in self.torch_model.requires_grad_(False).named_parameters():
            _make_sensitive(name, weight)
        self.torch_model.save_pretrained(folder)
        _store_as_published(family, folder / "model.safetensors")
        self.processor.save_pretrained(folder)
        self.mlx_vlm = cache(lambda prompt, count: self.generate_with(self.module, prompt, count))

    def load(self, folder=None, dtype=mx.float32, **options):
        folder = folder or self.folder
        stated = json.loads((folder / "config.json").read_text())
        config = translate(stated, transformers.AutoConfig.from_pretrained(folder), {})
        return load_vision_model(folder, dtype, config=config, **options)

    @cached_property
    def module(self):
        return self.load()

    def text(self, prompt):
        return "".join(part if isinstance(part, str) else self.placeholder for part in prompt)

    def process(self, prompt):
        images = [picture(part) for part in prompt if not isinstance(part, str)]
        return self.processor(
            text=[self.text(prompt)], images=[images] if images else None, return_tensors="pt"
        )

    def for_runtime(self, prompt):
        """The prompt's tokens and images."""
        tokens = self.process(prompt)["input_ids"][0].numpy()
        places, images = np.flatnonzero(tokens == IMAGE_TOKEN), []
        for seed in (part for part in prompt if not isinstance(part, str)):
            alone = self.process((seed,))
            own, places = np.split(places, [int((alone["input_ids"] == IMAGE_TOKEN).sum())])
            batched = {
                "image_grid_thw",
                *(["pixel_values", "pixel_attention_mask"] * (alone["pixel_values"].ndim == 5)),
            }
            inputs = {name: value[0] if name in batched else value for name, value in alone.items()}
            images.append(Image(str(seed), own, inputs))
        return tokens.tolist(), tuple(images)

    def for_vllm(self, prompt):
        images = [picture(part) for part in prompt if not isinstance(part, str)]
        return {"prompt": self.text(prompt)} | ({"multi_modal_data": {"image": images}} if images else {})

    def generate_with(self, module, prompt, count):
        """mlx-vlm's own greedy tokens."""
        inputs = {name: mx.array(value) for name, value in self.process(prompt).items()}
        return mlx_vlm_tokens(module.model, inputs, count)

    def transformers(self, prompt, count):
        inputs = self.process(prompt)
        output = self.torch_model.generate(**inputs, do_sample=False, max_new_tokens=count, eos_token_id=[])
        return output[0, inputs["input_ids"].shape[1] :].tolist()

    def transformers_logprobs(self, prompt, answer):
        """For each token of the prompt but its first, and then of the answer."""
        inputs = self.process(prompt)
        further = {"input_ids": answer, "attention_mask": [1] * len(answer)}
        further |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), [0] * len(answer))
        for name in further.keys() & inputs.keys():
            inputs[name] = torch.cat([inputs[name], torch.tensor([further[name]])], dim=1)
        logits = self.torch_model(**inputs).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]


def _store_as_published(family, path):
    """transformers saves a model that it has not loaded in a layout that mlx-vlm does not read."""
    weights = {}
    for name, weight in load_file(path).items():
        if family == "gemma3":
            name = name.replace("vision_tower.", "vision_tower.vision_model.")
        weights[name] = weight.mT.contiguous() if family == "qwen3_vl_moe" and ".experts." in name else weight
    path.unlink()
    save_file(weights, path, metadata={"format": "pt"})


def _make_sensitive(name, weight):
    """At the usual scale, a model would hardly notice a wrong position or image."""
    if name.endswith("A_log"):
        weight.sub_(6)  # a state that fades slowly
    elif weight.ndim == 1:
        weight.add_(0.1 * torch.randn_like(weight))
    else:
        weight.normal_(std=0.05 if "embed_tokens" in name else 0.15)

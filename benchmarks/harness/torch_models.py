"""transformers' own model for the tiny configuration of each architecture."""

import copy
from itertools import product

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from benchmarks.harness.architectures import IMAGE_MODELS, tiny_config

MAX_PARAMETERS = 60e6
ORIGINAL = "original_max_position_embeddings"
SMALL_TOWER = {"num_hidden_layers": 1, "depth": 1, "intermediate_size": 32}
SMALL_TOWER |= {"hidden_size": 64, "embed_dim": 64, "out_hidden_size": 64, "num_heads": 4}
SMALL_TOWER |= {"num_attention_heads": 4, "deepstack_visual_indexes": []}
# transformers saves these families under older names, unless told not to.
NEWER_NAMES = ("qwen3_5_moe", "qwen3_vl_moe")
# Parts of the names in transformers' model, and in the published checkpoints.
RENAMED = {
    "gemma3": ("vision_tower.", "vision_tower.vision_model."),
    "gemma3n_text": ("model.", "model.language_model."),
}


def config_in_transformers(model_type, **changes):
    """The tiny configuration, with changes to its text model."""
    # Not through AutoConfig, where vLLM puts classes of its own.
    config_class = getattr(transformers, CONFIG_MAPPING_NAMES[model_type])
    fields = copy.deepcopy(tiny_config(model_type))
    del fields["model_type"]
    text = fields.get("text_config", fields)
    text.update(copy.deepcopy(changes))
    if "rope_parameters" in changes:
        text.pop("rope_scaling", None)
        text.pop("original_max_position_embeddings", None)
        original = changes["rope_parameters"] and changes["rope_parameters"].get(ORIGINAL)
        if original and hasattr(config_class, ORIGINAL):
            text[ORIGINAL] = original
    if model_type in IMAGE_MODELS:
        # Gemma 4's towers are optional.
        towers = () if model_type.startswith("gemma4") else config_class.sub_configs
        fields = {key: dict(SMALL_TOWER) for key in towers} | fields
        if model_type == "gemma3":
            fields["mm_tokens_per_image"] = 4
            fields["vision_config"]["vision_use_head"] = False
        if "tie_word_embeddings" in changes:
            fields["tie_word_embeddings"] = changes["tie_word_embeddings"]
    return config_class(**fields)


def build_in_transformers(model_type, **changes):
    config = config_in_transformers(model_type, **changes)
    auto = transformers.AutoModelForCausalLM
    if model_type in IMAGE_MODELS:
        auto = transformers.AutoModelForImageTextToText
    if model_type == "gemma3n":  # its image encoder needs timm
        config, auto = config.text_config, transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
            raise MemoryError("the tiny configuration leaves it large")
    torch.manual_seed(0)
    # Only eager attention applies every field, such as a cap on the scores.
    model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager")
    model.eval().requires_grad_(False)
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("bias") and buffer.ndim == 1]
    for weight in (*model.parameters(), *biases):
        # At the usual scale, and with norms of exactly one, most mistakes would hardly show.
        weight.add_(0.1 * torch.randn_like(weight))
    return model


def save_as_published(model, folder):
    """With the weights' names and layout that the family's published checkpoints have."""
    model_type, weights = model.config.model_type, model.state_dict()
    if model_type == "qwen3_vl_moe":
        weights |= {name: weights[name].mT.contiguous() for name in weights if ".experts." in name}
    if model_type == "muse_glimmer":
        weights = {name: weights[name] for name in weights if "vision" not in name}
    if model_type == "gemma3n_text":
        if model.config.tie_word_embeddings:
            del weights["lm_head.weight"]
        # Layers that share another's keys have unused weights of their own.
        for layer, part in product(range(model.config.num_hidden_layers), ("k_norm", "k_proj", "v_proj")):
            first = weights[f"model.layers.0.self_attn.{part}.weight"]
            weights.setdefault(f"model.layers.{layer}.self_attn.{part}.weight", first.clone())
    if model_type in RENAMED:
        weights = {name.replace(*RENAMED[model_type], 1): weights[name] for name in weights}
    model.save_pretrained(folder, state_dict=weights, save_original_format=model_type not in NEWER_NAMES)
    if model_type == "gemma3n_text":
        transformers.Gemma3nConfig(text_config=model.config).save_pretrained(folder)

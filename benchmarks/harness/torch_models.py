"""transformers' own model for the tiny configuration of each architecture."""

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from benchmarks.harness.architectures import IMAGE_MODELS, tiny_config

MAX_PARAMETERS = 60e6
SMALL_TOWER = {"num_hidden_layers": 1, "depth": 1, "intermediate_size": 32}


def build_in_transformers(model_type):
    # Not through AutoConfig, where vLLM puts classes of its own.
    config_class = getattr(transformers, CONFIG_MAPPING_NAMES[model_type])
    fields = {key: value for key, value in tiny_config(model_type).items() if key != "model_type"}
    auto = transformers.AutoModelForCausalLM
    if model_type in IMAGE_MODELS:
        fields = {key: dict(SMALL_TOWER) for key in config_class.sub_configs} | fields
        auto = transformers.AutoModelForImageTextToText
    config = config_class(**fields)
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise MemoryError("the tiny configuration leaves it large")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for weight in model.parameters():
        # At the usual scale, and with norms of exactly one, most mistakes would hardly show.
        weight.add_(0.1 * torch.randn_like(weight))
    return model

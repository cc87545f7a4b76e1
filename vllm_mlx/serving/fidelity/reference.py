"""What transformers knows about a family. Those that come as remote code are unknown to it."""

import copy
import dataclasses
import inspect
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME


def text_config(config: Any) -> Any:
    """A copy of the text model's configuration, in transformers' own class even under --trust-remote-code."""
    text = copy.deepcopy(config.get_text_config())
    name = CONFIG_MAPPING_NAMES.get(text.model_type)
    if name and type(text).__module__.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME):
        # Some checkpoints bring code because that class refuses their fields.
        with suppress(Exception):
            return getattr(transformers, name).from_dict(text.to_dict())
    return text


def modeling_code(config: Any) -> ModuleType | None:
    """The module with transformers' model for this configuration."""
    home = type(config).__module__
    if not home.startswith("transformers.models."):
        return None
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return inspect.getmodule(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    return import_module(home.replace(".configuration_", ".modeling_"))


def declared_fields(config: Any) -> dict[str, Any]:
    """The default of each field that the family has. A config.json may hold others, which do nothing."""
    return {field.name: field.default for field in dataclasses.fields(config)}

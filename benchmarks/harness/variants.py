"""Other values for each field of a family's configuration. transformers' own code says which there are."""

import copy
import dataclasses
import inspect
import re

from transformers import PreTrainedConfig

from benchmarks.harness.architectures import MIXED
from vllm_mlx.serving.fidelity.reference import modeling_code

# The sweep's prompt is longer than this, and than the tiny configurations' windows.
ORIGINAL_LENGTH = 32
SCALED = {"factor": 4.0, "original_max_position_embeddings": ORIGINAL_LENGTH}
YARN = SCALED | {"rope_type": "yarn"}
ROPES = {
    "theta": {"rope_theta": 300.0},
    "partial": {"partial_rotary_factor": 0.75},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": YARN,
    "yarn-untruncated": YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 0.5},
    "yarn-attention-factor": YARN | {"attention_factor": 1.5},
    "yarn-mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7},
}


def variants(config):
    """By label, lists of changes to the text model's fields. The first that transformers runs is tried."""
    source = inspect.getsource(modeling_code(config)) + inspect.getsource(type(config))
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    types = {field.name: str(field.type) for field in dataclasses.fields(config) if field.name not in common}
    # Fields that the model looks for, though its configuration does not declare them.
    for name in re.findall(r'getattr\((?:self\.)?config, "([a-z]\w+)"', source):
        types.setdefault(name, "int")
    values = config.to_dict()
    found = {"defaults": [{}]}
    for name, annotation in types.items():
        value = values.get(name)
        if name == "rope_parameters" and value:
            found |= _rope_variants(value, config)
            continue
        if others := _other_values(name, value, annotation, source):
            found[name] = [{name: other} for other in others]
        if value is not None and "None" in annotation:
            found[f"{name}=None"] = [{name: None}]
    if "use_sliding_window" in types:
        found["use_sliding_window"] = [{"use_sliding_window": True, "max_window_layers": 2}]
        found["layer_types"] = [{"use_sliding_window": True, "layer_types": MIXED}]
    return found


def _other_values(name, value, annotation, source):
    if isinstance(value, bool) or (value is None and annotation.startswith("bool")):
        return [not value]
    if name == "initializer_range":
        return []  # it changes only the random weights
    if isinstance(value, float) or (value is None and "float" in annotation):
        return [0.3]
    if isinstance(value, int):
        return [2 * value or 1, value // 2, value + 1]
    if isinstance(value, str):
        if re.search("(^|_)act", name):
            return ["gelu" if value == "silu" else "silu"]
        lines = "\n".join(line for line in source.splitlines() if name in line)
        return sorted(set(re.findall(r'"(\w+)"', lines)) - {name, value})
    if isinstance(value, list | tuple) and value:
        if len(set(map(str, value))) > 1:
            return [[*value[1:], value[0]]]
        first = ["sliding_attention"] if name == "layer_types" else _other_values(name, value[0], "", source)
        return [[other, *value[1:]] for other in first]
    if value is None and "list[int]" in annotation:
        return [[1]]
    return [8, 2] if value is None and "int" in annotation else []


def _rope_variants(stated, config):
    by_layer_type = any(isinstance(value, dict) for value in stated.values())
    kinds = (
        [kind for kind in stated if stated[kind] and kind in config.layer_types] if by_layer_type else [""]
    )
    found = {}
    for kind in kinds:
        for label, changes in _ropes().items():
            found[f"rope:{kind}:{label}".replace("::", ":")] = candidates = []
            for change in changes:
                parameters = copy.deepcopy(stated)
                parameters.get(kind, parameters).update(change)
                candidates.append({"rope_parameters": parameters})
    return found


def _ropes():
    """LongRoPE has a factor for each pair of channels, and only transformers knows how many there are."""
    ropes = {label: [change] for label, change in ROPES.items()}
    for label, original in (("longrope-within", 4 * ORIGINAL_LENGTH), ("longrope-beyond", ORIGINAL_LENGTH)):
        ropes[label] = [
            {
                "rope_type": "longrope",
                "factor": 4.0,
                "original_max_position_embeddings": original,
                "short_factor": [1 + pair / 4 for pair in range(pairs)],
                "long_factor": [2.0 + pair for pair in range(pairs)],
                "short_mscale": 1.1,
                "long_mscale": 1.3,
            }
            for pairs in (8, 4, 2, 16)
        ]
    return ropes

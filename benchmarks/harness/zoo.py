"""Models of mlx-lm, mlx-vlm, mlx-audio and mlx-embeddings, with random weights, most with four layers.

They have a real model's width, or if `small`, less where the width can be set, so that a CPU computes them.
"""

import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import typing
from pathlib import Path

import mlx.core as mx
from mlx import nn
from transformers import CONFIG_MAPPING

from benchmarks.harness.architectures import ARCHITECTURES, tiny_config

LAYERS = 4
# Each width of a tiny configuration: what it becomes if small, what it becomes otherwise, and its fields.
WIDTHS = [
    (512, 2048, "hidden_size n_embd dim_model_base block_dim mamba_d_ssm"),
    (512, 8192, "intermediate_size n_inner ffn_hidden_size intermediate_size_mlp dense_intermediate_size"),
    (128, 1024, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (
        128,
        1024,
        "expert_ffn_hidden_size moe_shared_expert_intermediate_size share_expert_dim moe_hidden_size",
    ),
    (4, 16, "num_attention_heads n_head swa_num_attention_heads"),
    (128, 128, "head_dim v_head_dim swa_head_dim swa_v_head_dim index_head_dim query_pre_attn_scalar"),
    (128, 128, "qk_nope_head_dim mamba_d_state ssm_state_size state_size linear_key_head_dim"),
    (128, 128, "linear_value_head_dim global_head_dim"),
    (
        64,
        64,
        "qk_rope_head_dim rotary_dim laurel_rank mamba_d_head mamba_head_dim hidden_size_per_layer_input",
    ),
    (128, 512, "kv_lora_rank q_lora_rank"),
    (8, 32, "mamba_n_heads mamba_num_heads num_heads"),
    (512, 8192, "vocab_size vocab_size_per_layer_input"),
    (4096, 4096, "max_position_embeddings n_positions n_ctx original_max_position_embeddings"),
    (1024, 1024, "sliding_window sliding_window_size attention_chunk_size index_topk window_size"),
]
# For the encoders' fields that have no default: the sizes of BERT and ViT, base.
BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_key_value_heads": 12}
BASE |= {"num_heads": 12, "initializer_range": 0.02, "norm_eps": 1e-5}
BASE |= {"max_position_embeddings": 512, "vocab_size": 8192, "image_size": 224, "patch_size": 16}
DEPTHS = ("num_hidden_layers", "depth", "num_layers", "layers", "encoder_layers", "encoder_num_hidden_layers")
OWN_TYPES = ("idefics2", "glm4v", "glm4v_moe")  # of vision tower, where the others accept SigLIP's
# mlx-audio's models: those that need their own arguments, and those that take a configuration or nothing.
SPEECH = ("whisper.encoder", "whisper.decoder", "wav2vec", "moonshine", "parakeet", "voxtral", "vocos", "s3")
ENCODERS = {
    "dacvae": "codec.models.dacvae.codec.Encoder",
    "descript": "codec.models.descript.dac.Encoder",
    "fish_s1_dac": "codec.models.fish_s1_dac.fish_s1_dac.Encoder",
    "higgs_audio": "codec.models.higgs_audio.dac.AcousticEncoder",
    "snac": "codec.models.snac.layers.Encoder",
    "glmasr": "stt.models.glmasr.glmasr.WhisperEncoder",
    "granite_speech": "stt.models.granite_speech.granite_speech.CTCEncoder",
    "granite_speech5": "stt.models.granite_speech5_ctc.granite_speech5.Encoder",
    "higgs_audio_3": "stt.models.higgs_audio_3.higgs_audio_3.HiggsAudioEncoder",
    "lasr": "stt.models.lasr_ctc.lasr.LasrEncoder",
    "moss_music": "stt.models.moss_music.moss_music.MossMusicEncoder",
    "qwen2_audio": "stt.models.qwen2_audio.qwen2_audio.Qwen2AudioEncoder",
    "qwen3_asr": "stt.models.qwen3_asr.qwen3_asr.AudioEncoder",
    "vibevoice_asr": "stt.models.vibevoice_asr.audio_encoder.AcousticTokenizerEncoder",
}
EMBEDDERS = ("bert", "xlm_roberta", "modernbert", "siglip")


def names():
    """Return each workload's name: its package, its model and, for a language model, its phase."""
    towers = Path(importlib.util.find_spec("mlx_vlm").origin).parent.glob("models/*/vision.py")
    return [
        *(f"mlx_lm/{name}/{phase}" for name in sorted(ARCHITECTURES) for phase in ("prompt", "step")),
        *sorted(f"mlx_vlm/{file.parent.name}" for file in towers),
        *(f"mlx_audio/{name}" for name in (*SPEECH, *ENCODERS)),
        *(f"mlx_embeddings/{name}" for name in EMBEDDERS),
    ]


def build(name, small=False):
    """Return a function and its arguments, the same for the same name. Not every model can be built."""
    package, *rest = name.split("/")
    mx.random.seed(0)
    builder = {
        "mlx_lm": _language,
        "mlx_vlm": vision_tower,
        "mlx_audio": _speech,
        "mlx_embeddings": _embedder,
    }
    return builder[package](*rest, small)


def _ready(model, dtype):
    model.set_dtype(dtype)
    model.eval()
    return model


def _widened(tiny, small):
    """Return a tiny configuration at full width, with transformers' defaults."""
    config = {key: _widened(one, small) if key == "text_config" else one for key, one in tiny.items()}
    config |= {key: row[not small] for row in WIDTHS for key in row[2].split() if config.get(key)}
    if tiny.get("num_key_value_heads") == 4:  # the family has no grouped heads
        config["num_key_value_heads"] = config["num_attention_heads"]
    if config["model_type"] in CONFIG_MAPPING:
        resolved = CONFIG_MAPPING[config["model_type"]](
            **{key: config[key] for key in config.keys() - {"text_config"}}
        )
        defaults = resolved.to_dict()
        defaults |= {alias: defaults.get(name) for alias, name in resolved.attribute_map.items()}
        defaults |= {"rope_theta": 1e4} | (defaults.get("rope_parameters") or {})
        config = {key: one for key, one in defaults.items() if one is not None} | config
    return config


def _language(model_type, phase, small):
    config = _widened(tiny_config(model_type), small)
    model_class, args_class = importlib.import_module("mlx_lm.utils")._get_classes(config)
    model = _ready(model_class(args_class.from_dict(config)), mx.bfloat16)
    nn.quantize(
        model, class_predicate=lambda _, one: hasattr(one, "to_quantized") and not one.weight.shape[-1] % 64
    )
    mx.eval(model.parameters())
    make_cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache
    tokens = mx.random.randint(3, 259, (1, 24 if small else 1000))
    if phase == "prompt":
        return lambda model, tokens: model(tokens, cache=make_cache(model)), (model, tokens)
    cache = make_cache(model)
    mx.eval(model(tokens, cache=cache))
    return lambda model, token, cache: model(token, cache=cache), (model, tokens[:, -1:], cache)


def _config(kind, name, whole=False):
    """Return a configuration with its own defaults, but few layers unless it is to be whole."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    required = [key for key, one in fields.items() if one.default is one.default_factory]
    known = BASE | {"model_type": name} | dict.fromkeys(DEPTHS, LAYERS)
    return kind(**{key: known[key] for key in fields if key in required or (key in DEPTHS and not whole)})


def _fitting(model, candidates):
    """Return a call with the first arguments that the model takes. Families lay them out differently."""
    mx.eval(_ready(model, mx.bfloat16).parameters())
    for shape, *others in candidates:
        arguments = mx.random.normal(shape, mx.bfloat16), *others
        with contextlib.suppress(ValueError, TypeError, IndexError):
            model(*arguments)
            return _call, (model, *arguments)
    raise ValueError("it takes none of the usual inputs")


def vision_tower(name, small=False, whole=False):
    """Return what build() does. If `whole`, it has all its layers."""
    vision = importlib.import_module(f"mlx_vlm.models.{name}.vision")
    family = importlib.import_module(f"mlx_vlm.models.{name}")
    config = _config(
        getattr(vision, "VisionConfig", None) or family.VisionConfig,
        name if name in OWN_TYPES else "siglip_vision_model",
        whole,
    )
    sizes = config.backbone_config if name == "sam3" else config
    patch = getattr(sizes, "patch_size", 16)
    side = min(8, 192 // patch) if small else 32
    if name == "sam3" and not whole:
        sizes.num_hidden_layers, sizes.window_size = LAYERS, min(side, sizes.window_size)
    if small and getattr(sizes, "image_size", 0) > side * patch:
        sizes.image_size = side * patch
    size, grid = getattr(sizes, "image_size", None) or side * patch, mx.array([[1, side, side]])
    values = 3 * getattr(config, "temporal_patch_size", 1) * patch**2
    images = [((1, size, size, 3),), ((1, 3, size, size),)]
    patches = [((side**2, values), grid), ((side**2, patch, patch, 3), grid[:, 1:])]
    model = vision.VisionModel(config)
    return _fitting(model, patches if "grid_thw" in inspect.signature(model.__call__).parameters else images)


def _speech(name, small):
    def module(path):
        return importlib.import_module(f"mlx_audio.{path}")

    def noise(*shape):
        return mx.random.normal(shape, mx.bfloat16)

    frames = 128 if small else 3000
    if name in ENCODERS:
        path, _, kind = ENCODERS[name].rpartition(".")
        kind = getattr(module(path), kind)
        config = typing.get_type_hints(kind.__init__).get("config")
        shapes = [
            (frames, 128),
            (128, frames),
            (frames, 160),
            (frames, 320),
            (32 * frames, 1),
            (1, 32 * frames),
        ]
        return _fitting(kind(_config(config, name)) if config else kind(), [((1, *one),) for one in shapes])
    if name == "whisper.encoder":
        model = module("stt.models.whisper.whisper").AudioEncoder(
            80, frames // 2, 768, 12, LAYERS, mx.bfloat16
        )
        arguments = [noise(1, frames, 80)]
    elif name == "whisper.decoder":
        model = module("stt.models.whisper.whisper").TextDecoder(8192, 448, 768, 12, LAYERS, mx.bfloat16)
        arguments = [mx.arange(32)[None], noise(1, frames // 2, 768)]
    elif name == "wav2vec":
        wav2vec = module("stt.models.wav2vec.wav2vec")
        model, arguments = wav2vec.Wav2Vec2Model(_config(wav2vec.ModelConfig, name)), [noise(1, 80 * frames)]
    elif name == "moonshine":
        moonshine = module("stt.models.moonshine.moonshine")
        model, arguments = (
            moonshine.MoonshineEncoder(_config(moonshine.ModelConfig, name)),
            [noise(1, 80 * frames)],
        )
    elif name == "parakeet":
        conformer = module("stt.models.parakeet.conformer")
        settings = conformer.ConformerArgs(128, LAYERS, 1024, 8, 4, 8, "rel_pos", "dw_striding", 9, 256, 5000)
        model, arguments = conformer.Conformer(settings), [noise(1, frames, 128)]
    elif name == "voxtral":
        voxtral = module("stt.models.voxtral.voxtral")
        config = dataclasses.replace(_config(voxtral.AudioConfig, name), max_source_positions=frames // 2)
        model, arguments = voxtral.Encoder(config), [noise(1, frames, 128)]
    elif name == "vocos":
        model = module("codec.models.vocos.vocos").VocosBackbone(100, 512, 1536, LAYERS)
        arguments = [noise(1, frames, 100)]
    else:
        model = module("codec.models.s3.model_v2").AudioEncoderV2(128, 1280, 20, LAYERS, 2)
        arguments = [noise(1, 128, frames), mx.array([frames])]
    mx.eval(_ready(model, mx.bfloat16).parameters())
    return _call, (model, *arguments)


def _embedder(name, small):
    family = importlib.import_module(f"mlx_embeddings.models.{name}")
    if name == "siglip":
        model, length = family.SiglipTextModel(_config(family.TextConfig, name)), 64
    else:
        model, length = family.Model(_config(family.ModelArgs, name)), 256
    mx.eval(_ready(model, mx.float16).parameters())
    tokens = mx.random.randint(3, 259, (1, 16) if small else (8, length))
    mask = (
        None
        if name == "siglip"
        else (mx.arange(tokens.shape[1]) < 0.9 * tokens.shape[1]) * mx.ones_like(tokens)
    )
    return lambda model, tokens, mask: model(tokens, attention_mask=mask), (model, tokens, mask)


def _call(model, *arguments):
    return model(*arguments)

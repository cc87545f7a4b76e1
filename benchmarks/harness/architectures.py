"""A tiny configuration for each architecture that both vLLM and mlx-lm know."""

import dataclasses
import importlib

from mlx_lm.utils import MODEL_REMAPPING
from transformers import CONFIG_MAPPING

# vLLM's name for each of mlx-lm's model types, less "ForCausalLM".
TEXT_MODELS = """
afmoe=Afmoe apertus=Apertus bailing_moe=BailingMoe bailing_moe_v3=BailingMoeV3 cohere=Cohere cohere2=Cohere2
deepseek=Deepseek deepseek_v2=DeepseekV2 deepseek_v3=DeepseekV3 deepseek_v32=DeepseekV32
deepseek_v41=DeepseekV41 ernie4_5=Ernie4_5 ernie4_5_moe=Ernie4_5_Moe exaone=Exaone exaone4=Exaone4
exaone_moe=ExaoneMoe falcon_h1=FalconH1 gemma=Gemma gemma2=Gemma2 gemma3_text=Gemma3 gemma4_text=Gemma4
glm=Glm glm4=Glm4 glm4_moe=Glm4Moe glm4_moe_lite=Glm4MoeLite glm_moe_dsa=GlmMoeDsa gpt2=GPT2LMHeadModel
gpt_bigcode=GPTBigCode gpt_neox=GPTNeoX gpt_oss=GptOss gptj=GPTJ granite=Granite granitemoe=GraniteMoe
granitemoehybrid=GraniteMoeHybrid hunyuan=HunYuanMoEV1 hunyuan_v1_dense=HunYuanDenseV1 internlm2=InternLM2
internlm3=InternLM3 iquestcoder=IQuestCoder iquestloopcoder=IQuestLoopCoder kimi_k2=DeepseekV3
kimi_linear=KimiLinear laguna=Laguna lfm2=Lfm2 lfm2_moe=Lfm2Moe llama=Llama llama4_text=Llama4
longcat_flash=LongcatFlash longcat_flash_ngram=LongcatFlashNgram mamba2=Mamba2 mellum=Mellum mimo=MiMo
mimo_v2_flash=MiMoV2Flash minicpm=MiniCPM minicpm3=MiniCPM3 minimax_m2=MiniMaxM2 ministral3=Ministral3
mistral=Mistral mixtral=Mixtral nanbeige=Nanbeige nemotron=Nemotron nemotron_h=NemotronH olmo=Olmo olmo2=Olmo2
olmo3=Olmo3 olmo_hybrid=OlmoHybrid olmoe=Olmoe phi=Phi phi3=Phi3 phimoe=PhiMoE plamo3=Plamo3 qwen2=Qwen2
qwen2_moe=Qwen2Moe qwen3=Qwen3 qwen3_moe=Qwen3Moe qwen3_next=Qwen3Next seed_oss=SeedOss smollm3=SmolLM3
stablelm=StableLm starcoder2=Starcoder2 step3p5=Step3p5
"""
# Models that also take images: the name less "ForConditionalGeneration", and the type of the text half in
# transformers and in mlx-lm.
IMAGE_MODELS = {
    "gemma3": ("Gemma3", "gemma3_text", "gemma3_text"),
    "gemma3n": ("Gemma3n", "gemma3n_text", "gemma3n"),
    "gemma4": ("Gemma4", "gemma4_text", "gemma4_text"),
    "gemma4_unified": ("Gemma4Unified", "gemma4_unified_text", "gemma4_text"),
    "kimi_k25": ("KimiK25", "kimi_k2", "deepseek_v3"),
    "kimi_k3": ("KimiK3", "kimi_linear", "kimi_k3"),
    "kimi_vl": ("KimiVL", "deepseek_v3", "kimi_vl"),
    "llama4": ("Llama4", "llama4_text", "llama4"),
    "llava": ("Llava", "mistral", "llama"),
    "minimax_m3_vl": ("MiniMaxM3Sparse", "minimax_m3_vl_text", "minimax_m3_vl"),
    "mistral3": ("Mistral3", "mistral", "llama"),
    "muse_glimmer": ("MuseGlimmer", "muse_glimmer_text", "muse_glimmer"),
    "muse_spark": ("MuseSpark", "muse_spark_text", "muse_spark"),
    "qwen2_5_vl": ("Qwen2_5_VL", "qwen2_5_vl_text", "qwen2"),
    "qwen2_vl": ("Qwen2VL", "qwen2_vl_text", "qwen2"),
    "qwen3_5": ("Qwen3_5", "qwen3_5_text", "qwen3_5"),
    "qwen3_5_moe": ("Qwen3_5Moe", "qwen3_5_moe_text", "qwen3_5"),
    "qwen3_vl": ("Qwen3VL", "qwen3_vl_text", "qwen3"),
    "qwen3_vl_moe": ("Qwen3VLMoe", "qwen3_vl_moe_text", "qwen3_moe"),
}
ARCHITECTURES = {
    name: stem if stem.endswith("Model") else f"{stem}ForCausalLM"
    for name, stem in (entry.split("=") for entry in TEXT_MODELS.split())
} | {name: f"{stem}ForConditionalGeneration" for name, (stem, *_) in IMAGE_MODELS.items()}

# A value, and the fields that get it wherever a family has them.
SIZES = [
    (259, "vocab_size vocab_size_per_layer_input"),
    (512, "max_position_embeddings n_positions n_ctx model_max_length original_max_position_embeddings"),
    (64, "hidden_size n_embd dim_model_base block_dim mamba_d_ssm"),
    (32, "intermediate_size n_inner moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size"),
    (32, "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size"),
    (32, "moe_shared_expert_intermediate_size share_expert_dim moe_hidden_size global_head_dim"),
    (24, "sliding_window sliding_window_size attention_chunk_size index_topk index_n_heads window_size"),
    (16, "head_dim v_head_dim swa_head_dim swa_v_head_dim kv_lora_rank q_lora_rank index_head_dim"),
    (16, "mamba_d_head mamba_head_dim block_multiple_of loop_window_size query_pre_attn_scalar"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim linear_value_head_dim laurel_rank"),
    (
        32,
        "mamba_d_state ssm_state_size state_size linear_key_head_dim",
    ),  # the least that Metal's kernels take
    (8, "hidden_size_per_layer_input num_heads"),
    (4, "num_hidden_layers n_layer num_layers num_attention_heads n_head swa_num_attention_heads"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (4, "mamba_n_heads mamba_num_heads"),
    (4, "linear_num_value_heads linear_conv_kernel_dim conv_kernel time_step_rank full_attention_interval"),
    (2, "num_key_value_heads swa_num_key_value_heads num_attention_groups linear_num_key_heads"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k sliding_window_pattern"),
    (2, "n_group eos_token_id zero_expert_num ngram_vocab_size_ratio"),
    (1, "topk_group n_groups n_shared_experts num_shared_experts first_k_dense_replace bos_token_id"),
    (0, "pad_token_id num_kv_shared_layers num_nextn_predict_layers"),
]
# Fields that mlx-lm needs, for families whose transformers class has no default or is remote code.
REQUIRED = [
    (1e-5, "rms_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps post_norm_eps"),
    (10000.0, "rope_theta swa_rope_theta"),
    (1.0, "routed_scaling_factor scale_depth scale_emb"),
    (True, "norm_topk_prob mla_scale_q_lora mla_scale_kv_lora"),
    (False, "attention_bias tie_word_embeddings use_bias use_cla"),
    (None, "rope_scaling"),
    ("noaux_tc", "topk_method"),
]
MIXED = ["sliding_attention", "full_attention"] * 2
LINEAR = ["linear_attention"] * 3 + ["full_attention"]
KDA = {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 4, "head_dim": 16}
KDA |= {"short_conv_kernel_size": 4}
MULTI_HEAD = {"num_key_value_heads": 4}
YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
HALF = {"partial_rotary_factor": 0.5}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
HALF_MROPE = MROPE | HALF | {"mrope_section": [2, 1, 1]}
# What a family needs beyond that, by its model type or that of its text half.
EXTRAS = {
    "afmoe": {"n_group": 1},
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "deepseek_v2": {"rope_scaling": YARN, **MULTI_HEAD},
    "deepseek_v3": {"topk_method": "noaux_tc", **MULTI_HEAD},
    "deepseek_v32": MULTI_HEAD,
    "deepseek_v41": {"o_lora_rank": 16},
    "exaone4": {"sliding_window_pattern": "LG", "layer_types": MIXED},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "gemma3n_text": {"layer_types": MIXED, "num_kv_shared_layers": 2},
    "glm4_moe_lite": MULTI_HEAD,
    "glm_moe_dsa": {"scoring_func": "sigmoid", "moe_layer_freq": 1, **MULTI_HEAD},
    "gemma3_text": {"layer_types": MIXED},
    "gemma4_unified": {"hidden_size_per_layer_input": 0},
    "gpt2": {"n_inner": 256},
    "gpt_neox": {"intermediate_size": 256},
    "gptj": {"n_inner": 256},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 8},
    "hunyuan": {
        "num_shared_expert": 1,
        "use_mixed_mlp_moe": True,
        "use_qk_norm": True,
        "cla_share_factor": 2,
        "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0},
    },
    "kimi_k2": MULTI_HEAD,
    "kimi_linear": {"linear_attn_config": KDA, "q_lora_rank": None, **MULTI_HEAD},
    "kimi_k3": {"hidden_act": "situ", "mla_use_nope": True},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": {"attention_method": "MLA", "zero_expert_type": "identity", "head_dim": 8, **MULTI_HEAD},
    "mimo_v2_flash": {
        **{"hybrid_layer_pattern": [0, 1, 1, 1], "moe_layer_freq": [0, 1, 1, 1], "scoring_func": "sigmoid"},
        **{"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False},
        **{"partial_rotary_factor": 0.5, "n_shared_experts": None, "swa_num_key_value_heads": 4},
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": 1e4} | HALF for kind in MIXED},
    },
    "minicpm3": {
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0] * 4},
        **MULTI_HEAD,
    },
    "mistral3": {"tie_word_embeddings": True},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen2_5_vl": {"rope_parameters": MROPE},
    "qwen2_vl": {"rope_parameters": MROPE},
    "qwen3_5": {"num_experts": 0, "rope_parameters": HALF_MROPE},
    "qwen3_5_moe": {"rope_parameters": HALF_MROPE},
    "qwen3_vl_moe": {"tie_word_embeddings": False},
    "muse_spark_text": {
        **{"hidden_act": "silu", "attention_bias": False, "num_shared_experts": 0, "output_multiplier": 1.0},
        **{"layer_types": MIXED, "mlp_layer_types": ["sparse"] * 4, "layer_rope_theta": [1e4, 0] * 2},
        **{"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "final_logit_softcapping": 30.0},
        **{"rms_norm_eps": 1e-5, "post_norm_eps": 1e-5},
    },
}


def tiny_config(model_type):
    """A config.json with four narrow layers."""
    head = {"model_type": model_type, "architectures": [ARCHITECTURES[model_type]]}
    if model_type not in IMAGE_MODELS:
        return _text_config(model_type, MODEL_REMAPPING.get(model_type, model_type)) | head
    _, text_type, family = IMAGE_MODELS[model_type]
    text = _text_config(text_type, family) | EXTRAS.get(model_type, {})
    return head | {"text_config": text} | ({"vocab_size": 259} if model_type.startswith("gemma") else {})


def _text_config(model_type, family):
    classes = [value for value in vars(_family_module(family)).values() if _is_args_class(value)]
    fields = [field for found in classes for field in dataclasses.fields(found)]
    names = {field.name for field in fields} | {"num_hidden_layers", "max_position_embeddings"}
    required = {field.name for field in fields if field.default is dataclasses.MISSING}
    if model_type in CONFIG_MAPPING:
        known = {field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type])}
        names, required = names | known, required - known
    config = {name: value for value, keys in SIZES for name in keys.split() if name in names}
    config |= {name: value for value, keys in REQUIRED for name in keys.split() if name in required}
    return config | {"model_type": model_type} | EXTRAS.get(model_type, {})


def _family_module(family):
    return importlib.import_module(f"mlx_lm.models.{family}")


def _is_args_class(value):
    return isinstance(value, type) and dataclasses.is_dataclass(value)

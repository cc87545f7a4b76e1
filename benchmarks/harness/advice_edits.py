"""How the advice study follows a piece: patterns in the piece's file, and replacements.

The lines are those of mlx-lm 0.32.2, mlx-vlm 0.8.6, mlx-audio 0.6.5 and mlx-embeddings 0.1.1.
"""

import mlx.core as mx

_HERE = '__import__("benchmarks.harness.advice_edits").harness.advice_edits'


def attention(q, k, v, scale, mask=None):
    """The kernel takes four axes, and a mask of the operands' type."""
    operands = (one.reshape(-1, *one.shape[-3:]) for one in (q, k, v))
    if mask is not None:
        mask = mask.astype(q.dtype).reshape(-1, *(1, 1, *mask.shape)[-3:])
    return mx.fast.scaled_dot_product_attention(*operands, scale=scale, mask=mask).reshape(q.shape)


def padded_attention(q, k, v, **options):
    operands = (mx.pad(one, [(0, 0)] * 3 + [(0, 64 - one.shape[-1])]) for one in (q, k, v))
    return mx.fast.scaled_dot_product_attention(*operands, **options)[..., : v.shape[-1]]


def split_attention(q, k, v, scale, mask, sinks):
    """What the keys have beyond the values' size goes into the mask."""
    size = v.shape[-1]
    extra = (scale * q[..., size:]) @ k[..., size:].swapaxes(-1, -2)
    assert mask == "causal"
    mask = mx.where(mx.tri(q.shape[-2], dtype=mx.bool_), extra, mx.finfo(q.dtype).min)
    return mx.fast.scaled_dot_product_attention(
        q[..., :size], k[..., :size], v, scale=scale, mask=mask, sinks=sinks
    )


def normalized(weight):
    rows = weight.reshape(len(weight), -1)
    return mx.fast.rms_norm(rows, None, 0).reshape(weight.shape), rows.shape[1] ** -0.5


def _cast_tables(before, like):
    """Cast the rotary tables, ahead of the line that begins so."""
    return [
        (rf"\n( +)({before})", rf"\n\1cos, sin = cos.astype({like}.dtype), sin.astype({like}.dtype)\n\1\2")
    ]


_READ_ONCE = [
    (r"(cu_seqlens\[1:-1\])\.tolist\(\)", r"\1"),
    (r"\n( +)(for .*self\.blocks\)?:)", r"\n\1cu_seqlens = cu_seqlens.tolist()\n\1\2"),
]
_CAST_MASK = [
    (r"(return extended_attention_mask)", r"\1.astype(self.embeddings.word_embeddings.weight.dtype)")
]
_PAD = [(r"mx\.fast\.scaled_dot_product_attention\(q, k, v", f"{_HERE}.padded_attention(q, k, v")]
EDITS = {
    "mlx_vlm/models/qwen3_omni_moe/vision.py:143": _READ_ONCE,
    "mlx_vlm/models/qwen2_vl/vision.py:143": _READ_ONCE,
    "mlx_vlm/models/cohere_compass/vision.py:128": _READ_ONCE,
    "mlx_vlm/models/dots_ocr/vision.py:111": _READ_ONCE,
    "mlx_embeddings/models/bert.py:213": _CAST_MASK,
    "mlx_embeddings/models/xlm_roberta.py:306": _CAST_MASK,
    "mlx_audio/codec/models/s3/model_v2.py:63": _cast_tables("xq_out =", "xq"),
    "mlx_vlm/models/sam3/position.py:131": _cast_tables(r"xq_out = xq \* cos", "xq"),
    "mlx_vlm/models/step3p7/vision.py:30": _cast_tables(r"return \(q \* cos", "q"),
    "mlx_audio/stt/models/lasr_ctc/lasr.py:42": _cast_tables("q_embed =", "q"),
    "mlx_audio/stt/models/qwen3_asr/qwen3_asr.py:421": [(r"(x = x \+ pos_emb\[.*)", r"\1.astype(x.dtype)")],
    "mlx_embeddings/models/xlm_roberta.py:128": [
        (
            "attention_probs @ values",
            f"{_HERE}.attention(queries, keys, values, keys.shape[-1] ** -0.5, attention_mask)",
        )
    ],
    "mlx_embeddings/models/bert.py:94": [
        (
            r"mx.matmul\(attention_probs, value_layer\)",
            f"{_HERE}.attention(query_layer, key_layer, value_layer, "
            "key_layer.shape[-1] ** -0.5, attention_mask)",
        )
    ],
    "mlx_audio/stt/models/whisper/whisper.py:392": [
        (
            r"\(w @ v\)",
            f"{_HERE}.attention(q, k.swapaxes(2, 3), v, 1, None if mask is None else mask[:n_ctx, :n_ctx])",
        )
    ],
    "mlx_vlm/models/kimi_k25/vision.py:232": [
        (r"\(attn @ vs\)", f"{_HERE}.attention(qs, ks, vs, qs.shape[-1] ** -0.5)")
    ],
    "mlx_audio/stt/models/granite_speech5_ctc/granite_speech5.py:159": [
        ("probs @ value", f"{_HERE}.attention(query, key, value, self.scale, position_bias)")
    ],
    "mlx_vlm/models/jina_vlm/vision.py:96": [("x = attn @ v", f"x = {_HERE}.attention(q, k, v, self.scale)")],
    "mlx_audio/stt/models/lasr_ctc/lasr.py:169": [
        ("w @ v", f"{_HERE}.attention(q, k, v, self.scaling, mask)")
    ],
    "mlx_audio/stt/models/moonshine/moonshine.py:27": _cast_tables("q_embed =", "q"),
    "mlx_audio/stt/models/qwen2_audio/qwen2_audio.py:130": [
        (r"(embed_positions\[:T\])", r"\1.astype(x.dtype)")
    ],
    "mlx_audio/stt/models/vibevoice_asr/audio_encoder.py:582": [
        (r"(layers\[i\]\(x\))\s+mx\.eval\(x\)", r"\1")
    ],
    "mlx_audio/stt/models/vibevoice_asr/audio_encoder.py:585": [(r"(block\(x\))\s+mx\.eval\(x\)", r"\1")],
    "mlx_audio/stt/models/moonshine/moonshine.py:146": _PAD,
    "mlx_vlm/models/fastvlm/vision.py:70": _PAD,
    "mlx_lm/models/base.py:132": [(r"mx\.fast\.scaled_dot_product_attention\(", f"{_HERE}.split_attention(")],
    "mlx_audio/codec/models/descript/nn/layers.py:12": [
        (
            r"\n( +)weight = self\.weight_g \* self\.weight_v / .*",
            rf"\n\1weight, scale = {_HERE}.normalized(self.weight_v)"
            r"\n\1weight = scale * self.weight_g * weight",
        )
    ],
}

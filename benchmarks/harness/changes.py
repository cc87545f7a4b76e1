"""Twenty ordinary changes to full_size_models.py, written before any of them was timed or estimated."""

import runpy
from pathlib import Path

SOURCE = Path(__file__).with_name("full_size_models.py")
UNCHANGED = "nothing"

# Each change is a set of replacements: the old text, and the new.
DECODER = {
    "RMSNorm written out": {
        "return mx.fast.rms_norm(x, self.weight, self.eps)": """wide = x.astype(mx.float32)
        wide = wide * mx.rsqrt(wide.square().mean(-1, keepdims=True) + self.eps)
        return self.weight * wide.astype(x.dtype)"""
    },
    "keys repeated for each head": {
        'mask = "causal" if': """k, v = (mx.repeat(one, self.heads // self.key_heads, 1) for one in (k, v))
        mask = "causal" if"""
    },
    "cache grown by concatenation": {
        "self.keys[:, :, start : self.offset] = keys": (
            "self.keys = mx.concatenate([self.keys[:, :, :start], keys], axis=2)"
        ),
        "self.values[:, :, start : self.offset] = values": (
            "self.values = mx.concatenate([self.values[:, :, :start], values], axis=2)"
        ),
    },
    "logits for every position": {"self.head(self.norm(h[:, -1:]))": "self.head(self.norm(h))[:, -1:]"},
    "no async_eval": {"mx.async_eval(following)": "mx.eval(following)"},
    "one projection for q, k and v": {
        "self.q, self.k, self.v = (linear(size.width, out) for out in (size.width, key_width, key_width))": (
            "self.qkv = linear(size.width, size.width + 2 * key_width)"
        ),
        "self.q(h), self.k(h), self.v(h)": (
            "mx.split(self.qkv(h), [h.shape[-1], h.shape[-1] + self.key_heads * self.head_size], axis=-1)"
        ),
    },
    "logits soft-capped": {"mx.argmax(logits,": "mx.argmax(30 * mx.tanh(logits / 30),"},
    "embeddings scaled by a float32 array": {
        "h = self.embedding(tokens)": "h = self.embedding(tokens) * mx.sqrt(mx.array(2.0))"
    },
    "a check for NaN after each layer": {
        "h = layer(h, cache)": """h = layer(h, cache)
            assert not mx.isnan(h).any()"""
    },
    "weights in 4 bits": {
        "model, size = Decoder(LLAMA_8B), LLAMA_8B": """model, size = Decoder(LLAMA_8B), LLAMA_8B
    nn.quantize(model, bits=4)"""
    },
}
VISION = {
    "attention written out": {
        "mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5)": (
            "mx.softmax((q * q.shape[-1] ** -0.5) @ k.swapaxes(-1, -2), axis=-1) @ v"
        )
    },
    "GELU written out": {"nn.gelu_fast_approx(h)": "h * mx.sigmoid(1.702 * h)"},
    "pixels normalized in the model": {
        "self.patches(images)": "self.patches((images - mx.array([0.48, 0.46, 0.41], images.dtype)) / 0.27)"
    },
    "images encoded one at a time": {
        "mx.eval(model(images))": "mx.eval(mx.concatenate([model(image[None]) for image in images]))"
    },
    "mean of the tokens as the output": {"self.norm(x[:, 0])": "self.norm(x).mean(axis=1)"},
}
TRAINING = {
    "gradient checkpointing": {
        "x = layer(x)\n        return self.head": (
            "x = nn.utils.checkpoint(layer)(x)\n        return self.head"
        )
    },
    "step not compiled": {"    @partial(mx.compile, inputs=state, outputs=state)\n": ""},
    "gradients clipped": {
        "update(model, gradients)": "update(model, optimizers.clip_grad_norm(gradients, 1.0)[0])"
    },
    "cosine schedule": {"AdamW(1e-5)": "AdamW(optimizers.cosine_decay(1e-5, 1000))"},
    "loss in float32, with label smoothing": {
        "model(tokens[:, :-1]), tokens[:, 1:],": (
            "model(tokens[:, :-1]).astype(mx.float32), tokens[:, 1:], label_smoothing=0.1,"
        )
    },
}
CHANGES = {"prefill": DECODER, "decoding": DECODER, "vision": VISION, "training": TRAINING}


def build(workload, change, folder):
    """Return the call to measure. The changed source goes in a file, so that reports can show its lines."""
    text = SOURCE.read_text(encoding="utf-8")
    for old, new in {UNCHANGED: {}, **CHANGES[workload]}[change].items():
        if text.count(old) != 1:
            raise ValueError(f"{SOURCE.name} has {old!r} {text.count(old)} times")
        text = text.replace(old, new)
    path = Path(folder, f"models_{len(list(Path(folder).iterdir()))}.py")
    path.write_text(text, encoding="utf-8")
    return runpy.run_path(str(path))["WORKLOADS"][workload]()

"""Three models at full size, with random weights. changes.py edits this file's text.

Each function in WORKLOADS builds a model, and returns the call to measure.
"""

from functools import partial
from typing import NamedTuple

import mlx.core as mx
from mlx import nn, optimizers


class Size(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int = 128256


LLAMA_8B = Size(32, 4096, 14336, 32, 8)
LLAMA_1B = Size(16, 2048, 8192, 32, 8)
VIT_LARGE = Size(24, 1024, 4096, 16, 16)
PROMPT, CONTEXT, GENERATED = 2048, 8192, 8
IMAGES, PIXELS, PATCH = 16, 336, 14
BATCH, SEQUENCE = 4, 1024


def split_heads(x, heads):
    return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def join_heads(x):
    return x.transpose(0, 2, 1, 3).flatten(2)


@partial(mx.compile, shapeless=True)
def swiglu(gate, x):
    return nn.silu(gate) * x


class Norm(nn.RMSNorm):
    def __call__(self, x):
        return mx.fast.rms_norm(x, self.weight, self.eps)


class Cache:
    """Room for keys and values, which begins with `offset` of them."""

    def __init__(self, keys, values, offset):
        self.keys, self.values, self.offset = keys, values, offset

    def add(self, keys, values):
        start, self.offset = self.offset, self.offset + keys.shape[2]
        self.keys[:, :, start : self.offset] = keys
        self.values[:, :, start : self.offset] = values
        return self.keys[:, :, : self.offset], self.values[:, :, : self.offset]


class DecoderLayer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.heads, self.key_heads, self.head_size = size.heads, size.key_heads, size.width // size.heads
        linear, key_width = partial(nn.Linear, bias=False), size.key_heads * self.head_size
        self.q, self.k, self.v = (linear(size.width, out) for out in (size.width, key_width, key_width))
        self.out = linear(size.width, size.width)
        self.gate, self.up = linear(size.width, size.hidden), linear(size.width, size.hidden)
        self.down = linear(size.hidden, size.width)
        self.first_norm, self.second_norm = Norm(size.width), Norm(size.width)
        self.rope = nn.RoPE(self.head_size, base=500_000)

    def __call__(self, x, cache=None):
        h = self.first_norm(x)
        q, k, v = self.q(h), self.k(h), self.v(h)
        q, k, v = split_heads(q, self.heads), split_heads(k, self.key_heads), split_heads(v, self.key_heads)
        offset = cache.offset if cache else 0
        q, k = self.rope(q, offset), self.rope(k, offset)
        if cache:
            k, v = cache.add(k, v)
        mask = "causal" if x.shape[1] > 1 else None
        h = mx.fast.scaled_dot_product_attention(q, k, v, scale=self.head_size**-0.5, mask=mask)
        x = x + self.out(join_heads(h))
        h = self.second_norm(x)
        return x + self.down(swiglu(self.gate(h), self.up(h)))


class Decoder(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.layers = [DecoderLayer(size) for _ in range(size.layers)]
        self.norm = Norm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        self.set_dtype(mx.bfloat16)

    def __call__(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))

    def next_token(self, tokens, caches):
        h = self.embedding(tokens)
        for layer, cache in zip(self.layers, caches, strict=True):
            h = layer(h, cache)
        logits = self.head(self.norm(h[:, -1:]))
        return mx.argmax(logits, axis=-1)


class EncoderLayer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.heads = size.heads
        self.q, self.k, self.v, self.out = (nn.Linear(size.width, size.width) for _ in range(4))
        self.up, self.down = nn.Linear(size.width, size.hidden), nn.Linear(size.hidden, size.width)
        self.first_norm, self.second_norm = nn.LayerNorm(size.width), nn.LayerNorm(size.width)

    def __call__(self, x):
        h = self.first_norm(x)
        q, k, v = (split_heads(project(h), self.heads) for project in (self.q, self.k, self.v))
        h = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5)
        x = x + self.out(join_heads(h))
        h = self.up(self.second_norm(x))
        return x + self.down(nn.gelu_fast_approx(h))


class ImageEncoder(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.patches = nn.Conv2d(3, size.width, PATCH, stride=PATCH, bias=False)
        self.summary = mx.random.normal((1, 1, size.width))
        self.positions = mx.random.normal((1 + (PIXELS // PATCH) ** 2, size.width))
        self.layers = [EncoderLayer(size) for _ in range(size.layers)]
        self.norm = nn.LayerNorm(size.width)
        self.set_dtype(mx.float16)

    def __call__(self, images):
        x = self.patches(images).flatten(1, 2)
        x = mx.concatenate([mx.repeat(self.summary, len(x), axis=0), x], axis=1) + self.positions
        for layer in self.layers:
            x = layer(x)
        return self.norm(x[:, 0])


def served(offset, room):
    """Return the 8B decoder, and its caches."""
    model, size = Decoder(LLAMA_8B), LLAMA_8B
    shape = (1, size.key_heads, room, size.width // size.heads)
    filled = partial(mx.random.normal, shape, mx.bfloat16)
    caches = [Cache(filled(), filled(), offset) for _ in model.layers]
    mx.eval(model.parameters(), [(cache.keys, cache.values) for cache in caches])
    return model, caches


def prefill():
    model, caches = served(0, PROMPT + 256)
    prompt = mx.random.randint(0, LLAMA_8B.vocabulary, (1, PROMPT))

    def call():
        for cache in caches:
            cache.offset = 0
        return model.next_token(prompt, caches).item()

    return call


def decoding():
    model, caches = served(CONTEXT, CONTEXT + 256)

    def call():
        for cache in caches:
            cache.offset = CONTEXT
        token, text = mx.array([[1]]), []
        for _ in range(GENERATED):
            following = model.next_token(token, caches)
            mx.async_eval(following)
            text.append(token.item())
            token = following
        return [*text, token.item()]

    return call


def vision():
    model = ImageEncoder(VIT_LARGE)
    images = mx.random.uniform(shape=(IMAGES, PIXELS, PIXELS, 3), dtype=mx.float16)
    mx.eval(model.parameters(), images)

    def call():
        mx.eval(model(images))

    return call


def training():
    model = Decoder(LLAMA_1B)
    optimizer = optimizers.AdamW(1e-5)
    optimizer.init(model.trainable_parameters())
    batch = mx.random.randint(0, LLAMA_1B.vocabulary, (BATCH, SEQUENCE + 1))
    state = [model.state, optimizer.state]
    mx.eval(state, batch)

    def loss_of(tokens):
        return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")

    @partial(mx.compile, inputs=state, outputs=state)
    def step(tokens):
        loss, gradients = nn.value_and_grad(model, loss_of)(tokens)
        optimizer.update(model, gradients)
        return loss

    def call():
        mx.eval(step(batch), state)

    return call


WORKLOADS = {"prefill": prefill, "decoding": decoding, "vision": vision, "training": training}

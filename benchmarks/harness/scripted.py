"""A model that does all its work and then says what it is told to.

A random model's text is a loop or noise. With a script, a benchmark chooses how well drafts will do.
"""

import random
from dataclasses import replace

import mlx.core as mx

TEXTS = ("copy", "edit", "new")
# In an edit, so many tokens are kept between changes, on average.
KEPT_TOKENS = 24


class Scripted:
    def __init__(self, module, text, vocab_size):
        self._module = module
        self._following = mx.array([*text[1:], *[0] * 64])[:, None]
        self._vocabulary = mx.arange(vocab_size)

    def __call__(self, tokens, cache):
        start = cache[0].offset  # one row, so an int
        wanted = self._following[start : start + tokens.shape[1]]
        return mx.where(self._vocabulary == wanted, float("inf"), self._module(tokens, cache=cache))


def scripted(model, text):
    """The served model, made to continue any prefix of `text` with the rest."""
    return replace(model, module=Scripted(model.module, text, model.vocab_size))


def answer(kind, prompt, count, vocab_size):
    """`count` tokens that repeat the prompt, repeat it with changes, or never repeat anything."""
    draw = random.Random(0)
    unused = draw.sample(sorted(set(range(3, vocab_size)) - set(prompt)), count)
    share_new = {"copy": 0, "edit": 1 / KEPT_TOKENS, "new": 1}[kind]
    return [new if draw.random() < share_new else old for old, new in zip(prompt, unused, strict=False)]

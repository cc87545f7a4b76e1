"""How often a harmless rewrite of a real model reads `changed`, and how often a planted bug does.

    python -m benchmarks.studies.outputs [--trials 60] [--seed 1] [--models llama,...]

Each trial edits the source of one module's method, in a small model with random weights. Edits and models are
drawn at random, and the trials take turns in float32, bfloat16 and 4 bits. Both sides run in this process,
through the functions that --mlx-against uses. The tolerances were chosen on TUNING_MODELS, with seed 0.
"""

import argparse
import contextlib
import importlib
import inspect
import random
import re
import textwrap
from unittest import mock

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache

from pytest_mlx.bench.outputs import first_output
from pytest_mlx.judge.outputs import compare_outputs
from pytest_mlx.measure.workload import Workload

MODELS = ("llama", "qwen3", "gemma2", "gpt2", "phi", "mixtral", "starcoder2", "siglip", "whisper")
TUNING_MODELS = ("qwen2", "olmo2", "stablelm", "qwen3_moe", "cohere")
PRECISIONS = ("float32", "bfloat16", "4 bits")
WIDTH, LAYERS, HEADS, VOCABULARY, PROMPT = 128, 4, 4, 256, 24
CONFIG = {
    **dict.fromkeys(("hidden_size", "n_embd", "moe_intermediate_size"), WIDTH),
    **dict.fromkeys(("num_hidden_layers", "n_layer"), LAYERS),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_key_value_heads"), HEADS),
    **dict.fromkeys(("max_position_embeddings", "n_ctx", "n_positions"), 512),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), 1e-5),
    **dict.fromkeys(("head_dim", "query_pre_attn_scalar"), WIDTH // HEADS),
    **dict.fromkeys(("num_experts", "num_local_experts"), 8),
    **dict.fromkeys(("tie_word_embeddings", "use_qkv_bias", "norm_topk_prob"), True),
    "intermediate_size": 2 * WIDTH,
    "vocab_size": VOCABULARY,
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.5,
    "num_experts_per_tok": 2,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}

_ATTENTION = r"(mx\.fast\.)?scaled_dot_product_attention\("
# Each is a pattern in a method's source, and what replaces it.
REWRITES = {
    "attention by hand": (_ATTENTION, "study.attention("),
    "attention in float32": (_ATTENTION, "study.wide_attention("),
    "scale moved to the queries": (
        r"queries(, keys, values,.*)scale=self.scale",
        r"queries * self.scale\1scale=1.0",
    ),
    "one scale for two": (r"\* scale\n(.*) \* scale", r"* scale**2\n\1"),
    "RMS norm by hand": (r"mx\.fast\.rms_norm\(", "study.rms_norm("),
    "layer norm by hand": (r"mx\.fast\.layer_norm\(", "study.layer_norm("),
    "RoPE by hand": (r"mx\.fast\.rope\(", "study.rope("),
    "fused projections": (
        r"(self.q_proj)\(x\), (self.k_proj)\(x\), (self.v_proj)\(x\)",
        r"study.fused(x, \1, \2, \3)",
    ),
    "product in two halves": (r"(self\.(down_proj|c_proj|fc2|o_proj|mlp2))\((?!\n)", r"study.in_halves(\1, "),
    "activation in float32": (r"\b(swiglu|nn\.gelu\w*)\(", r"study.widened(\1, "),
    "compiled MLP": (r"self\.mlp\(", "mx.compile(self.mlp.__call__)("),
    "reordered residuals": (
        r"h = x \+ r\n(.*\n +(out =|return)) h \+ r",
        r"h, first = x + r, r\n\1 x + (first + r)",
    ),
}
BUGS = {
    "mask dropped": (r"mask=(mask|self\._mask)\b", "mask=None"),
    "mask shows the next token": (r"mask=mask\b", "mask=study.causal(x, mask, 1)"),
    "mask transposed": (r"mask=mask\b", "mask=study.causal(x, mask, 0, transposed=True)"),
    "queries' offset one too high": (r"(queries, offset=cache\.offset)", r"\1 + 1"),
    "keys' offset dropped": (r"keys, offset=cache\.offset", "keys"),
    "positions one too high": (r"\[offset : (offset \+ x\.shape\[-1\])\]", r"[offset + 1 : \1 + 1]"),
    "positions reversed": (r"\(position_ids\)", "(position_ids[..., ::-1])"),
    "scale dropped": (
        r"scale=(self\.)?scale(?=,\s+mask)|queries \* self\.scale",
        lambda found: _scaled(found, "**0"),
    ),
    "scale applied twice": (
        r"scale=(self\.)?scale(?=,\s+mask)|queries \* self\.scale|\*\* -0\.25",
        lambda found: _scaled(found, "**2"),
    ),
    "residual halved": (r"(h = x \+|x \+=|return attn_h \+) ", r"\1 0.5 * "),
    "heads not transposed back": (r"(output|\(w @ v\))\.(transpose\(0, 2, 1, 3\)|moveaxis\(2, 1\))", r"\1"),
    "keys and values swapped": (r"queries,(\s+)keys,(\s+)values,", r"queries,\1values,\2keys,"),
    "gate and up swapped": (r"gate_proj\(x\)(.*)up_proj\(x\)", r"up_proj(x)\1gate_proj(x)"),
}


def _scaled(found, power):
    return "** -0.5" if found[0].startswith("**") else found[0] + power


def causal(x, mask, ahead, transposed=False):
    if mask is None:
        return None
    seen = mx.tri(x.shape[1], k=ahead, dtype=mx.bool_)
    seen = seen.T if transposed else seen
    return seen if isinstance(mask, str) or mask.dtype == mx.bool_ else mx.where(seen, 0, mask.min())


def attention(queries, keys, values, scale, mask=None, cache=None):
    scores = queries @ keys.swapaxes(-1, -2) * scale
    if mask is not None:
        scores = mx.where(mx.tri(scores.shape[-1], dtype=mx.bool_), scores, -mx.inf)
    return mx.softmax(scores, axis=-1, precise=True) @ values


def wide_attention(*arrays, **settings):
    return widened(lambda *wide: attention(*wide, **settings), *arrays)


def widened(function, *arrays):
    return function(*(one.astype(mx.float32) for one in arrays)).astype(arrays[-1].dtype)


def rms_norm(x, weight, eps):
    return widened(lambda x: x * mx.rsqrt(mx.square(x).mean(-1, keepdims=True) + eps), x) * weight


def layer_norm(x, weight, bias, eps):
    x = rms_norm(x - widened(lambda x: x.mean(-1, keepdims=True), x), weight, eps)
    return x if bias is None else x + bias


def rope(x, dims, traditional, base, scale, offset):
    angles = (offset + mx.arange(x.shape[-2]))[:, None] * scale * base ** (-mx.arange(0, dims, 2) / dims)
    cos, sin = mx.cos(angles).astype(x.dtype), mx.sin(angles).astype(x.dtype)
    pairs = x[..., :dims].reshape(*x.shape[:-1], *((-1, 2) if traditional else (2, -1)))
    axis = -1 if traditional else -2
    first, second = mx.split(pairs, 2, axis)
    cos, sin = mx.expand_dims(cos, axis), mx.expand_dims(sin, axis)
    turned = mx.concatenate([first * cos - second * sin, first * sin + second * cos], axis)
    return mx.concatenate([turned.flatten(-2), x[..., dims:]], -1)


def _weight(layer):
    if "scales" in layer:
        return mx.dequantize(layer.weight, layer.scales, layer.biases, layer.group_size, layer.bits)
    return layer.weight


def fused(x, *layers):
    products = mx.split(x @ mx.concatenate(list(map(_weight, layers))).T, len(layers), -1)
    return [one + layer.get("bias", 0) for one, layer in zip(products, layers, strict=True)]


def in_halves(layer, x):
    first, second = (
        a @ b.T for a, b in zip(mx.split(x, 2, -1), mx.split(_weight(layer), 2, -1), strict=True)
    )
    return first + second + layer.get("bias", 0)


def generate(model, tokens, cache):
    """Return the logits of a prompt, and of the step after it."""
    return model(tokens[:, :-1], cache=cache), model(tokens[:, -1:], cache=cache)


def build(name, precision):
    """Return a model, and a function that makes a workload of it."""
    dtype = mx.float32 if precision == "float32" else mx.bfloat16
    tokens = mx.random.randint(0, VOCABULARY, (1, PROMPT + 1))
    if name == "siglip":
        vision = importlib.import_module("mlx_vlm.models.paligemma.vision")
        sizes = {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "num_attention_heads": HEADS}
        model = vision.VisionModel(vision.VisionConfig(**sizes, intermediate_size=2 * WIDTH, image_size=70))
        arguments = (mx.random.normal((1, 70, 70, 3), dtype),)
    elif name == "whisper":
        whisper = importlib.import_module("mlx_audio.stt.models.whisper.whisper")
        model = whisper.TextDecoder(VOCABULARY, 64, WIDTH, HEADS, LAYERS, dtype)
        model.positional_embedding = mx.random.normal((64, WIDTH)) / WIDTH**0.5  # it starts as zeros
        arguments = tokens, mx.random.normal((1, PROMPT, WIDTH), dtype)
    else:
        family = importlib.import_module(f"mlx_lm.models.{name}")
        model, arguments = family.Model(family.ModelArgs.from_dict({**CONFIG, "model_type": name})), None
    model.set_dtype(dtype)
    if precision == "4 bits":
        nn.quantize(model)
    if arguments:
        return model, lambda: Workload(model, arguments)
    return model, lambda: Workload(generate, (model, tokens, make_prompt_cache(model)))


def places(model, pattern):
    """Return each class and method of the model whose source has the pattern."""
    kinds = sorted({type(one) for one in model.modules()}, key=lambda kind: kind.__name__)
    methods = [(kind, name) for kind in kinds for name in ("__call__", "qkv_attention") if name in vars(kind)]
    return [(kind, name) for kind, name in methods if re.search(pattern, inspect.getsource(vars(kind)[name]))]


@contextlib.contextmanager
def edited(kind, name, pattern, replacement):
    method = vars(kind)[name]
    source = textwrap.dedent(re.sub(pattern, replacement, inspect.getsource(method)))
    namespace = {**method.__globals__, "study": importlib.import_module(__name__)}
    exec(source, namespace)
    with mock.patch.object(kind, name, namespace[name]):
        yield


def read(make_workload, locate=""):
    mx.random.seed(0)
    workload = make_workload()
    workload.prepare_first()
    return first_output(workload, None, locate)[2]


def trial(make_workload, edit):
    """Return the finding. As under --mlx-against, a difference is confirmed and located by a second run."""
    now, base, locate = [], [], ""
    while len(now) < 2:
        base.append(read(make_workload, locate))
        with edited(*edit):
            now.append(read(make_workload, locate))
        finding = compare_outputs(now, base)
        if not finding.is_step:
            break
        locate = finding.status
    return finding


def run(edits, models, trials, draw):
    """Print each trial. Return its precision, its finding, and whether it names the edited module."""
    cases = {}
    for precision in PRECISIONS:
        cases[precision] = [(title, name) for title in edits for name in models]
        draw.shuffle(cases[precision])
    outcomes = []
    while len(outcomes) < trials:
        precision = PRECISIONS[len(outcomes) % len(PRECISIONS)]
        if not cases[precision]:
            raise SystemExit(f"no edit is left for {precision}: ask for fewer trials, or more models")
        title, name = cases[precision].pop()
        if name == "siglip" and "mask" in title:
            continue  # it passes a mask on, but never has one
        if name in ("mixtral", "qwen3_moe") and precision == "bfloat16":
            continue  # on a CPU, MLX multiplies experts only in float32, or quantized
        mx.random.seed(draw.getrandbits(32))
        model, make_workload = build(name, precision)
        if not (found := places(model, edits[title][0])):
            continue
        kind, method = draw.choice(found)
        finding = trial(make_workload, (kind, method, *edits[title]))
        module = "".join(finding.details[1:])
        figures = f"{finding.now or 0:.2g} of {finding.tolerance or 0:.2g}"
        print(
            f"{finding.status:8}{figures:19}{precision:9}{name} {kind.__name__}: {title}; {module}",
            flush=True,
        )
        if edits is BUGS or finding.now != 0:  # a rewrite that changes no bit is too easy to count
            outcomes.append((precision, finding, module.endswith(f"({kind.__name__})")))
    return outcomes


def summarize(what, outcomes):
    for precision in (*PRECISIONS, "all"):
        own = [(finding, named) for one, finding, named in outcomes if precision in (one, "all")]
        changed = [named for finding, named in own if finding.status == "changed"]
        print(
            f"{what}, {precision}: {len(changed)} of {len(own)} changed, {sum(changed)} at the edited module"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--models", type=lambda text: text.split(","), default=MODELS)
    parser.add_argument("--smallest", action="store_true", help="one trial in each precision, on Llama")
    options = parser.parse_args()
    if options.smallest:
        options.trials, options.models = len(PRECISIONS), ["llama"]
    draw = random.Random(options.seed)
    found = [run(edits, options.models, options.trials, draw) for edits in (REWRITES, BUGS)]
    summarize("Harmless rewrites", found[0])
    summarize("Planted bugs", found[1])


if __name__ == "__main__":
    main()

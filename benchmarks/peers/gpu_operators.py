"""The operator benchmarks on an NVIDIA GPU, beside torch's same operators in the same shapes.

    python -m benchmarks.peers.gpu_operators

Both sides go through the same number of layers a call, and queue their calls. torch's 4-bit product takes
bfloat16 where MLX has float16, and it has no product with gathered 4-bit experts.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.harness.runs import bench
from pytest_mlx.hardware import detect_hardware
from pytest_mlx.measure.operators import CACHE_STEP, CHAIN_LAYERS, GROUP_SIZE, OPERATORS, SHAPES

NEEDS_GPU = True
Layer = Callable[[], torch.Tensor]
S = SHAPES["gpu"]
ROUNDS, CALLS = 9, 20
normal = partial(torch.randn, device="cuda", dtype=torch.float16)


def attention(queries: int, context: int, spare: int = 0) -> Layer:
    query = normal(1, S.heads, queries, S.head_size)
    keys, values = (normal(1, S.kv_heads, context + spare, S.head_size)[:, :, :context] for _ in range(2))
    attend = functional.scaled_dot_product_attention
    return partial(attend, query, keys, values, is_causal=queries > 1, enable_gqa=True)


def quantized(outputs: int, inputs: int) -> Callable[[torch.Tensor], torch.Tensor]:
    nibbles = torch.randint(256, (outputs, inputs // 2), device="cuda", dtype=torch.uint8)
    packed = torch._convert_weight_to_int4pack(nibbles, 8)
    scales = normal(inputs // GROUP_SIZE, outputs, 2, dtype=torch.bfloat16) * inputs**-0.5 / 4
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP_SIZE, scales)


def quantized_matmul(rows: int) -> Layer:
    return partial(quantized(S.intermediate, S.hidden), normal(rows, S.hidden, dtype=torch.bfloat16))


def chain() -> Layer:
    products = [quantized(S.small_hidden, S.small_hidden) for _ in range(CHAIN_LAYERS)]
    first = normal(1, S.small_hidden, dtype=torch.bfloat16)

    def run() -> torch.Tensor:
        x = first
        for product in products:
            x = product(x)
        return x

    return run


def rope() -> Layer:
    """torch has no fused RoPE: this is the usual eager form, with its angles worked out beforehand."""
    x = normal(1, S.heads, S.prompt, S.head_size)
    cos, sin = normal(2, S.prompt, S.head_size)
    first, second = x.chunk(2, dim=-1)
    return lambda: x * cos + torch.cat((-second, first), dim=-1) * sin


def convolution() -> Layer:
    frames, channels = S.audio
    x, weight = normal(1, channels, frames), normal(channels, channels, 3)
    return partial(functional.conv1d, x, weight, stride=2, padding=1)


PEERS: dict[str, Callable[[], Layer]] = {
    "attention-prefill": partial(attention, S.prompt, S.prompt),
    "attention-long": partial(attention, 1, S.long_context),
    "attention-strided": partial(attention, 1, S.context, CACHE_STEP),
    "matvec": lambda: partial(functional.linear, normal(1, S.hidden), normal(S.intermediate, S.hidden)),
    **{f"qmm-{rows}": partial(quantized_matmul, rows) for rows in (1, 8, 512)},
    "rms_norm": lambda: partial(
        functional.rms_norm, normal(S.prompt, S.hidden), (S.hidden,), normal(S.hidden), 1e-5
    ),
    "rope": rope,
    "conv1d": convolution,
    "qmm-chain": chain,
}


def torch_seconds(name: str, layer_count: int) -> float:
    layers = [PEERS[name]() for _ in range(layer_count)]
    rounds = []
    for _ in range(1 + ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            _outputs = [layer() for layer in layers]  # held, so that each has a buffer of its own
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / CALLS)
    return statistics.median(rounds[1:])


def main() -> None:
    hardware = detect_hardware()
    with tempfile.TemporaryDirectory() as folder:
        results = bench(Path(folder), "--mlx-operators")
    print(f"{hardware.device_name}, MLX {hardware.mlx_version}, torch {torch.__version__}; per layer")
    for result in (one for one in results if one["kind"] == "operator"):
        name = result["name"]
        layers = result["flops"] // OPERATORS[name](S).flops
        peer = f"{torch_seconds(name, layers) / layers * 1e6:8.1f} us" if name in PEERS else "    none"
        print(
            f"{name:18} {result['seconds'] / layers * 1e6:8.1f} us {result['bandwidth_gbs']:6.0f} GB/s "
            f"{result['gflops'] / 1e3:6.1f} TFLOP/s {result['ceiling_efficiency']:4.0%} "
            f"{result['bound']:8} torch {peer}"
        )


if __name__ == "__main__":
    main()

"""How repeatable the peak memory is between processes, beside MLX's own counter around a plain call.

python benchmarks/peers/peak_memory.py [PROCESSES] [AT_ONCE] [BUSY_NEIGHBOURS]
"""

import json
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor


def workloads():
    import mlx.core as mx
    from mlx import nn

    def rotate_and_add(x):
        for _ in range(40):
            x = mx.concatenate([x[1:], x[:1]]) + x
        return x

    def append(x):
        for _ in range(8):
            x = mx.concatenate([x, weight])
        return x

    rows, weight, heads = mx.ones((128, 1024)), mx.ones(1024), mx.ones((1, 4, 128, 32))
    encoder, tokens = nn.TransformerEncoder(1, 64, 4), mx.ones((1, 32, 64))
    convolution, image = nn.Conv2d(4, 8, 3), mx.ones((1, 48, 48, 4))
    gradient = nn.value_and_grad(encoder, lambda x: encoder(x, None).sum())
    mx.eval(encoder.parameters())
    return {
        "rms_norm": lambda: mx.fast.rms_norm(rows, weight, 1e-5),
        "40 rotations": lambda: rotate_and_add(rows[:64].flatten()),
        "8 appends": lambda: append(rows.flatten()[1:]),
        "attention": lambda: mx.fast.scaled_dot_product_attention(heads, heads, heads, scale=1.0),
        "convolution": lambda: mx.maximum(convolution(image), 0).mean(axis=(1, 2)),
        "gradient": lambda: gradient(tokens),
    }


def one_process():
    import mlx.core as mx

    from pytest_mlx.measure.memory import measure_memory
    from pytest_mlx.measure.workload import Workload

    peaks = {}
    for name, fn in workloads().items():
        workload = Workload(fn)
        workload.first_call()
        for size in range(random.randrange(10)):  # timed rounds differ in number from run to run
            mx.eval(mx.arange(size + 1))
        plain = []
        for _ in range(3):
            mx.synchronize()
            before = mx.get_active_memory()
            mx.reset_peak_memory()
            mx.eval(fn())
            plain.append(mx.get_peak_memory() - before)
        peaks[name] = measure_memory(workload).peak_bytes, max(plain)
    print(json.dumps(peaks))


def main(processes=100, at_once=1, neighbours=0):
    def run(_):
        return json.loads(subprocess.check_output([sys.executable, __file__, "--child"]))

    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(neighbours)]
    try:
        with ThreadPoolExecutor(at_once) as pool:
            runs = list(pool.map(run, range(processes)))
    finally:
        for one in busy:
            one.kill()
    for name in runs[0]:
        ours, plain = (Counter(one[name][side] for one in runs) for side in (0, 1))
        print(f"{name}: {dict(ours)}; plain calls: {len(plain)} values, {min(plain)} to {max(plain)}")


if __name__ == "__main__":
    one_process() if sys.argv[1:] == ["--child"] else main(*map(int, sys.argv[1:]))

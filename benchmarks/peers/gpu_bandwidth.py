"""Five runs of the built-in suite on an NVIDIA GPU, against torch timed by Triton's do_bench.

python -m benchmarks.peers.gpu_bandwidth
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from triton.testing import do_bench

from benchmarks.harness.runs import bench
from pytest_mlx.hardware import detect_hardware

NEEDS_GPU = True
RUNS = 5


def torch_gbs(array_bytes: int) -> dict[str, float]:
    a, b, out = (torch.rand(array_bytes // 4, device="cuda") for _ in range(3))
    kernels = {
        "read": (1, lambda: a.sum()),
        "write": (1, lambda: out.fill_(3.0)),
        "scale": (2, lambda: torch.mul(a, 3.0, out=out)),
        "add": (3, lambda: torch.add(a, b, out=out)),
        "triad": (3, lambda: torch.add(a, b, alpha=3.0, out=out)),
    }
    return {
        name: arrays * array_bytes / do_bench(run, rep=500, return_mode="median") / 1e6
        for name, (arrays, run) in kernels.items()
    }


def main() -> None:
    hardware = detect_hardware()
    runs, durations = [], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(RUNS):
            start = time.perf_counter()
            runs.append({one["name"]: one for one in bench(Path(folder)) if one["kind"] == "bandwidth"})
            durations.append(time.perf_counter() - start)
    array_bytes = runs[0]["add"]["array_bytes"]
    peer = torch_gbs(array_bytes)

    print(
        f"{hardware.device_name}, {array_bytes >> 20} MiB arrays, peak {hardware.memory_bandwidth_gbs} GB/s"
    )
    for name, theirs in peer.items():
        rates = [run[name]["bandwidth_gbs"] for run in runs]
        ours = statistics.median(rates)
        print(
            f"{name:6} {ours:6.0f} GB/s; torch {theirs:6.0f}; runs within {max(rates) / min(rates) - 1:.2%}"
        )
    best = [max(one["bandwidth_gbs"] for one in run.values()) for run in runs]
    print(f"best against torch's best: {statistics.median(best) / max(peer.values()):.3f}")
    print(f"best against the peak: {statistics.median(best) / hardware.memory_bandwidth_gbs:.1%}")
    print(f"best of each run within {max(best) / min(best) - 1:.2%}")
    print("seconds a run: " + ", ".join(f"{one:.1f}" for one in durations))


if __name__ == "__main__":
    main()

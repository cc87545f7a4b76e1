"""The suite's add kernel on the CPU against C with OpenMP, in turns. Needs a C compiler with OpenMP."""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from pytest_mlx.hardware import detect_hardware
from pytest_mlx.measure.bandwidth import bandwidth_kernel
from pytest_mlx.measure.device import Target, measuring_on
from pytest_mlx.measure.kernel import measure_kernel

TURNS = 15
CALLS = 12


def load_peer(folder: str, threads: int) -> ctypes.CDLL:
    source, library = Path(__file__).with_name("add_openmp.c"), Path(folder, "add.so")
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    return ctypes.CDLL(str(library))


def peer_gbs(peer: ctypes.CDLL, array_bytes: int) -> float:
    seconds = []
    for _ in range(CALLS):
        start = time.perf_counter()
        peer.add()
        seconds.append(time.perf_counter() - start)
    return 3 * array_bytes / statistics.median(seconds) / 1e9


def main() -> None:
    target = Target(detect_hardware(), "cpu")
    with tempfile.TemporaryDirectory() as folder, measuring_on(target):
        peer = load_peer(folder, len(target.streams()))
        if peer.prepare(ctypes.c_long(target.array_bytes // 4)):
            raise MemoryError
        turns = []
        for _ in range(TURNS):
            ours = measure_kernel(bandwidth_kernel("add", target, target.array_bytes), target).bandwidth_gbs
            turns.append((ours, peer_gbs(peer, target.array_bytes)))
        if peer.wrong_sums():
            raise SystemExit("the peer's sums are wrong")
    ours, theirs = (statistics.median(side) for side in zip(*turns, strict=True))
    ratios = sorted(one / other for one, other in turns)
    print(
        f"{target.hardware.processor}, {len(target.streams())} cores, {target.array_bytes >> 20} MiB arrays"
    )
    print(f"ours {ours:.1f} GB/s; C with OpenMP {theirs:.1f} GB/s")
    print(
        f"ratio {statistics.median(ratios):.2f} (turns from {ratios[0]:.2f} to {ratios[-1]:.2f}); target 0.90"
    )


if __name__ == "__main__":
    main()

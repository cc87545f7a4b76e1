"""The suite's add kernel on the CPU against C with OpenMP, in turns.

    python -m benchmarks.peers.cpu_bandwidth

It needs a C compiler with OpenMP.
"""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness.scripts import parse, parser_for
from pytest_mlx.hardware import detect_hardware
from pytest_mlx.measure.bandwidth import bandwidth_kernel
from pytest_mlx.measure.device import Target, measuring_on
from pytest_mlx.measure.kernel import measure_kernel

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
    parser = parser_for(__doc__)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--mib", type=int, default=0, help="of an array (default: as in the suite)")
    options = parse(parser, turns=1, mib=4)
    target = Target(detect_hardware(), "cpu")
    size = options.mib << 20 or target.array_bytes
    with tempfile.TemporaryDirectory() as folder, measuring_on(target):
        peer = load_peer(folder, len(target.streams()))
        if peer.prepare(ctypes.c_long(size // 4)):
            raise MemoryError
        turns = []
        for _ in range(options.turns):
            ours = measure_kernel(bandwidth_kernel("add", target, size), target).bandwidth_gbs
            turns.append((ours, peer_gbs(peer, size)))
        if peer.wrong_sums():
            raise SystemExit("the peer's sums are wrong")
    ours, theirs = (statistics.median(side) for side in zip(*turns, strict=True))
    ratios = sorted(one / other for one, other in turns)
    print(f"{target.hardware.processor}, {len(target.streams())} cores, {size >> 20} MiB arrays")
    print(f"ours {ours:.1f} GB/s; C with OpenMP {theirs:.1f} GB/s")
    print(f"ratio {statistics.median(ratios):.2f} (turns from {ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()

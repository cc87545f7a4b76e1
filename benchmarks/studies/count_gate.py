"""How long --mlx-count-only --mlx-against takes for ten small benchmarks, with and without a change.

python -m benchmarks.studies.count_gate
"""

import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness.runs import bench
from benchmarks.harness.scripts import parse, parser_for

LIBRARY = """
import mlx.core as mx

def block(x, weights):
    return mx.softmax(mx.fast.rms_norm(x, None, 1e-5) @ weights, axis=-1) @ weights
"""
TESTS = """
import mlx.core as mx
import pytest
from library import block

@pytest.mark.parametrize("rows", [16 * (number + 1) for number in range({benchmarks})])
def test_block(mlx_benchmark, rows):
    mlx_benchmark(block, mx.ones((rows, 128)), mx.ones((128, 128)))
"""


def report(case: str, folder: Path) -> None:
    start = time.monotonic()
    results = bench(folder, "--mlx-count-only", "--mlx-against=HEAD")
    verdicts = sorted({result["work_verdict"] for result in results})
    print(f"{case}: {time.monotonic() - start:.1f} s for {len(results)} benchmarks, {', '.join(verdicts)}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--benchmarks", type=int, default=10)
    options = parse(parser, benchmarks=1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "library.py").write_text(LIBRARY)
        (folder / "test_block.py").write_text(TESTS.format(benchmarks=options.benchmarks))
        git = ["git", "-c", "user.name=study", "-c", "user.email=study@example.invalid"]
        for words in (["init"], ["add", "."], ["commit", "--message=The base"]):
            subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)
        report("unchanged", folder)
        (folder / "library.py").write_text(LIBRARY.replace("-1) @ weights", "-1) @ weights @ weights"))
        report("one more product", folder)


if __name__ == "__main__":
    main()

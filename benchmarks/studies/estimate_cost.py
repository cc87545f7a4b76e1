"""How long a 4-bit Llama of 70B takes to estimate, and in how much memory: 64 tokens after 8,192.

python -m benchmarks.studies.estimate_cost
"""

import re
import resource
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.runs import bench
from benchmarks.harness.scripts import parse, parser_for

README = Path(__file__).parents[2] / "README.md"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--tokens", type=int, default=64)
    options = parse(parser, layers=1, tokens=2)
    source = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[0]
    for old, new in {
        '"num_hidden_layers": 80': f'"num_hidden_layers": {options.layers}',
        "tokens=9": f"tokens={options.tokens}",
        "return 8": f"return {options.tokens - 1}",
        "arange(2048)": "arange(8192)",
    }.items():
        if old not in source:
            raise SystemExit(f"the README's example no longer has {old}")
        source = source.replace(old, new)
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "test_llama.py").write_text(source)
        start = time.monotonic()
        (result,) = bench(Path(name), "--mlx-estimate=M3 Max 64GB")
        seconds = time.monotonic() - start
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(f"{seconds:.1f} s and {peak_bytes / 1e9:.2f} GB, for {result['estimate']['rates']} tokens/s")


if __name__ == "__main__":
    main()

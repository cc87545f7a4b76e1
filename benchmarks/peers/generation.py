"""The cost of benchmarking stream_generate, beside pytest-benchmark, and the verdict on 10% more layers.

python -m benchmarks.peers.generation [--model small|large|trained] [--tokens N] [--tokenizer NAME]
"""

import json
import tempfile
from pathlib import Path

from benchmarks.harness.models import save_tiny_chat_model
from benchmarks.harness.runs import bench, run_pytest
from benchmarks.harness.scripts import parse, parser_for

TEST = """
import json, os, time
import mlx.core as mx, pytest
from mlx_lm import load, stream_generate
from mlx_lm.utils import load_tokenizer
from benchmarks.harness import models

LAYERS, MODEL, TOKENS, TOKENIZER = json.loads(os.environ["GENERATION"])

@pytest.fixture
def measure(request):
    tokenizer = load_tokenizer(TOKENIZER)
    tokenizer.eos_token_ids.clear()  # a random model may stop anywhere
    sizes, dtype = ((2048, 6144, 32, 8), mx.bfloat16) if MODEL == "large" else ((128, 384, 4, 2), mx.float32)
    config, calls = models.llama(LAYERS, *sizes, len(tokenizer.vocab)), []
    model = load(TOKENIZER)[0] if MODEL == "trained" else models.build(config, dtype)
    model.set_dtype(dtype)
    prompt = "Once upon a time " * (1 if MODEL == "trained" else 16)

    def generate(model, tokenizer):
        calls.append(None)
        return list(stream_generate(model, tokenizer, prompt, max_tokens=TOKENS))

    def measure(benchmark):
        start = time.perf_counter()
        assert len(benchmark(generate, model, tokenizer)) == TOKENS
        with open(request.node.name, "w") as file:
            json.dump([len(calls), time.perf_counter() - start], file)

    generate(model, tokenizer)  # compiling kernels is no cost of either tool
    calls.clear()
    return measure

@pytest.mark.mlx_benchmark(tokens=TOKENS, rates={
    "prompt": lambda steps: steps[-1].prompt_tps, "generation": lambda steps: steps[-1].generation_tps})
def test_ours(mlx_benchmark, measure):
    measure(mlx_benchmark)

def test_theirs(benchmark, measure):
    measure(benchmark)
"""

parser = parser_for(__doc__)
parser.add_argument(
    "--model",
    choices=["small", "large", "trained"],
    default="small",
    help="a random Llama of 8M or 1B parameters, or the tokenizer's own model",
)
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--layers", type=int, help="of a random model (default: 10, or 20 for the large one)")
args = parse(parser, tokens=2, layers=1)


def settings(layers):
    return json.dumps([layers, args.model, args.tokens, args.tokenizer])


with tempfile.TemporaryDirectory() as name:
    folder, layers = Path(name), args.layers or (20 if args.model == "large" else 10)
    if args.smallest:
        args.tokenizer = save_tiny_chat_model(folder / "model")
    (folder / "test_it.py").write_text(TEST)
    flags = ["--mlx-bench", "--mlx-suite=off", "--benchmark-json=theirs.json", "-vv"]
    print(run_pytest(folder, *flags, GENERATION=settings(layers)).stdout)
    for one in json.loads((folder / "theirs.json").read_text())["benchmarks"]:
        (calls, total), median = json.loads((folder / one["name"]).read_text()), one["stats"]["median"]
        print(f"{one['name']}: {median:.3f} s a call; {calls} calls and {total / median:.1f} times that")
    counting = ["--mlx-count-only", "-k", "ours"]
    if args.model != "trained":  # the timed run is no baseline: on a CPU, only a count is of Metal's graph
        bench(folder, *counting, "--mlx-save", GENERATION=settings(layers))
    for changed in () if args.model == "trained" else dict.fromkeys((layers, layers * 11 // 10)):
        [result] = bench(folder, *counting, GENERATION=settings(changed))
        shown = ("work_verdict", "work_change", "work_compared", "memory_verdict", "work_reason")
        print(f"{changed} layers:", *(f"{key}={result[key]}" for key in shown))

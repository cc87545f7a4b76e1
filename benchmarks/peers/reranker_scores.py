"""The largest difference between a real reranker's scores through vLLM and transformers' in float32.

python -m benchmarks.peers.reranker_scores [MODEL]
"""

import os
import tempfile
from pathlib import Path

from benchmarks.harness.engine import ENVIRONMENT, add_tokenizer, engine
from benchmarks.harness.scripts import parse, parser_for

os.environ.update(ENVIRONMENT)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig
from vllm import PoolingParams

QUERIES = ["How do I install it?", "Was it tested on a Mac?"]
DOCUMENTS = 8


def tiny_reranker(folder):
    config = BertConfig(
        vocab_size=259,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        num_labels=1,
    )
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return str(add_tokenizer(folder))


def compare(name, dtypes):
    paragraphs = (Path(__file__).parents[2] / "README.md").read_text().split("\n\n")
    pairs = [(query, text[:400]) for query in QUERIES for text in paragraphs[:DOCUMENTS]]
    queries, documents = map(list, zip(*pairs, strict=True))
    inputs = AutoTokenizer.from_pretrained(name)(queries, documents, padding=True, return_tensors="pt")
    with torch.no_grad():
        model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
        expected = model(**inputs).logits[:, 0]
    for dtype in dtypes:
        with engine(name, dtype=dtype) as llm:
            raw = PoolingParams(use_activation=False)
            results = llm.score(queries, documents, pooling_params=raw, use_tqdm=False)
        gap = (torch.tensor([result.outputs.score for result in results]) - expected).abs().max()
        print(f"--dtype {dtype}: {len(pairs)} scores within {gap:.2g} of transformers'", flush=True)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("model", nargs="?", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--dtypes", nargs="+", default=["auto", "float16"])
    options = parse(parser, dtypes=["auto"])
    with tempfile.TemporaryDirectory() as folder:
        compare(tiny_reranker(Path(folder)) if options.smallest else options.model, options.dtypes)


if __name__ == "__main__":
    main()

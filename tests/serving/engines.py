"""Small vLLM engines in this process."""

from vllm import SamplingParams

from benchmarks.harness.engine import engine as any_engine

SMALL = {
    "dtype": "float32",
    "max_model_len": 256,
    "kv_cache_memory_bytes": 2**23,
    "language_model_only": True,
}


def engine(model, **options):
    return any_engine(model, **SMALL | options)


def greedy(count, **options):
    return SamplingParams(temperature=0, max_tokens=count, **{"ignore_eos": True} | options)


def run(llm, prompts, params):
    return llm.generate([{"prompt_token_ids": tokens} for tokens in prompts], params, use_tqdm=False)


def tokens_of(results):
    return [list(result.outputs[0].token_ids) for result in results]

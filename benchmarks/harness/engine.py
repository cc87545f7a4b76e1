"""Starting vLLM on MLX with no network: its environment, and a tokenizer for generated checkpoints."""

import gc
import json
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

ENVIRONMENT = {
    "VLLM_PLUGINS": "mlx",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    # The engine then runs in the caller's process, which saves importing vLLM again for each one.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]


def add_tokenizer(folder, extra_tokens=()):
    """Give a checkpoint a chat template and a vocabulary of 259: three special tokens, then the bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL_TOKENS, *extra_tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True)) | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@cache
def _freeze_imports():
    """A garbage collection takes most of a second over vLLM's modules, and each engine makes several.

    `engine` keeps vLLM from thawing them, and from freezing an engine, which could then never be freed.
    """
    gc.collect()
    gc.freeze()


@contextmanager
def engine(model, **options):
    """vLLM's `LLM` in this process, shut down afterwards."""
    from vllm import LLM

    _freeze_imports()
    # vLLM inspects each new architecture in a child process, to keep CUDA out of this one. That takes 15 s.
    in_process = patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    with in_process, patch("gc.freeze"):
        llm = LLM(model, **options)
    try:
        yield llm
    finally:
        with patch("gc.unfreeze"):
            llm.llm_engine.engine_core.shutdown()


def generate_afresh(llm, prompts, count):
    """Greedy outputs of `count` tokens, with nothing in the prefix cache."""
    from vllm import SamplingParams

    llm.reset_prefix_cache()
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]

"""`--kv-cache-dtype mlx-8bit` under vLLM's own scheduler."""

import pytest

from benchmarks.harness.engine import add_tokenizer
from benchmarks.harness.models import save
from tests.runtime.families import CONFIGS, prompt
from tests.runtime.test_quantized_cache import WIDER, expected_tokens, module_of
from tests.serving.engines import engine, greedy, run, tokens_of
from tests.serving.test_speculation import NGRAM, draft_counts, metric
from vllm_mlx.runtime.layout import Layout
from vllm_mlx.runtime.model import prepare


@pytest.mark.parametrize("family", ["llama-fused-attention", "gemma3-window", "lfm2"])
def test_prefix_hits_preemption_and_drafts(tmp_path, family):
    module = module_of(family)
    model = prepare(module, quantize_cache=True)
    layout = Layout(model.layers, 16)
    blocks = layout.blocks_needed(64, 128) + 2 * len(layout.groups)
    options = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 8, "block_size": 16}
    options |= {"kv_cache_dtype": "mlx-8bit", "num_gpu_blocks_override": blocks, "disable_log_stats": False}
    if not model.recurrent:
        options["speculative_config"] = dict(NGRAM)
    prompts = [prompt(33), prompt(33) + prompt(2), *(prompt(14, seed) for seed in range(3))]
    with engine(
        str(add_tokenizer(save(tmp_path, module, CONFIGS[family] | WIDER[family]))), **options
    ) as llm:
        results = run(llm, prompts[:1], greedy(20)) + run(llm, prompts[1:], greedy(20))
        assert tokens_of(results) == [expected_tokens(family, model, tokens, 20) for tokens in prompts]
        assert results[1].num_cached_tokens == 32
        assert metric(llm, "num_preemptions") > 0
        assert (draft_counts(llm)[1] > 0) != model.recurrent
        assert llm.collective_rpc(lambda worker: worker._runner.pool.nbytes) == [blocks * layout.block_bytes]

"""What cannot work is an error at start that names the option."""

import mlx.core as mx
import pytest
from vllm.exceptions import VLLMValidationError

from benchmarks.harness.engine import add_tokenizer
from benchmarks.harness.models import save
from tests.runtime import families
from tests.runtime.families import prompt
from tests.serving.engines import SMALL, engine, greedy, run, tokens_of
from vllm_mlx.runtime.memory import WORKSPACE_SHARE, device_memory
from vllm_mlx.serving import wiring

BY_SHARE = {"kv_cache_memory_bytes": None}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8", "cpu_offload_gb": 1}, "--cpu-offload-gb, --kv-cache-dtype fp8"),
        ({"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2}}, "only ngram"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"attention_backend": "TRITON_ATTN"}, "--attention-backend"),
        ({"load_format": "dummy"}, "--load-format dummy"),
        ({"kv_cache_dtype": "mlx-8bit"}, "multiples of 32, .* Leave out --kv-cache-dtype"),
        ({"quantization": "fp8"}, "fp8 quantization is not supported"),
    ],
)
def test_unsupported_options(start, options, message):
    with pytest.raises(ValueError, match=message):
        start("llama", **options)


def test_a_prefix_hit_cannot_end_inside_the_larger_block_of_a_recurrent_model(start):
    with pytest.raises(ValueError, match="--prefix-match-unit other than the block size, 64"):
        start("lfm2", prefix_match_unit=16)


def test_a_family_without_an_image_adapter_needs_an_option(start):
    with pytest.raises(ValueError, match=r"is a llama4 model .* add --language-model-only"):
        start("llama4-chunks", language_model_only=False)


def test_too_small_a_share_of_memory(start):
    with pytest.raises(
        MemoryError, match=r"--gpu-memory-utilization 1e-05 allows .* Raise it to 0\.01 or more"
    ):
        start("llama", gpu_memory_utilization=1e-5, **BY_SHARE)


def test_the_pool_follows_the_share_of_memory(start):
    def pool_bytes(share):
        llm = start("llama", gpu_memory_utilization=share, **BY_SHARE)
        return llm.collective_rpc(lambda worker: worker._runner.pool.nbytes)[0]

    gained = pool_bytes(0.02) - pool_bytes(0.01)
    assert gained == pytest.approx(0.01 * device_memory().total * (1 - WORKSPACE_SHARE), rel=0.01)


@pytest.mark.parametrize(("longest", "pool_tokens"), [(65_536, 32 * 4096), (200_000, 200_000 + 16)])
def test_a_small_model_does_not_take_all_memory_unasked(start, longest, pool_tokens):
    llm = start("llama", max_model_len=longest, hf_overrides={"max_position_embeddings": longest}, **BY_SHARE)
    cache = llm.llm_engine.vllm_config.cache_config
    assert cache.num_gpu_blocks * cache.block_size == pool_tokens


def test_memory_is_wired_only_on_request(start, monkeypatch):
    calls = []
    monkeypatch.setattr("vllm_mlx.worker.maybe_set_recommended_wired_limit", lambda: calls.append("wired"))
    monkeypatch.delenv("VLLM_MLX_WIRE_MEMORY", raising=False)
    start("llama")
    assert not calls
    monkeypatch.setenv("VLLM_MLX_WIRE_MEMORY", " True ")
    start("llama", fail_on_environ_validation=True)
    assert calls
    monkeypatch.setenv("VLLM_MLX_WIRE_MEMORY", "maybe")
    with pytest.raises(ValueError, match="VLLM_MLX_WIRE_MEMORY must be 0 or 1, not 'maybe'"):
        start("llama")


def test_wiring_is_mentioned_for_a_large_model_on_metal(monkeypatch):
    monkeypatch.setenv("VLLM_MLX_WIRE_MEMORY", "0")
    assert "80% of the GPU's memory" in wiring.advice(8, working_set_bytes=10)
    assert wiring.advice(2, working_set_bytes=10) is None
    assert wiring.advice(8, working_set_bytes=None) is None
    monkeypatch.setenv("VLLM_MLX_WIRE_MEMORY", "1")
    assert wiring.advice(8, working_set_bytes=10) is None


def test_unquantized_experts_run_in_16_bits(start):
    """On a CPU, MLX has their product only in float32."""
    (result,) = run(start("qwen3-experts", dtype="auto"), [prompt(20)], greedy(1, logprobs=0))
    output = result.outputs[0]
    expected = families.logprobs(families.module("qwen3-experts"), prompt(20))[-1, output.token_ids[0]]
    assert output.cumulative_logprob == pytest.approx(expected.item(), abs=0.1)


def test_the_longest_sequence_can_be_fitted_to_the_pool(start):
    llm = start("llama", max_model_len=-1, kv_cache_memory_bytes=2**17)
    assert llm.llm_engine.model_config.max_model_len <= 256
    assert len(tokens_of(run(llm, [[5]], greedy(200)))[0]) == 200


@pytest.mark.filterwarnings("ignore:`Gemma3ProcessorKwargs` is deprecated:FutureWarning")  # vLLM imports it
def test_the_text_half_of_a_model_that_takes_images(tmp_path):
    text = families.CONFIGS["gemma3-window"]
    config = {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": text,
    }
    config |= {"vocab_size": families.VOCAB}
    module = families.sensitive(config)
    folder = add_tokenizer(save(tmp_path, module, config), extra_tokens=["<image>"])
    with engine(str(folder), language_model_only=True) as llm:
        assert tokens_of(run(llm, [prompt(30)], greedy(8))) == [families.greedy(module, prompt(30), 8)]
        with pytest.raises(VLLMValidationError, match="259 is out of vocabulary"):
            llm.generate("an <image>", greedy(1))


def test_sleep_gives_up_the_pool_until_waking(start):
    llm = start("lfm2")
    before = tokens_of(run(llm, [prompt(70)], greedy(4)))
    held = mx.get_active_memory()
    llm.sleep()
    assert held - mx.get_active_memory() > 0.9 * SMALL["kv_cache_memory_bytes"]
    llm.wake_up()
    assert tokens_of(run(llm, [prompt(70)], greedy(4))) == before


def test_sleeping_again_when_half_awake_and_releasing_only_the_pool(start):
    llm = start("llama")
    llm.sleep()
    llm.wake_up(["weights"])
    llm.sleep()
    llm.wake_up()
    held = mx.get_active_memory()
    llm.sleep(level=0)
    llm.llm_engine.engine_core.engine_core.release_kv_cache_memory()
    assert held - mx.get_active_memory() > 0.9 * SMALL["kv_cache_memory_bytes"]
    llm.wake_up()
    expected = families.greedy(families.module("llama"), prompt(20), 4)
    assert tokens_of(run(llm, [prompt(20)], greedy(4))) == [expected]

"""Embeddings equal transformers', on checkpoints that it saved itself."""

import json
from importlib.util import find_spec

import mlx.core as mx
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from vllm import PoolingParams
from vllm.exceptions import VLLMValidationError

from benchmarks.harness.engine import add_tokenizer
from tests.runtime.families import VOCAB, prompt
from tests.serving.engines import engine
from tests.serving.servers import serve
from vllm_mlx.runtime.backbones import backbone_classes
from vllm_mlx.runtime.embedding import Embedder
from vllm_mlx.runtime.layout import Layout
from vllm_mlx.runtime.loading import load_weights
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.pool import BlockPool
from vllm_mlx.runtime.prefill import prefill_limits
from vllm_mlx.runtime.sequence import Sequence
from vllm_mlx.serving.model_config import translate

SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
SIZES |= {"vocab_size": VOCAB, "max_position_embeddings": 1026, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {"num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": False}
ENCODERS = ("bert", "roberta", "xlm-roberta")
PROMPTS = [prompt(length, seed) for seed, length in enumerate([1, 5, 16, 33, 33, 70])]
POOL = {
    "CLS": lambda hidden: hidden[0],
    "LAST": lambda hidden: hidden[-1],
    "MEAN": lambda hidden: hidden.mean(0),
}

needs_mlx_vlm = pytest.mark.skipif(not find_spec("mlx_vlm"), reason="the vision extra is not installed")


def save(folder, model_type, auto=AutoModel, **fields):
    torch.manual_seed(0)
    fields = SIZES | ({} if model_type in ENCODERS else DECODER) | fields
    model = auto.from_config(AutoConfig.for_model(model_type, **fields)).eval()
    model.save_pretrained(folder)
    add_tokenizer(folder)
    return model.base_model


def add_modules(folder, pooling, dense=None, last="Normalize"):
    """The files in which sentence-transformers says how to pool."""
    settings = {"Pooling": pooling if isinstance(pooling, dict) else {f"pooling_mode_{pooling}": True}}
    if dense:
        settings["Dense"] = {"in_features": dense.in_features, "out_features": dense.out_features}
        settings["Dense"]["activation_function"] = "torch.nn.modules.activation.Tanh"
    for name, config in settings.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    if dense:
        save_file(dense.state_dict(prefix="linear."), folder / "Dense/model.safetensors")
    modules = [{"path": name, "type": f"sentence_transformers.models.{name}"} for name in (*settings, last)]
    (folder / "modules.json").write_text(json.dumps(modules))


def expected(model, prompts, pooling):
    with torch.no_grad():
        return torch.stack(
            [POOL[pooling](model(torch.tensor([one])).last_hidden_state[0]) for one in prompts]
        )


def unit(vectors):
    return torch.nn.functional.normalize(vectors, dim=-1)


def assert_same(vectors, reference):
    vectors = torch.tensor(np.array(vectors), dtype=torch.float32)
    assert torch.cosine_similarity(vectors, reference).min() > 0.9999
    torch.testing.assert_close(vectors, reference, atol=1e-4, rtol=1e-3)


def embed(llm, prompts, **options):
    params = PoolingParams(**options)
    results = llm.embed([{"prompt_token_ids": one} for one in prompts], pooling_params=params, use_tqdm=False)
    return [result.outputs.embedding for result in results], sum(one.num_cached_tokens for one in results)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """As Qwen3-Embedding is published: the inner model's weights, under the name of the whole."""
    folder = tmp_path_factory.mktemp("qwen3")
    model = save(folder, "qwen3", is_matryoshka=True)
    model.config.architectures = ["Qwen3ForCausalLM"]
    model.config.save_pretrained(folder)
    add_modules(folder, "lasttoken")
    return model, str(folder)


@pytest.fixture(scope="module", autouse=True)
def server(qwen3, tmp_path_factory):
    """It starts while the other tests run."""
    with serve(qwen3[1], tmp_path_factory.mktemp("log") / "server.log") as starting:
        yield starting


@pytest.mark.parametrize(
    ("model_type", "auto"),
    [
        *((name, AutoModel) for name in ("llama", "mistral", "qwen2", "qwen3")),
        ("qwen3", AutoModelForCausalLM),
        *(pytest.param(name, AutoModel, marks=needs_mlx_vlm) for name in ENCODERS),
    ],
)
def test_every_family_and_pooling(tmp_path, monkeypatch, model_type, auto):
    """Rows are padded, and a decoder's prompts are cut into passes."""
    monkeypatch.setattr("vllm_mlx.runtime.thresholds.device", lambda: "cuda")
    monkeypatch.setattr("vllm_mlx.runtime.prefill.PASS_TOKENS", 68)
    reference = save(tmp_path, model_type, auto)
    config = translate(json.loads((tmp_path / "config.json").read_text()), reference.config, {})
    model = prepare(load_weights(tmp_path, mx.float32, config=config, classes=backbone_classes))
    for pooling in POOL:
        pool = BlockPool(Layout(model.layers), 64) if model.layers else None
        embedder = Embedder(model, pool, prefill_limits(model, 2**24), pooling)
        for row, tokens in enumerate(PROMPTS):
            tables = [list(range(1 + 5 * row, 6 + 5 * row))] if pool else []
            embedder.add(Sequence(str(row), tokens, len(tokens), tables))
        _, vectors = embedder.embed({str(row): len(tokens) for row, tokens in enumerate(PROMPTS)})
        assert_same(list(vectors), expected(reference, PROMPTS, pooling))


def test_a_window_and_a_request_for_padding(tmp_path):
    model = save(tmp_path, "mistral", sliding_window=24)
    with engine(str(tmp_path)) as llm:
        assert_same(embed(llm, [prompt(60)])[0], unit(expected(model, [prompt(60)], "LAST")))
        plain, padded = (
            llm.embed("A cat", tokenization_kwargs={"padding": padding}, use_tqdm=False)[0].outputs.embedding
            for padding in ("do_not_pad", "max_length")
        )
    assert padded == pytest.approx(plain, abs=1e-6)


def test_chunks_prefix_hits_and_options(qwen3):
    model, folder = qwen3
    prompts = [*PROMPTS, *(prompt(90)[:length] for length in (48, 49, 90))]
    reference = expected(model, prompts, "LAST")
    with engine(folder, max_num_batched_tokens=40, max_num_seqs=8) as llm:
        vectors, hits = embed(llm, prompts)
        assert hits >= 96
        assert_same(vectors, unit(reference))
        assert_same(embed(llm, prompts, use_activation=False)[0], reference)
        assert_same(embed(llm, prompts, dimensions=8)[0], unit(reference[:, :8]))


def test_a_mean_over_chunks_and_preemptions(qwen3):
    model, folder = qwen3
    prompts = [prompt(length, seed) for seed, length in enumerate([100, 90, 110, 3])]
    options = {"enable_chunked_prefill": True, "long_prefill_token_threshold": 16, "max_model_len": 112}
    options |= {"pooler_config": {"seq_pooling_type": "MEAN"}, "num_gpu_blocks_override": 10}
    with engine(folder, disable_log_stats=False, scheduler_reserve_full_isl=False, **options) as llm:
        assert_same(embed(llm, prompts)[0], unit(expected(model, prompts, "MEAN")))
        assert any(metric.name == "vllm:num_preemptions" and metric.value for metric in llm.get_metrics())


@needs_mlx_vlm
def test_an_encoder_with_a_dense_layer(tmp_path):
    model, dense = save(tmp_path, "bert"), torch.nn.Linear(64, 24).requires_grad_(False)
    add_modules(tmp_path, "mean_tokens", dense)
    with engine(str(tmp_path)) as llm:
        assert_same(embed(llm, PROMPTS)[0], unit(dense(expected(model, PROMPTS, "MEAN")).tanh()))


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("qwen3", {"convert": "classify"}, "supports only embed, not classify"),
        ("qwen3", {"pooler_config": {"task": "token_embed"}}, "supports only embed, not token_embed"),
        ("qwen3", {"hf_overrides": {"is_causal": False}}, "attends both ways"),
        ("qwen3", {"hf_overrides": {"architectures": ["Qwen2ForRewardModel"]}}, "embeddings come from Bert"),
        ("qwen3", {"tensor_parallel_size": 2}, "--tensor-parallel-size with an embedding model"),
        (
            "qwen3",
            {"enable_prefix_caching": True, "pooler_config": {"seq_pooling_type": "MEAN"}},
            "--enable-prefix-caching with MEAN pooling",
        ),
        pytest.param(
            "bert", {"enable_chunked_prefill": True}, "prefill with an encoder", marks=needs_mlx_vlm
        ),
    ],
)
def test_refusals(tmp_path, model_type, options, message):
    save(tmp_path, model_type)
    with pytest.raises(ValueError, match=message), engine(str(tmp_path), **options):
        pass


@pytest.mark.parametrize(
    ("pooling", "last", "message"),
    [
        ("max_tokens", "Normalize", "pools by max_tokens, but would be served with LAST"),
        ("mean_sqrt_len_tokens", "Normalize", "pools by mean_sqrt_len_tokens"),
        (
            {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True},
            "Normalize",
            "cls_token and mean",
        ),
        ({"pooling_mode": "weightedmean"}, "Normalize", "pools by weightedmean"),
        ({"pooling_mode": ["cls", "mean"]}, "Normalize", "pools by cls and mean"),
        ("mean_tokens", "LayerNorm", "modules Pooling, sentence_transformers.models.LayerNorm"),
    ],
)
def test_sentence_transformers_settings_that_vllm_skips(tmp_path, pooling, last, message):
    save(tmp_path, "qwen3")
    add_modules(tmp_path, pooling, last=last)
    with pytest.raises(ValueError, match=message), engine(str(tmp_path)):
        pass


@pytest.mark.parametrize(
    ("model_type", "fields", "longest"),
    [
        pytest.param(name, {"max_position_embeddings": 34, "pad_token_id": 1}, 32, marks=needs_mlx_vlm)
        for name in ("roberta", "xlm-roberta")
    ],
)
def test_prompts_end_where_vectors_would_be_wrong(tmp_path, model_type, fields, longest):
    """The user's pooling takes the place of one that is not served."""
    model = save(tmp_path, model_type, **fields)
    add_modules(tmp_path, "max_tokens")
    options = {"pooler_config": {"seq_pooling_type": "MEAN"}}
    with engine(str(tmp_path), max_model_len=None, **options) as llm:
        with pytest.raises(VLLMValidationError, match=f"{longest}"):
            embed(llm, [prompt(longest + 1)])
        assert_same(embed(llm, [prompt(longest)])[0], unit(expected(model, [prompt(longest)], "MEAN")))
    with (
        pytest.raises(ValueError, match=f"can be {longest} at most"),
        engine(str(tmp_path), max_model_len=longest + 1, **options),
    ):
        pass


def test_an_encoder_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_mlx.runtime.vlm_import.find_spec", lambda name: None)
    save(tmp_path, "bert")
    with pytest.raises(ValueError, match="its 'vision' extra"), engine(str(tmp_path)):
        pass


def test_the_server(qwen3, server):
    server.wait_until_ready()
    with server.client() as client:
        answer = client.embeddings.create(model="tiny", input=PROMPTS, dimensions=32)
    assert_same([item.embedding for item in answer.data], unit(expected(qwen3[0], PROMPTS, "LAST")[:, :32]))

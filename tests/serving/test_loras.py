"""Adapters through vLLM: logprobs equal mlx-lm's and PEFT's, and a bad adapter fails alone."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import mlx.core as mx
import openai
import pytest
import torch
from mlx_lm.tuner.utils import load_adapters
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

from benchmarks.harness.engine import add_tokenizer
from benchmarks.harness.loras import add_lora_layers, save_lora
from benchmarks.harness.models import sensitive
from tests.runtime import families
from tests.runtime.families import CONFIGS, prompt
from tests.serving.engines import engine, greedy
from tests.serving.servers import serve, uses_completions
from tests.serving.test_checkpoints import torch_model

FAMILY = "llama-4bit"
PROMPT = prompt(40)
LAYER = "model.layers.0.mlp.up_proj"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def weights(seed=0, **settings):
    return add_lora_layers(sensitive(CONFIGS[FAMILY]), seed, **settings)


def train(folder, seed):
    """Write an adapter, and return the model that mlx-lm makes of it."""
    return load_adapters(sensitive(CONFIGS[FAMILY]), save_lora(folder, weights(seed))).eval()


def generate(llm, loras, tokens=PROMPT, count=6, **options):
    prompts = [{"prompt_token_ids": tokens}] * len(loras)
    return llm.generate(prompts, greedy(count, logprobs=0, **options), lora_request=loras, use_tqdm=False)


def assert_from(result, reference):
    """`reference` is a model of mlx-lm, or of torch."""
    output = result.outputs[0]
    tokens = [*result.prompt_token_ids, *output.token_ids]
    if isinstance(reference, torch.nn.Module):
        scores = mx.array(reference(torch.tensor([tokens])).logits[0].log_softmax(-1).detach())
    else:
        scores = families.logprobs(reference, tokens)
    scores = scores[len(result.prompt_token_ids) - 1 : -1]
    assert list(output.token_ids) == scores.argmax(axis=1).tolist()
    found = [
        position[token].logprob for position, token in zip(output.logprobs, output.token_ids, strict=True)
    ]
    assert found == pytest.approx(scores.max(axis=1).tolist(), abs=1e-3)


@pytest.fixture(scope="module", autouse=True)
def served(checkpoint, tmp_path_factory):
    """A server that starts while the other tests run, and the model of its adapter."""
    folder = tmp_path_factory.mktemp("served")
    reference = train(folder / "first", 1)
    flags = [
        "--enable-lora",
        "--lora-modules",
        f"first={folder / 'first'}",
        "--kv-cache-memory-bytes=8388608",
    ]
    with serve(checkpoint(FAMILY), folder / "log", *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as server:
        yield server, reference


@pytest.fixture(scope="module")
def llm(checkpoint):
    options = {"max_loras": 2, "speculative_config": NGRAM, "num_gpu_blocks_override": 18}
    with engine(checkpoint(FAMILY), enable_lora=True, disable_log_stats=False, **options) as llm:
        yield llm


def test_a_mixed_batch_with_drafts_preemptions_and_more_adapters_than_slots(llm, tmp_path):
    references = {
        LoRARequest(f"mix{n}", n, str(tmp_path / str(n))): train(tmp_path / str(n), n) for n in (1, 2, 3)
    }
    loras = [None, *references] * 2
    results = generate(llm, loras, count=50)
    for result, lora in zip(results, loras, strict=True):
        assert_from(result, references[lora] if lora else families.module(FAMILY))
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 4
    counted = {metric.name for metric in llm.get_metrics() if getattr(metric, "value", 0)}
    assert counted >= {"vllm:num_preemptions", "vllm:spec_decode_num_drafts", "vllm:prefix_cache_hits"}
    assert len(llm.llm_engine.list_loras()) == 2


@pytest.mark.parametrize(
    ("reload", "number"), [("in place", 60), ("new id", 70), ("removed", 80), ("evicted", 90)]
)
def test_retraining_into_the_same_folder_hits_no_old_prefix(llm, tmp_path, reload, number):
    lora, old = LoRARequest("again", number, str(tmp_path)), train(tmp_path, 1)
    generate(llm, [lora])
    new = train(tmp_path, 2)
    (result,) = generate(llm, [lora])
    assert result.num_cached_tokens == 32
    assert_from(result, old)
    if reload == "removed":
        assert llm.llm_engine.remove_lora(number)
    elif reload == "evicted":
        generate(llm, [LoRARequest("other", number + more, str(tmp_path)) for more in (1, 2)], prompt(3), 1)
        gc.collect()
    elif reload == "new id":
        lora = LoRARequest("again", number + 1, str(tmp_path))
    else:
        lora = LoRARequest("again", number, str(tmp_path), load_inplace=True)
    for cached in (0, 32):
        (result,) = generate(llm, [lora])
        assert result.num_cached_tokens == cached
        assert_from(result, new)


def test_a_request_keeps_its_weights_to_its_end_and_no_longer(llm, tmp_path):
    reference = train(tmp_path / "gone", 1)
    lora = LoRARequest("gone", 20, str(tmp_path / "gone"))
    llm.enqueue([{"prompt_token_ids": PROMPT}], greedy(6, logprobs=0), lora_request=lora, use_tqdm=False)
    (held,) = llm.collective_rpc(lambda worker: weakref.ref(worker.loras.load(lora).lora))
    shutil.rmtree(tmp_path / "gone")
    llm.llm_engine.remove_lora(20)
    assert_from(llm.wait_for_completion(use_tqdm=False)[0], reference)
    generate(llm, [None])
    gc.collect()
    assert held() is None


def test_a_pinned_adapter_stays(llm, tmp_path):
    train(tmp_path, 1)
    for number in range(30, 34):
        llm.llm_engine.add_lora(LoRARequest("pin", number, str(tmp_path)))
        llm.llm_engine.pin_lora(30)
    assert llm.llm_engine.list_loras() == {30, 33}
    llm.llm_engine.remove_lora(30)


def with_tensors(**changes):
    """None removes a tensor."""
    return lambda folder: save_lora(
        folder, {name: value for name, value in (weights() | changes).items() if value is not None}
    )


def pair(path, down, up):
    return with_tensors(**{f"{path}.lora_a": mx.zeros(down), f"{path}.lora_b": mx.zeros(up)})


def with_file(name, content):
    return lambda folder: (save_lora(folder, weights()) / name).write_bytes(content)


BAD = {
    "No adapter found": lambda folder: None,
    "has no adapter_config.json": lambda folder: folder.mkdir(),
    "has no adapter_model.safetensors": with_file("adapter_config.json", b'{"peft_type": "LORA"}'),
    "adapter_config.json is damaged .*Expecting": with_file("adapter_config.json", b"{"),
    "neither mlx-lm's": with_file("adapter_config.json", b"{}"),
    "adapter_config.json is damaged": with_file("adapter_config.json", b"null"),
    "kind None": with_file("adapter_config.json", b'{"peft_type": null}'),
    "adapters.safetensors is damaged": with_file("adapters.safetensors", b"cut short"),
    "kind dora": lambda folder: save_lora(folder, weights(), fine_tune_type="dora"),
    "kind IA3": with_file("adapter_config.json", b'{"peft_type": "IA3"}'),
    "holds no tensors": lambda folder: save_lora(folder, {}),
    "rank is 32, and --max-lora-rank is 16": lambda folder: save_lora(folder, weights(rank=32)),
    "up_proj.lora_a is not one of a pair": with_tensors(**{f"{LAYER}.lora_b": None}),
    "not finite": with_tensors(**{f"{LAYER}.lora_a": weights()[f"{LAYER}.lora_a"] / 0}),
    "no linear layer model.layers.9.mlp.up_proj": pair("model.layers.9.mlp.up_proj", (8, 8), (8, 8)),
    "no linear layer model.embed_tokens": pair("model.embed_tokens", (8, 8), (8, 8)),
    "experts are not supported": pair("model.layers.0.mlp.switch_mlp.up_proj", (4, 8, 8), (4, 8, 8)),
    "trained on another model": pair(LAYER, (8, 8), (8, 8)),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_adapter_is_an_error_and_the_engine_goes_on(llm, tmp_path, message):
    BAD[message](tmp_path / "bad")
    with pytest.raises(VLLMValidationError, match=message):
        generate(llm, [None, LoRARequest("bad", 40, str(tmp_path / "bad"))])
    (result,) = generate(llm, [None], count=2)
    assert_from(result, families.module(FAMILY))


def test_a_relative_path_as_a_path_object(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    lora = LoRARequest("relative", 45, Path("adapters"))
    with pytest.raises(VLLMValidationError, match="no such folder"):
        generate(llm, [lora])
    reference = train(tmp_path / "adapters", 1)
    assert_from(generate(llm, [lora])[0], reference)


def test_a_config_with_a_byte_order_mark(llm, tmp_path):
    reference, path = train(tmp_path, 1), tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_from(generate(llm, [LoRARequest("marked", 50, str(tmp_path))])[0], reference)


def test_adapters_that_peft_saved(tmp_path):
    peft = pytest.importorskip("peft")
    settings = {
        "plain": {},
        "all": {"target_modules": "all-linear", "use_rslora": True},
        "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.self_attn.v_proj": 20}},
        "output": {"target_modules": ["q_proj", "lm_head"]},
        "dora": {"use_dora": True},
        "head": {"modules_to_save": ["lm_head"]},
    }
    torch_model("qwen3").save_pretrained(tmp_path)
    models, loras = {}, {}
    for name, fields in settings.items():
        config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **fields)
        models[name] = peft.get_peft_model(torch_model("qwen3"), config).eval()
        models[name].save_pretrained(tmp_path / name, save_embedding_layers=name == "output")
        loras[name] = LoRARequest(name, len(models), str(tmp_path / name))
    with engine(str(add_tokenizer(tmp_path)), enable_lora=True, max_loras=3) as llm:
        for name, message in (("dora", "DoRA"), ("head", "modules_to_save")):
            with pytest.raises(VLLMValidationError, match=message):
                generate(llm, [loras.pop(name)])
        for result, name in zip(generate(llm, list(loras.values())), loras, strict=True):
            assert_from(result, models[name])


def test_a_peft_adapter_on_experts_is_refused_for_that(tmp_path):
    peft, model = pytest.importorskip("peft"), torch_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    tuned.save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    with (
        engine(str(add_tokenizer(tmp_path)), enable_lora=True) as llm,
        pytest.raises(VLLMValidationError, match="Those of experts"),
    ):
        generate(llm, [LoRARequest("tuned", 1, str(tmp_path / "tuned"))])


def test_a_family_whose_weights_mlx_lm_rescales_takes_only_its_adapters(start, tmp_path):
    llm, module = start("falcon-h1", enable_lora=True), sensitive(CONFIGS["falcon-h1"])
    save_lora(tmp_path, add_lora_layers(module))
    assert_from(generate(llm, [LoRARequest("mlx-lm", 1, str(tmp_path))])[0], module)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(VLLMValidationError, match="rescales the weights of falcon_h1"):
        generate(llm, [LoRARequest("peft", 2, str(tmp_path))])


@pytest.mark.parametrize(
    "options",
    [{"tensor_parallel_size": 2}, {"distributed_executor_backend": "mp"}, {"lora_dtype": "float16"}],
)
def test_refused_options(start, options):
    with pytest.raises(
        ValueError, match=f"Not supported on MLX: .*--{next(iter(options)).replace('_', '-')}"
    ):
        start("llama", enable_lora=True, **options)


@uses_completions
def test_the_server(served, tmp_path):
    server, first = served
    server.wait_until_ready()

    def check(name, reference):
        extra = {"ignore_eos": True, "return_token_ids": True}
        answer = client.completions.create(
            model=name, prompt=PROMPT, max_tokens=6, temperature=0, extra_body=extra
        )
        assert answer.choices[0].token_ids == families.greedy(reference, PROMPT, 6)

    def load(folder, **fields):
        body = {"lora_name": "second", "lora_path": str(folder)} | fields
        client.post("/load_lora_adapter", body=body, cast_to=str)

    folder = tmp_path / "second"
    with server.client() as client:
        with pytest.raises(openai.NotFoundError):
            load(folder)
        BAD["kind dora"](folder)
        with pytest.raises(openai.BadRequestError, match="kind dora"):
            load(folder)
        train(folder, 2)
        (folder / "adapters.safetensors").write_bytes(b"cut short")
        with pytest.raises(openai.BadRequestError, match="damaged"):
            load(folder)
        for seed in (2, 3):
            second = train(folder, seed)
            load(folder, load_inplace=True)
            check("second", second)
        # With one slot, this takes the place of the other, whose folder is then needed again.
        check("first", first)
        shutil.rmtree(folder)
        with pytest.raises(openai.BadRequestError, match="No adapter found"):
            check("second", second)
        check("tiny", families.module(FAMILY))

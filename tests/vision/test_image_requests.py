"""Images through real vLLM: its processors, its scheduler and its server."""

import base64
import copy
import io

import openai
import pytest
import torch
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

from tests.serving.engines import engine, greedy, tokens_of
from tests.serving.servers import serve
from tests.vision.checkpoints import IMAGE_TOKEN, MAIN_FAMILIES, picture

COUNT = 10
ONE = ("Look: ", 0, " What is it?")
TWO = (1, " beside ", 2, " Compare them.")
IMAGES = {"language_model_only": False}

# vLLM imports it.
pytestmark = pytest.mark.filterwarnings("ignore:`Gemma3ProcessorKwargs` is deprecated:FutureWarning")


@pytest.fixture(scope="module", autouse=True)
def server(tiny, tmp_path_factory):
    """It starts while the other tests run."""
    log, limit = tmp_path_factory.mktemp("log") / "server.log", '--limit-mm-per-prompt={"image": 2}'
    with serve(str(tiny("qwen3_vl").folder), log, limit, VLLM_MAX_IMAGE_PIXELS="10000") as starting:
        yield starting


class Served:
    """An engine whose steps are shorter than an image."""

    def __init__(self, checkpoint, llm):
        self.checkpoint, self.llm, self.encodings = checkpoint, llm, 0
        (self.worker,) = llm.collective_rpc(lambda worker: worker)
        encode = self.worker.get_model().encode

        def counted(inputs):
            self.encodings += 1
            return encode(inputs)

        self.worker.get_model().encode = counted

    def generate(self, prompts, params):
        return self.llm.generate([self.checkpoint.for_vllm(one) for one in prompts], params, use_tqdm=False)

    def check(self, prompts, count=COUNT):
        results = self.generate(prompts, greedy(count))
        assert tokens_of(results) == [self.checkpoint.mlx_vlm(one, count) for one in prompts]
        return results

    def forget(self):
        self.llm.reset_prefix_cache(reset_running_requests=True)
        self.llm.llm_engine.reset_encoder_cache()
        self.encodings = 0


@pytest.fixture(scope="module", params=MAIN_FAMILIES)
def served(request, tiny):
    checkpoint = tiny(request.param)
    options = {"max_num_batched_tokens": 23, "max_num_seqs": 8, "block_size": 16, "max_model_len": 224}
    with engine(str(checkpoint.folder), **IMAGES, **options, enable_lora=True) as llm:
        yield Served(checkpoint, llm)


def test_images_and_text_in_one_batch(served):
    served.check([ONE, ("Only text, and longer than a block.",), TWO, ("Hi",), ("See ", 3, ".")])


def test_an_image_is_encoded_once(served):
    """The prompts differ from their first token on, so no prefix is hit."""
    served.forget()
    served.check([("A", 0, "?"), ("B", 0, "?")], count=2)
    served.check([("C", 0, 0, "?")], count=2)
    assert served.encodings == 1


def test_a_prefix_hit_tells_images_of_one_size_apart(served):
    served.forget()
    prompts = [("The same beginning: ", seed, " and the very same question?") for seed in (0, 2, 0)]
    first, other, again = (served.check([one])[0] for one in prompts)
    assert first.prompt_token_ids == other.prompt_token_ids
    assert tokens_of([first]) != tokens_of([other])
    assert other.num_cached_tokens <= first.prompt_token_ids.index(IMAGE_TOKEN)
    assert IMAGE_TOKEN not in again.prompt_token_ids[again.num_cached_tokens :]


def test_preemption_while_one_request_decodes_and_another_is_in_its_prompt(served):
    served.forget()
    served.llm.enqueue([served.checkpoint.for_vllm(one) for one in (ONE, TWO)], greedy(COUNT), use_tqdm=False)
    while not any(row.output_length for row in served.worker._runner.sequences.values()):
        served.llm.llm_engine.step()
    served.forget()
    results = served.llm.wait_for_completion(use_tqdm=False)
    assert tokens_of(results) == [served.checkpoint.mlx_vlm(one, COUNT) for one in (ONE, TWO)]
    assert served.encodings == 3


def test_features_leave_a_full_encoder_cache(served):
    served.forget()
    served.generate([("See ", seed, ".") for seed in range(1, 12, 2)], greedy(1))
    assert 0 < len(served.worker._model.encoded_images) < served.encodings == 6


def test_logprobs_equal_those_of_transformers(served, monkeypatch):
    """They show an error too small to change a token, in the prompt and in decoding rows of two lengths."""
    monkeypatch.setattr("vllm_mlx.runtime.prefill.SCORED_PASS_TOKENS", 7)
    result, _ = served.generate(
        [ONE, ("Hi",)], [greedy(COUNT, prompt_logprobs=0, logprobs=0), greedy(2 * COUNT)]
    )
    (answer,) = result.outputs
    positions = [*result.prompt_logprobs[1:], *answer.logprobs]
    found = torch.tensor([entry.logprob for position in positions for entry in position.values()])
    expected = served.checkpoint.transformers_logprobs(ONE, list(answer.token_ids))
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


def test_an_adapter_on_the_language_model(served, tmp_path):
    peft = pytest.importorskip("peft")
    tuned, layers = copy.copy(served.checkpoint), r".*(language|text)_model.*\.(q_proj|up_proj)"
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=layers, init_lora_weights=False)
    tuned.torch_model = peft.get_peft_model(copy.deepcopy(tuned.torch_model), config).eval()
    tuned.torch_model.save_pretrained(tmp_path, save_embedding_layers=False)
    loras = [LoRARequest("tuned", 1, str(tmp_path)), None]
    results = served.llm.generate(
        [tuned.for_vllm(ONE)] * 2, greedy(COUNT), lora_request=loras, use_tqdm=False
    )
    adapted, base = tokens_of(results)
    assert adapted == tuned.transformers(ONE, COUNT)
    assert adapted != base == served.checkpoint.mlx_vlm(ONE, COUNT)


def test_scores_cannot_start_inside_an_image(served):
    inside = served.checkpoint.for_runtime(ONE)[0].index(IMAGE_TOKEN) + 1
    with pytest.raises(VLLMValidationError, match="inside an image"):
        served.generate([ONE], greedy(1, prompt_logprobs=0, prompt_logprob_start=inside))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit_mm_per_prompt": {"video": 1}}, "video in --limit-mm-per-prompt"),
        ({"limit_mm_per_prompt": {"image": 0}}, "only video is left"),
        ({"enable_mm_embeds": True, "tensor_parallel_size": 2}, "--enable-mm-embeds, --tensor-parallel-size"),
        ({"runner": "pooling"}, "embeddings of images"),
    ],
)
def test_refused_options(tiny, options, message):
    with pytest.raises(ValueError, match=message), engine(str(tiny("qwen3_vl").folder), **IMAGES, **options):
        pass


UNFIT = {
    "idefics3": [
        {"max_image_size": {"longest_edge": edge}, "do_image_splitting": False} for edge in (16, 64)
    ],
    "gemma3": [{"do_resize": False}, {"size": {"height": 16, "width": 16}}],
    "qwen3_vl": [{"patch_size": 8}, {"temporal_patch_size": 1}],
    "qwen3_5": [{"merge_size": 4}],
}


def test_pixels_that_the_encoder_cannot_take(served):
    for options in UNFIT[served.llm.llm_engine.model_config.hf_config.model_type]:
        request = served.checkpoint.for_vllm(ONE) | {"mm_processor_kwargs": options}
        with pytest.raises(VLLMValidationError, match="Check --mm-processor-kwargs"):
            served.llm.generate(request, greedy(1), use_tqdm=False)
    served.check([ONE])


def test_an_image_that_no_step_can_hold(tiny):
    """Its 16 features come with four tokens of text, and pan and scan adds crops."""
    checkpoint = tiny("gemma3")
    with (
        pytest.raises(ValueError, match="--long-prefill-token-threshold is 15"),
        engine(str(checkpoint.folder), **IMAGES, long_prefill_token_threshold=15),
    ):
        pass
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    crops |= {"pan_and_scan_max_num_crops": 2, "pan_and_scan_min_ratio_to_activate": 1.2}
    with engine(str(checkpoint.folder), **IMAGES, long_prefill_token_threshold=20) as llm:
        request = checkpoint.for_vllm(("See ", 1, ".")) | {"mm_processor_kwargs": crops}
        with pytest.raises(VLLMValidationError, match="--long-prefill-token-threshold is 20"):
            llm.generate([request] * 2, greedy(1), use_tqdm=False)
        Served(checkpoint, llm).check([ONE, TWO, (0, 0, "?")])
    with (
        engine(str(checkpoint.folder), **IMAGES, max_num_batched_tokens=19, max_num_seqs=2) as llm,
        pytest.raises(VLLMValidationError, match=r"20 tokens .* --max-num-batched-tokens is 19"),
    ):
        llm.generate(checkpoint.for_vllm(ONE), greedy(1), use_tqdm=False)


def test_speculation_is_exact_with_images(tiny):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    checkpoint = tiny("qwen3_vl")
    with engine(str(checkpoint.folder), **IMAGES, speculative_config=ngram, disable_log_stats=False) as llm:
        Served(checkpoint, llm).check([ONE, TWO])
        assert any(one.name == "vllm:spec_decode_num_drafts" and one.value for one in llm.get_metrics())


def test_without_the_extra_only_the_text_half_is_served(tiny, monkeypatch):
    monkeypatch.setattr("vllm_mlx.runtime.vlm_import.find_spec", lambda name: None)
    checkpoint, prompt = tiny("qwen3_5"), ("Only text.",)
    with pytest.raises(ValueError, match="its 'vision' extra"), engine(str(checkpoint.folder), **IMAGES):
        pass
    with engine(str(checkpoint.folder)) as llm:
        assert llm.apply_model(lambda module: type(module).__module__) == ["mlx_lm.models.qwen3_5"]
        results = llm.generate(checkpoint.for_vllm(prompt), greedy(COUNT), use_tqdm=False)
    assert tokens_of(results) == [checkpoint.mlx_vlm(prompt, COUNT)]


def test_the_encoder_is_in_the_memory_budget(tiny):
    huge = {"mm_processor_kwargs": {"max_pixels": 2**26}, "max_model_len": 2**20}
    huge |= {
        "hf_overrides": {"text_config": {"max_position_embeddings": 2**20}},
        "kv_cache_memory_bytes": None,
    }
    with (
        pytest.raises(MemoryError, match=r"Images take .* --mm-processor-kwargs"),
        engine(str(tiny("qwen3_vl").folder), **IMAGES, **huge),
    ):
        pass


def as_data(kind, media_type, content):
    url = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def chat(client, *parts):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
    extra = {"ignore_eos": True, "return_token_ids": True}
    return client.chat.completions.create(
        model="tiny", messages=messages, temperature=0, max_completion_tokens=COUNT, extra_body=extra
    )


def test_the_server_refuses_bad_media_and_goes_on(tiny, server):
    good = png(picture(0))
    image = as_data("image", "image/png", good)
    bad = {
        "not an image": [as_data("image", "image/png", b"not an image")],
        "cut short": [as_data("image", "image/png", good[: len(good) // 2])],
        "too large": [as_data("image", "image/png", png(picture(0).resize((101, 100))))],
        "too thin": [as_data("image", "image/png", png(picture(0).resize((1000, 1))))],
        "too many": [image] * 3,
        "video": [as_data("video", "video/jpeg", good)],
        "audio": [as_data("audio", "audio/wav", b"RIFF")],
    }
    server.wait_until_ready()
    with server.client() as client:
        for name, parts in bad.items():
            with pytest.raises(openai.APIStatusError) as refusal:
                chat(client, *parts)
            assert refusal.value.status_code == 400, name
        answer = chat(client, image)
    prompt = ("user: ", 0, "\nWhat is it?\nassistant:")
    assert answer.prompt_token_ids == tiny("qwen3_vl").for_runtime(prompt)[0]
    assert answer.choices[0].token_ids == tiny("qwen3_vl").mlx_vlm(prompt, COUNT)


@pytest.mark.parametrize("served", ["qwen3_vl"], indirect=True)
def test_a_prompt_cannot_end_in_an_image(served):
    with pytest.raises(VLLMValidationError, match="token after its last image"):
        served.llm.generate({"prompt": "See <|image_pad|>", "multi_modal_data": {"image": picture(0)}})

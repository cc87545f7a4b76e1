"""A cross-encoder's scores equal transformers', on checkpoints that it saved itself."""

from dataclasses import replace

import openai
import pytest
import torch
from tokenizers import Tokenizer, processors
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from vllm.exceptions import VLLMValidationError

from tests.serving.engines import engine
from tests.serving.servers import serve
from tests.serving.test_embeddings import needs_mlx_vlm, save
from vllm_mlx.runtime.embedding import ENCODER_STEP_TOKENS
from vllm_mlx.runtime.thresholds import BY_DEVICE, device, thresholds

pytestmark = needs_mlx_vlm

QUERY = "Which chip?"
DOCUMENTS = ["An M3 Max.", "?", "Unified memory is shared by the CPU and the GPU.", "An M2 Pro."]
NO_SIGMOID = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}


def reranker(folder, model_type, segments=True, **fields):
    """Save one, and return transformers' logits for the pairs."""
    save(folder, model_type, AutoModelForSequenceClassification, **{"num_labels": 1} | fields)
    pairs = Tokenizer.from_file(str(folder / "tokenizer.json"))
    pairs.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
    )
    pairs.save(str(folder / "tokenizer.json"))
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if segments else [])]
    tokenizer = AutoTokenizer.from_pretrained(folder, model_input_names=names)
    tokenizer.save_pretrained(folder)
    inputs = tokenizer([QUERY] * len(DOCUMENTS), DOCUMENTS, padding=True, return_tensors="pt")
    assert ("token_type_ids" in inputs) == segments
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits


def scores(llm):
    return [result.outputs.score for result in llm.score(QUERY, DOCUMENTS, use_tqdm=False)]


@pytest.fixture(scope="module", autouse=True)
def served(tmp_path_factory):
    """A server that starts while the other tests run, and its expected scores."""
    folder = tmp_path_factory.mktemp("bert")
    logits = reranker(folder, "bert", **NO_SIGMOID)
    with serve(str(folder), folder / "server.log") as server:
        yield server, logits[:, 0].tolist()


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_scores_of_padded_pairs(tmp_path, monkeypatch, model_type):
    """Attention takes the longest pair alone, and pads the others."""
    monkeypatch.setitem(BY_DEVICE, device(), replace(thresholds(), encoder_padding=20))
    logits = reranker(tmp_path, model_type, segments=model_type == "bert")
    with engine(str(tmp_path), dtype="auto") as llm:
        assert scores(llm) == pytest.approx(logits[:, 0].sigmoid().tolist(), abs=1e-5)


def test_the_default_step_is_large(tmp_path):
    reranker(tmp_path, "bert")
    for chosen, expected in ((None, ENCODER_STEP_TOKENS), (512, 512)):
        with engine(str(tmp_path), max_num_batched_tokens=chosen) as llm:
            assert llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens == expected


def test_several_labels(tmp_path):
    reranker(tmp_path, "bert", num_labels=3)
    inputs = AutoTokenizer.from_pretrained(tmp_path)(QUERY, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits[0].softmax(0)
    with engine(str(tmp_path)) as llm:
        (result,) = llm.classify(QUERY, use_tqdm=False)
    assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-5)


def test_what_would_give_wrong_scores_is_refused(tmp_path):
    reranker(tmp_path, "bert")
    with (
        pytest.raises(ValueError, match="needs CLS pooling"),
        engine(str(tmp_path), pooler_config={"seq_pooling_type": "MEAN"}),
    ):
        pass
    config = AutoModelForSequenceClassification.from_pretrained(tmp_path).config
    config.type_vocab_size = 1
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    with engine(str(tmp_path)) as llm, pytest.raises(VLLMValidationError, match="one token type"):
        scores(llm)


def test_the_routes(served):
    server, expected = served
    server.wait_until_ready()
    with server.client() as client:
        scored = client.post(
            f"{server.url}/score", body={"queries": QUERY, "documents": DOCUMENTS}, cast_to=object
        )
        ranked = client.post(
            "/rerank", body={"query": QUERY, "documents": DOCUMENTS, "top_n": 2}, cast_to=object
        )
    assert [item["score"] for item in scored["data"]] == pytest.approx(expected, abs=1e-5)
    best = sorted(range(len(DOCUMENTS)), key=lambda index: -expected[index])[:2]
    assert [item["index"] for item in ranked["results"]] == best


def test_padding_and_truncation_side_leave_the_scores_right_or_are_a_400(served):
    server, expected = served
    server.wait_until_ready()

    def score(**options):
        body = {"queries": QUERY, "documents": DOCUMENTS} | options
        answer = client.post(f"{server.url}/score", body=body, cast_to=object)
        return [item["score"] for item in answer["data"]]

    with server.client() as client:
        assert score(padding="max_length") == pytest.approx(expected, abs=1e-5)
        truncated = score(truncate_prompt_tokens=20)
        assert truncated != pytest.approx(expected, abs=1e-5)
        assert score(truncate_prompt_tokens=20, truncation_side="right") == pytest.approx(truncated, abs=1e-5)
        with pytest.raises(openai.BadRequestError, match="truncation_side"):
            score(truncate_prompt_tokens=20, truncation_side="left")

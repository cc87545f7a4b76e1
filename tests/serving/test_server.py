"""A real `vllm serve`, through the openai client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.runtime import families
from tests.runtime.families import prompt
from tests.serving.servers import complete, eventually, serve, uses_completions

pytestmark = uses_completions

HELLO = [{"role": "user", "content": "Hello"}]
END = "2"


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    flags = ["--kv-cache-memory-bytes=8388608", "--max-num-batched-tokens=256"]
    flags += ['--reasoning-config={"reasoning_start_str": "user:", "reasoning_end_str": "</think>"}']
    flags += ["--max-model-len=4096", '--hf-overrides={"max_position_embeddings": 4096}']
    with serve(checkpoint("llama"), log, *flags, afresh=True) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def tokens_of(*args, **kwargs):
    return complete(*args, **kwargs).choices[0].token_ids


def usual(tokens, count):
    return families.greedy(families.module("llama"), tokens, count)


def test_health(server):
    assert "MLX holds" in server.log.read_text()
    assert "custom scheduler" not in server.log.read_text()
    server.get("/health_generate")


def test_with_no_host_it_listens_on_loopback_alone(server):
    assert server.listening_addresses() == {"127.0.0.1"}


def test_32_requests_at_once(client):
    work = [(prompt(3 + 5 * seed, seed), 4 + seed) for seed in range(32)]
    with ThreadPoolExecutor(32) as pool:
        outputs = list(pool.map(lambda job: tokens_of(client, *job), work))
    assert outputs == [usual(*job) for job in work]


def test_streamed_chat(client):
    request = {
        "model": "tiny",
        "messages": HELLO,
        "max_tokens": 30,
        "seed": 1,
        "extra_body": {"min_tokens": 30},
    }
    chunks = list(client.chat.completions.create(**request, stream=True))
    whole = client.chat.completions.create(**request).choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""
    assert chunks[-1].choices[0].finish_reason == "length"


def test_json_schema(client):
    fields = {"chip": {"enum": ["M1", "M2"]}, "fast": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    reply = client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        seed=0,
        response_format={"type": "json_schema", "json_schema": {"name": "chip", "schema": schema}},
    )
    answer = json.loads(reply.choices[0].message.content)
    assert answer["chip"] in ("M1", "M2")
    assert isinstance(answer["fast"], bool)


def test_a_client_that_disconnects(server, client):
    before = server.metric("generation_tokens_total")
    with complete(client, prompt(4), 1000, stream=True) as stream:
        next(stream)
    assert tokens_of(client, prompt(9), 20) == usual(prompt(9), 20)
    assert eventually(lambda: server.metric("num_requests_running") == 0, 60)
    assert server.metric("generation_tokens_total") - before < 1000


def test_logprobs_echo_and_prompt_logprobs(client):
    tokens = prompt(6)
    scores = families.logprobs(families.module("llama"), tokens + usual(tokens, 2))
    expected = [
        scores[position, token].item() for position, token in enumerate(tokens[1:] + usual(tokens, 2))
    ]
    (choice,) = complete(client, tokens, 2, {"return_token_ids": False}, echo=True, logprobs=2).choices
    echoed = choice.logprobs.token_logprobs
    assert echoed[1:] == pytest.approx(expected, abs=1e-4)
    scored = complete(client, tokens, 1, {"prompt_logprobs": 0}).choices[0].prompt_logprobs
    assert scored[1][str(tokens[1])]["logprob"] == pytest.approx(expected[0], abs=1e-4)


def test_top_logprobs(client):
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, max_tokens=1, temperature=0, logprobs=True, top_logprobs=3
    )
    (entry,) = reply.choices[0].logprobs.content
    assert len(entry.top_logprobs) == 3
    assert entry.logprob == max(other.logprob for other in entry.top_logprobs)


def test_min_p_logit_bias_and_min_tokens(client):
    assert tokens_of(client, prompt(6), 8, {"min_p": 1}, temperature=2) == usual(prompt(6), 8)
    assert (
        len(tokens_of(client, prompt(6), 9, {"ignore_eos": False, "min_tokens": 4}, logit_bias={END: 100}))
        == 5
    )


def test_min_tokens_beyond_the_end_of_a_grammar(client):
    extra = {"ignore_eos": False, "min_tokens": 8, "structured_outputs": {"choice": ["ab"]}}
    assert complete(client, [70], 16, extra).choices[0].text == "ab"


def test_a_long_prompt_sent_twice(server, client):
    before = server.metric("prefix_cache_hits_total")
    assert tokens_of(client, prompt(800), 5) == tokens_of(client, prompt(800), 5) == usual(prompt(800), 5)
    assert server.metric("prefix_cache_hits_total") - before == 800 - 16


def test_an_anthropic_client_may_set_a_thinking_budget(client):
    """Here reasoning starts at "user:", so the prompt spends most of the least budget that the API takes."""
    messages = [{"role": "user", "content": "a" * 1000}]
    request = {"model": "tiny", "messages": messages, "max_tokens": 1040, "temperature": 0}
    request |= {"thinking": {"type": "enabled", "budget_tokens": 1024}, "stop_sequences": ["</think>"]}
    reply = client.post("/messages", body=request, cast_to=object)
    assert reply["usage"]["output_tokens"] == 1024 - (reply["usage"]["input_tokens"] - len("user:")) + len(
        "</think>"
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("watermarking", True),
        ("thinking_token_budget", 10**30),
        ("repetition_detection", {"max_pattern_size": 10**30, "min_count": 2}),
    ],
)
def test_an_unsupported_option_is_a_400(client, name, value):
    with pytest.raises(openai.BadRequestError, match=name):
        complete(client, prompt(3), 1, {name: value}, temperature=1)
    assert tokens_of(client, prompt(3), 2) == usual(prompt(3), 2)


def test_memory_is_flat_after_500_requests(server, client):
    (engine,) = server.named("EngineCore")

    def resident_after(seeds):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda seed: complete(client, prompt(60 + seed % 50, seed), 3, logprobs=1), seeds))
        return engine.memory_info().rss

    warm = resident_after(range(100))
    # Keeping each request's keys and values would add 22 MB.
    assert resident_after(range(100, 600)) - warm < 10e6

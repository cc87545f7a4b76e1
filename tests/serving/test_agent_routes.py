"""Tool calls and reasoning through each API of a real `vllm serve`, whole and streamed.

The checkpoint is an ordinary Llama whose weights spell out a script: each token names the one that follows.
"""

import itertools
import json

import anthropic
import mlx.core as mx
import pytest
from tokenizers import AddedToken, Tokenizer

from benchmarks.harness.engine import add_tokenizer
from benchmarks.harness.models import build, llama, save
from tests.serving.servers import serve

THOUGHT, ARGUMENTS, ANSWER = "I need the weather.", {"city": "Oslo"}, "It is snowing."
CALLING = [
    *("<|ask|>", "<think>", "I need", " the weather.", "</think>", "<tool_call>"),
    *('{"name": "weather", ', '"arguments": {"city": ', '"Oslo"}}', "</tool_call>", "</s>"),
]
ANSWERING = ["<|answer|>", "It is", " snowing.", "</s>"]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}"
    "{{ '<think></think>' if enable_thinking is false }}"
    "{{ '<|answer|>' if messages[-1].role == 'tool' else '<|ask|>' }}"
)
QUESTION = [{"role": "user", "content": "What is it like in Oslo?"}]
# The answer has no thought: in a script, `</think>` has only one way to go on.
UNTHINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}

whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def save_scripted(folder, *scripts):
    add_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    pieces = [piece for script in scripts for piece in script[:-1]]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = llama(
        layers=1, hidden=64, intermediate=64, heads=1, kv_heads=1, vocab=tokenizer.get_vocab_size()
    )
    config |= {"tie_word_embeddings": False, "eos_token_id": 2}
    # With no weights in the blocks, a token's embedding alone reaches the output layer.
    module = build(config, edit=lambda name, weight: weight if "norm" in name else mx.zeros_like(weight))
    steps = [step for script in scripts for step in itertools.pairwise(script)]
    for channel, (piece, following) in enumerate(steps):
        module.model.embed_tokens.weight[tokenizer.token_to_id(piece), channel] = 1
        module.lm_head.weight[tokenizer.token_to_id(following), channel] = 10
    return save(folder, module, config)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_scripted(tmp_path_factory.mktemp("scripted"), CALLING, ANSWERING)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    flags += ["--kv-cache-dtype=mlx-8bit"]  # a spawned engine must know the name too
    with serve(str(folder), folder / "log", *flags, "--kv-cache-memory-bytes=8388608") as server:
        server.wait_until_ready()
        yield server


@whole_and_streamed
def test_chat_completions(server, stream):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]

    def ask(messages, extra=None):
        request = {"model": "tiny", "messages": messages, "tools": tools, "extra_body": extra}
        if not stream:
            return client.chat.completions.create(**request).choices[0]
        with client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    with server.client() as client:
        first = ask(QUESTION)
        (call,) = first.message.tool_calls
        assert (first.finish_reason, first.message.reasoning) == ("tool_calls", THOUGHT)
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
        called = {"role": "assistant", "tool_calls": [call.model_dump(exclude_none=True)]}
        second = ask(
            [*QUESTION, called, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}], UNTHINKING
        )
    assert (second.finish_reason, second.message.content) == ("stop", ANSWER)


@whole_and_streamed
def test_messages(server, stream):
    def ask(messages, extra=None):
        request = {"model": "tiny", "max_tokens": 30, "messages": messages, "extra_body": extra}
        request["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
        if not stream:
            return client.messages.create(**request)
        with client.messages.stream(**request) as events:
            return events.get_final_message()

    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, http_client=http) as client:
        first = ask(QUESTION)
        thought, call = first.content
        assert (first.stop_reason, thought.thinking) == ("tool_use", THOUGHT)
        assert (call.name, call.input) == ("weather", ARGUMENTS)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Snow"}
        turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = ask([*QUESTION, *turns], UNTHINKING)
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", ANSWER)


@whole_and_streamed
def test_responses(server, stream):
    def ask(items, extra=None):
        request = {"model": "tiny", "input": items, "extra_body": extra}
        request["tools"] = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
        if not stream:
            return client.responses.create(**request)
        with client.responses.create(**request, stream=True) as events:
            *earlier, last = events
        finished = [event.item.type for event in earlier if event.type == "response.output_item.done"]
        assert finished == [item.type for item in last.response.output]
        return last.response

    with server.client() as client:
        thought, call = ask(QUESTION).output
        assert thought.content[0].text == THOUGHT
        assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
        assert ask([*QUESTION, call.model_dump(exclude_none=True), result], UNTHINKING).output_text == ANSWER

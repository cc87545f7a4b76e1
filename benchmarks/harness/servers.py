"""OpenAI-compatible servers on loopback, and a client that notes when each token comes."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.engine import ENVIRONMENT
from benchmarks.harness.ranks import loopback_addresses

START_SECONDS = 300
# The name under which mlx_lm.server serves its --model.
MODEL_NAME = "default_model"


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    sent: float
    arrivals: list[float]  # of each piece of text


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    address: str
    log: Path

    @contextlib.contextmanager
    def _request(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=600)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"{path}: {response.status} {response.read().decode()}")
            yield response

    def get(self, path):
        with self._request("GET", path) as response:
            return response.read().decode()

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                self.get("/health")
                return
            time.sleep(0.5)
        raise RuntimeError(f"the server did not start:\n{self.log.read_text()}")

    def chat(self, messages, max_tokens):
        """A greedy, streamed answer."""
        body = {"model": MODEL_NAME, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        sent, text, tokens, arrivals = time.perf_counter(), "", 0, []
        with self._request("POST", "/v1/chat/completions", json.dumps(body)) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if piece := event["choices"] and event["choices"][0]["delta"].get("content"):
                        text += piece
                        arrivals.append(time.perf_counter())
                    if event.get("usage"):
                        tokens = event["usage"]["completion_tokens"]
        return Reply(text, tokens, sent, arrivals)


def vllm_command(model, *flags):
    options = ["--dtype=float32", "--max-model-len=2048", "--kv-cache-memory-bytes=1G"]
    return [
        "vllm.entrypoints.cli.main",
        "serve",
        str(model),
        *options,
        f"--served-model-name={MODEL_NAME}",
        *flags,
    ]


def mlx_lm_command(model):
    return ["mlx_lm", "server", f"--model={model}"]


@contextlib.contextmanager
def serve(command, log):
    """A server that is starting. `command` is a module and its arguments."""
    (address,) = loopback_addresses(1)
    host, port = address.split(":")
    environment = os.environ | ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command, f"--host={host}", f"--port={port}"],
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    try:
        yield Server(process, address, log)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

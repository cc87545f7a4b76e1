"""Real `vllm serve` processes on loopback."""

import contextlib
import os
import time
import urllib.request
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import openai
import psutil
import pytest
from vllm.utils.network_utils import get_open_port

from tests.serving import command

START_SECONDS = 300
SMALL = ["--dtype=float32", "--max-model-len=1024", "--served-model-name=tiny"]
# The openai client warns of its completions endpoint, which vLLM goes on serving.
uses_completions = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    process: BaseProcess
    url: str
    log: Path

    def get(self, path):
        with _DIRECT.open(self.url + path, timeout=60) as response:
            return response.read().decode()

    def metric(self, name):
        lines = self.get("/metrics").splitlines()
        (value,) = (line.split()[-1] for line in lines if line.startswith(f"vllm:{name}{{"))
        return float(value)

    def client(self):
        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120, http_client=http
        )

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def named(self, title):
        return [process for process in self.family() if title in " ".join(process.cmdline())]

    def listening_addresses(self):
        sockets = [one for process in self.family() for one in process.net_connections("tcp")]
        return {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}

    def wait_until_ready(self):
        def ready():
            assert self.process.is_alive(), self.log.read_text()
            with contextlib.suppress(OSError):
                return self.get("/health") is not None
            return False

        assert eventually(ready, START_SECONDS), self.log.read_text()


def complete(client, prompt, count, extra=None, **options):
    """A completion, greedy and of the full length unless told otherwise, with its token ids."""
    extra = {"ignore_eos": True, "return_token_ids": True} | (extra or {})
    options = {"temperature": 0} | options
    return client.completions.create(
        model="tiny", prompt=prompt, max_tokens=count, extra_body=extra, **options
    )


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


@contextlib.contextmanager
def serve(model, log, *flags, afresh=False, **environment):
    """A server that is starting. Whatever is left of it is killed afterwards."""
    port = get_open_port()
    arguments = ["serve", model, *SMALL, *flags]
    if "--headless" not in flags:
        arguments += [f"--port={port}"]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"} | environment
    process = command.start(arguments, environment, log, afresh)
    try:
        yield Server(process, f"http://127.0.0.1:{port}", log)
    finally:
        process.terminate()
        process.join(15)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, 9)
        process.join()

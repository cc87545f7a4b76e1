"""Processes that form an MLX ring over loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def loopback_addresses(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def write_hosts(path, addresses):
    path.write_text(json.dumps([[address] for address in addresses]))
    return str(path)


@contextlib.contextmanager
def rank_process(hosts, rank, *arguments, **options):
    """`python ARGUMENTS` as that rank, killed afterwards if it still runs."""
    environment = os.environ | {"MLX_HOSTFILE": hosts, "MLX_RANK": str(rank)}
    with subprocess.Popen([sys.executable, *arguments], env=environment, cwd=ROOT, **options) as process:
        try:
            yield process
        finally:
            process.kill()

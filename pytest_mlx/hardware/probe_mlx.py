"""Asking MLX about its devices from a child process, because loading it can abort or hang."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_mlx.hardware.snapshot import Snapshot

TIMEOUT_SECONDS = 20.0
_MARK = "pytest-mlx-facts:"


def probe(base: Snapshot, timeout_seconds: float = TIMEOUT_SECONDS) -> Snapshot:
    command = [sys.executable, "-P", str(Path(__file__).with_name("probe_mlx_child.py")), _MARK]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(str(entry) or "." for entry in sys.path)}
    try:
        done = subprocess.run(
            command, capture_output=True, stdin=subprocess.DEVNULL, env=environment, timeout=timeout_seconds
        )
        output, failure = done.stdout, _describe_crash(done)
    except subprocess.TimeoutExpired as stuck:
        output, failure = stuck.stdout or b"", f"MLX did not start within {timeout_seconds:g} s"
    except OSError as error:
        output, failure = b"", f"MLX could not be probed: {error}"

    sections: dict[str, Any] = {"mlx": {"error": failure}}
    for line in output.decode(errors="replace").splitlines():
        if _MARK in line:
            sections.update(json.loads(line.partition(_MARK)[2]))
    if sections["mlx"].get("gpu_error") == "":
        sections["mlx"]["gpu_error"] = failure
    return replace(base, **sections)


def _describe_crash(done: subprocess.CompletedProcess[bytes]) -> str:
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    ending = f"signal {-done.returncode}" if done.returncode < 0 else f"exit status {done.returncode}"
    return f"MLX crashed while loading ({ending})" + (f": {lines[-1].strip()[:200]}" if lines else "")

"""The `vllm` command in a process of its own. vLLM is imported only in that process."""

import multiprocessing
import os
import sys

_PRELOADED = [f"vllm.entrypoints.cli.{name}" for name in ("main", "benchmark.main", "run_batch", "serve")]


def start(arguments, environment, log, afresh):
    """Start it as the leader of a process group.

    Importing vLLM is half of what a server costs. So unless `afresh`, it is forked from a process that has
    done only that. Its engine and workers are spawned, as always.
    """
    can_fork = sys.platform == "linux" and not afresh
    multiprocessing.set_forkserver_preload(_PRELOADED)
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    log.touch()
    process = context.Process(target=_run, args=(arguments, environment, log))
    process.start()
    return process


def _run(arguments, environment, log):
    os.setsid()
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["vllm", *arguments]
    from vllm.entrypoints.cli.main import main

    main()

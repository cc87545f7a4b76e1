"""Counting a benchmark that communicates."""

import subprocess

from benchmarks.harness.ranks import loopback_addresses, rank_process, write_hosts

PROGRAM = """
import itertools
import mlx.core as mx
from pytest_mlx.counting.count import count_workload
from pytest_mlx.measure.workload import Workload

group, calls = mx.distributed.init(backend="ring"), itertools.count(1)

def step():
    return mx.distributed.all_sum(mx.contiguous(mx.array([next(calls)])))

if group.rank():
    print([step().item() for _ in range(5)])
else:
    workload = Workload(step)
    workload.first_call()
    work = count_workload(workload)
    print(step().item(), sorted(work.by_operation), work.complete)
"""


def test_the_other_rank_gets_every_call(tmp_path):
    hosts = write_hosts(tmp_path / "hosts.json", loopback_addresses(2))
    options = {"stdout": subprocess.PIPE, "text": True}
    with (
        rank_process(hosts, 0, "-c", PROGRAM, **options) as counting,
        rank_process(hosts, 1, "-c", PROGRAM, **options) as other,
    ):
        assert other.communicate(timeout=60)[0] == "[2, 4, 6, 8, 10]\n"
        assert counting.communicate(timeout=60)[0] == "10 ['AllReduce', 'Contiguous'] False\n"

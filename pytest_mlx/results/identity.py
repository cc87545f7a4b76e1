"""What makes two machines, or two workloads, the same."""

from pytest_mlx.results.records import Result


def same_workload(one: Result, other: Result) -> bool:
    return (one.device, one.workload) == (other.device, other.workload)

"""The first example's Linux job, end to end: an estimate at full size, and outputs on a tiny model."""

from tests.workflows.github import Job
from tests.workflows.runners import WORKFLOW, publish

TESTS = """
import mlx.core as mx
import pytest

import model

@pytest.mark.requires_chip("M3 Max")
def test_full_size(mlx_benchmark):
    mlx_benchmark(model.step, mx.random.normal((16_384, 16_384), mx.float16))

def test_tiny(mlx_benchmark):
    mlx_benchmark(model.step, mx.random.normal((8, 8), key=mx.random.key(0)))
"""


def test_a_deeper_model_is_estimated_at_full_size_and_changes_the_tiny_output(needs, project):
    needs("gh")
    project.commit({"test_model.py": TESTS})
    first = project.push()
    assert [Job(project, WORKFLOW, name, first).failed for name in ("bench", "publish")] == [[], []]
    assert len(project.saved_runs()) == 2

    project.commit(project.model(100))
    event = project.pull_request()
    assert Job(project, WORKFLOW, "bench", event).failed == ["Benchmark", "Benchmark"]
    headline, *sections = publish(project, event).split("\n### ")
    (estimated,) = [section for section in sections if "test_full_size" in section]
    (counted,) = [section for section in sections if section != estimated]
    assert "runner failed" not in headline
    for words in ("M3 Max", "estimated", "More work", "src/model/__init__.py:6"):
        assert words in estimated
    assert "test_tiny" in counted
    assert "the output changed" in counted

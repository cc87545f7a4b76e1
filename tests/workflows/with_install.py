"""The users' workflow with every step as written. It downloads MLX, so only `make test-readme` runs it."""

from tests.workflows.test_rehearsal import SLOW, project  # noqa: F401


def test_a_slower_pull_request_fails_and_the_vendored_tests_stay_out(project, tmp_path):  # noqa: F811
    project.commit("heavier", SLOW)
    assert project.job("bench", "heavier", tmp_path / "slow", install=True) == ["Test and benchmark"]
    assert "collected 1 item" in project.log
    assert "\n::error file=test_model.py,line=7,title=Slower" in project.log

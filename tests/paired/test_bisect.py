from pytest_mlx.cli import main
from tests.paired.sources import FAST, SLOW, STEP

SETTINGS = "[pytest]\nmlx_tolerance = 200\naddopts = --benchmark-max-time=0.02\n"


def test_it_steps_over_a_commit_that_does_not_run_and_names_the_first_slow_one(git, leftovers, capsys):
    git.commit({"pytest.ini": SETTINGS, "model.py": FAST})
    git("tag", "good")
    git.commit({"model.py": "not Python at all"}, "Break it")
    git.commit({"model.py": FAST}, "Mend it")
    culprit = git.commit({"model.py": SLOW}, "Slow it")
    git.write({"test_it.py": STEP})

    assert main(["bisect", "good", "main", "-k", "step", "test_it.py"]) == 0
    assert (
        f"The first slow commit is {culprit[:7]} Slow it\n"
        "Against its parent:\n  test_it.py::test_step\n    slower: +"
    ) in capsys.readouterr().out
    assert git("status", "--porcelain") == "?? test_it.py\n"
    assert leftovers() == []


def test_it_says_when_the_timed_code_is_the_same_at_every_commit(git, capsys):
    good = git.commit({"pytest.ini": SETTINGS, "tests/model.py": FAST})
    git.commit({"tests/model.py": SLOW, "tests/test_it.py": STEP})
    assert main(["bisect", good, "HEAD", "--against-time=1"]) == 1
    assert "both sides ran the same code" in capsys.readouterr().out


def test_it_gives_a_range_when_it_cannot_tell(git, capsys):
    good = git.commit({"pytest.ini": SETTINGS, "model.py": FAST, "test_it.py": STEP})
    broken = git.commit({"model.py": "not Python at all"}, "Break it")
    slow = git.commit({"model.py": SLOW}, "Mend it")
    assert main(["bisect", good, "HEAD", "-k", "step"]) == 1
    output = capsys.readouterr().out
    assert f"cannot run on commit {broken[:10]}: SyntaxError" in output
    assert output.endswith(
        f"Could not tell which of these 2 commits is the first slow one:\n"
        f"  {broken[:7]} Break it\n  {slow[:7]} Mend it\n"
    )

    assert main(["bisect", broken, "HEAD", "test_it.py::test_step"]) == 1
    assert capsys.readouterr().out.endswith("Could not tell whether BAD is slower than GOOD.\n")

    assert main(["bisect", good, "HEAD", "-k", "nothing"]) == 2
    assert "no selected test" in capsys.readouterr().err
    assert main(["bisect", "HEAD", good, "-k", "step"]) == 2
    assert "does not come before" in capsys.readouterr().err

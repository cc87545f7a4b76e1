import pytest

from pytest_mlx.cli import main


@pytest.fixture
def matrix(pytester):
    pytester.makepyfile(
        test_it="""
        import pytest
        @pytest.mark.requires_chip("M1*")
        def test_old(): pass
        @pytest.mark.requires_chip("* Ultra")
        def test_large(): pass
        """
    )

    def run(*chips, flags=()):
        for chip in chips:
            pytester.runpytest_subprocess(f"--mlx-simulate={chip}", f"--mlx-json={chip}.json", *flags)
        return [f"{chip}.json" for chip in chips]

    return run


@pytest.mark.parametrize("flags", [(), ("-n2",)])
def test_a_test_that_every_runner_skipped_is_named(matrix, capsys, flags):
    files = matrix("M1", "M3Max", flags=flags)
    capsys.readouterr()
    assert main(["coverage", *files]) == 1
    output = capsys.readouterr().out
    assert "M1.json: 1 ran, 1 skipped on simulated M1" in output
    assert output.endswith(
        "Skipped by every runner (1 of 2 with a hardware marker):\n  test_it.py::test_large\n"
    )


def test_one_runner_is_enough_for_a_test(matrix, capsys):
    assert main(["coverage", *matrix("M1", "M2Ultra")]) == 0
    assert "ran on some runner (2 in all)" in capsys.readouterr().out


def test_an_unreadable_runner_is_an_error_and_not_a_verdict(matrix, capsys):
    assert main(["coverage", *matrix("M1"), "lost.json"]) == 2
    assert "lost.json: cannot be read" in capsys.readouterr().err

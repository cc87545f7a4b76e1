"""mlx_skipif and mlx_xfail, and the markers whose names a project may have taken."""

import pytest

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.chips import builtin_chips
from pytest_mlx.selection.requirements import shortfall

skipif = pytest.mark.mlx_skipif
GUEST = HardwareInfo(
    "M1", 7, 68, None, backend="metal", virtual=True, os_version="15.5", mlx_version="0.32.5"
)
BLANK = HardwareInfo("Unknown", None, None, None)
MET = {"chip": "M1*", "backend": "metal", "device": "gpu", "virtual": True, "macos": "<26", "mlx": ">=0.32"}
UNMET = {
    "chip": ">=M2",
    "backend": "cuda",
    "device": "cpu",
    "virtual": False,
    "macos": ">=26",
    "mlx": "<0.32",
}


def applies(marker, hardware=GUEST):
    return shortfall(marker.mark, hardware, builtin_chips(), "auto") is not None


@pytest.mark.parametrize("name", MET)
def test_every_given_condition_must_match_and_an_unknown_fact_matches_none(name):
    assert applies(skipif(**MET))
    assert applies(skipif(**{name: MET[name]}))
    assert not applies(skipif(**MET | {name: UNMET[name]}))
    assert not applies(skipif(**{name: MET[name]}), BLANK)
    assert not applies(skipif(**{name: UNMET[name]}), BLANK)


def test_lists_mean_any_and_booleans_any_version():
    assert applies(skipif(chip=["M3", "M1"], backend=("cuda", "metal"), macos=True, mlx=True))
    assert not applies(skipif(macos=False))
    assert applies(skipif(macos=False, mlx=False), BLANK)


@pytest.mark.parametrize(
    ("marker", "cause"),
    [
        (skipif(reason="why"), "at least one of chip"),
        (skipif(True, reason="why"), "too many positional"),
        (skipif(chips="M1"), "'chips' is not one of"),
        (skipif(chip="M1", strict=True), "'strict' is not one of"),
        (skipif(chip=[]), "chip: .*must be text"),
        (skipif(chip="M9", macos="26"), "macos: .*not a version specifier"),
        (skipif(virtual="no"), "virtual: must be True or False"),
        (pytest.mark.mlx_xfail(device="metal"), "device: 'metal' is not one of gpu, cpu"),
    ],
)
def test_a_malformed_marker_is_an_error_on_any_machine(marker, cause):
    for hardware in (GUEST, BLANK):
        with pytest.raises(ValueError, match=cause):
            applies(marker, hardware)


def test_they_act_in_every_place_and_take_the_options_of_xfail(project):
    project.write("""
        import unittest
        xfail = pytest.mark.mlx_xfail

        @pytest.mark.mlx_skipif(virtual=True, chip="M1*", reason="it stalls")
        class Skipped(unittest.TestCase):
            def test_skipped(self): assert 0

        @xfail(backend="metal")
        class Expected(unittest.TestCase):
            def test_expected(self): assert 0

        @pytest.mark.parametrize("n", [pytest.param(0, marks=xfail(chip="M1")), 1])
        def test_param(n): assert n

        @xfail(chip="M1", run=False)
        def test_not_run(): os._exit(1)

        @xfail(chip="M2")
        def test_elsewhere(): assert 0

        @xfail(chip="M1", strict=True)
        def test_strict(): pass

        @xfail(chip="M1", raises=KeyError)
        def test_other_error(): assert 0
    """)
    flags = ("--mlx-simulate=M1 (Virtual)", "--strict-markers", "-rs")
    result = project.record(*flags)
    result.assert_outcomes(passed=1, skipped=1, xfailed=3, failed=3)
    result.stdout.fnmatch_lines(["SKIPPED*matches chip='M1[*]', virtual=True: it stalls"])
    uncovered = [one.rpartition("::")[2] for one in result.document["requirements"]["skipped"]]
    assert uncovered == ["test_skipped", "test_not_run"]
    project.run(*flags, "--mlx-fail-on=skip").assert_outcomes(passed=1, errors=1, xfailed=3, failed=3)


def test_the_device_is_the_one_that_the_test_runs_on(project, hardware):
    project.write("mx.set_default_device(mx.cpu)", "conftest.py")
    project.write("""
        @pytest.mark.requires_device("cpu")
        def test_run(): pass

        @pytest.mark.mlx_skipif(device="cpu")
        def test_case(mlx_device): assert mlx_device == mx.gpu
    """)
    project.run().assert_outcomes(passed=1 + hardware.has_gpu, skipped=1)


@pytest.mark.parametrize("place", ["ini", "conftest.py", "deep/conftest.py"])
def test_a_marker_that_the_project_registers_stays_its_own(project, place):
    line = "requires_mlx(why): ours"
    if place == "ini":
        project.pytester.makeini(f"[pytest]\nmarkers = {line}")
    else:
        project.write(f"def pytest_configure(config): config.addinivalue_line('markers', {line!r})", place)
    source = """
        @pytest.mark.requires_mlx("for the model")
        def test_own(): pass

        @pytest.mark.requires_macos("<1")
        def test_ours(): assert 0
    """
    project.write(source, "deep/test_it.py")
    project.run("--strict-markers").assert_outcomes(passed=1, skipped=1)

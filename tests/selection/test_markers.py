"""The markers in real pytest runs."""

import pytest

EVERY_PLACE = """
    import unittest
    import pytest

    @pytest.fixture(scope="session")
    def costly():
        raise AssertionError("set up")

    @pytest.mark.requires_chip("M3 Max")
    def test_function(costly): pass

    @pytest.mark.requires_chip("M3 Max")
    class TestClass:
        @pytest.mark.requires_chip("M1")
        def test_stacked(self, costly): pass

    @pytest.mark.requires_bare_metal
    class Case(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            raise AssertionError("set up")

        def test_method(self): pass

    @pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.requires_bandwidth(400))])
    def test_param(size): pass

    @pytest.mark.requires_chip("M1")
    @pytest.mark.requires_backend("metal")
    def test_met(): pass
"""
GUEST = "--mlx-simulate=M1 (Virtual)"


@pytest.mark.parametrize("flags", [(), ("-n2",), ("-p", "no:benchmark")])
def test_markers_skip_in_every_place_before_any_fixture(pytester, flags):
    pytester.makepyfile(
        test_places=EVERY_PLACE,
        test_module="import pytest\npytestmark = pytest.mark.requires_gpu_cores(40)\ndef test_it(): assert 0",
    )
    result = pytester.runpytest_subprocess(GUEST, "--strict-markers", "-rs", *flags)
    result.assert_outcomes(passed=2, skipped=5)
    result.stdout.fnmatch_lines(["SKIPPED [[]1] test_places.py:8: needs M3 Max; this is M1 (virtual)"])


def test_a_marker_added_by_a_hook_counts(pytester):
    pytester.makeconftest("""
        import pytest
        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(items):
            items[0].add_marker(pytest.mark.requires_chip("M99"))
    """)
    pytester.makepyfile("def test_a(): assert 0\ndef test_b(): pass")
    pytester.runpytest().assert_outcomes(passed=1, skipped=1)


@pytest.mark.parametrize("other", ["skip", "xfail", "requires_chip('M2')"])
def test_nothing_hides_a_malformed_marker(pytester, other):
    pytester.makepyfile(
        test_it=f"""
        import pytest
        @pytest.mark.requires_chip("M3 Maxx")
        @pytest.mark.{other}
        def test_it(): pass
        """
    )
    result = pytester.runpytest(GUEST)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(['test_it.py:2: requires_chip: *did you mean "M3 Max"?'])


@pytest.mark.parametrize("flags", [(), ("-n2",)])
def test_fail_on_skip_fails_hardware_skips_only(pytester, flags):
    pytester.makepyfile("""
        import pytest
        pytestmark = pytest.mark.requires_chip()

        @pytest.mark.xfail
        @pytest.mark.requires_chip("M2")
        def test_hardware(): pass

        @pytest.mark.skip(reason="broken")
        @pytest.mark.requires_chip("M2")
        def test_switched_off(): pass

        def test_own_skip(): pytest.skip("no network")
    """)
    result = pytester.runpytest_subprocess(GUEST, "--mlx-fail-on=skip", *flags)
    result.assert_outcomes(errors=1, skipped=2)
    result.stdout.fnmatch_lines(["needs M2; this is M1 (virtual) (--mlx-fail-on=skip)"])
    assert result.ret == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize("flags", [(), ("-n2",)])
def test_the_log_lists_what_ran_and_what_was_skipped(pytester, flags):
    pytester.makeconftest("""
        from pytest_mlx.selection.hooks import requirements_log
        def pytest_terminal_summary(terminalreporter, config):
            log = requirements_log(config)
            for ids in (log.ran, log.skipped):
                terminalreporter.write_line(" ".join(one.partition("::test_")[2] for one in ids))
    """)
    pytester.makepyfile("""
        import pytest
        met = pytest.mark.requires_chip("M1")
        def test_plain(): pass
        @met
        def test_passes(): pass
        @met
        @pytest.mark.xfail
        def test_fails(): assert 0
        @met
        def test_gives_up(): pytest.skip()
        @pytest.mark.requires_chip("M2")
        def test_unmet(): pass
    """)
    result = pytester.runpytest_subprocess(GUEST, *flags)
    result.stdout.fnmatch_lines(["fails passes", "gives_up unmet"], consecutive=True)


def test_markers_and_hardware_work_when_mlx_crashes(pytester):
    pytester.mkpydir("mlx").joinpath("__init__.py").write_text("import os; os.kill(os.getpid(), 9)")
    pytester.makepyfile("""
        import pytest
        @pytest.mark.requires_backend("cpu", "gpu")
        def test_marker(): pass
        def test_device(mlx_device): pass
        def test_hardware(hardware):
            assert hardware.total_memory_gb and hardware.backend is None
    """)
    result = pytester.runpytest_subprocess("-rs", "--mlx-device=cpu")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["*backend; MLX crashed while loading*", "*MLX crashed*pip install*"])
    pytester.runpytest_subprocess("--mlx-device=cpu", "--mlx-fail-on=skip").assert_outcomes(
        passed=1, errors=2
    )

"""--mlx-isolate and --mlx-tf32."""

import pytest

LEAKY = """
    import random
    import numpy as np

    def settings():
        limits = [setter(2**40) for setter in (mx.set_cache_limit, mx.set_memory_limit)]
        mx.set_cache_limit(limits[0]), mx.set_memory_limit(limits[1])
        return limits, mx.default_device(), mx.default_stream(mx.cpu)

    def draw():
        return mx.random.uniform().item(), np.random.rand(), random.random()

    seen = []

    @pytest.fixture(scope="module")
    def shared():
        mx.set_memory_limit(2**34)
        return draw()

    @pytest.mark.parametrize("turn", range(3))
    def test_it(shared, turn):
        seen.append((settings(), draw()))
        print("\\ndrawn", shared, seen[-1][1])
        mx.set_memory_limit(2**33 + turn)
        mx.set_default_stream(mx.new_stream(mx.cpu))
        mx.set_default_device(mx.Device(mx.cpu, 0))
        mx.set_cache_limit(turn)
        assert seen[-1][0][0][1] == 2**34
        assert seen[-1] == seen[0]
        assert not set(shared) & set(seen[-1][1])
"""


def test_isolated_tests_start_alike_in_any_order_and_wider_fixtures_keep_their_settings(project):
    project.write(LEAKY)
    project.run().assert_outcomes(passed=1, failed=2)
    together, alone = project.run("--mlx-isolate", "-s"), project.run("-o", "mlx_isolate=true", "-sk", "2")
    together.assert_outcomes(passed=3)
    alone.assert_outcomes(passed=1)
    assert len({line for line in together.outlines + alone.outlines if line.startswith("drawn")}) == 1


def test_each_wider_fixture_draws_its_own_numbers_whichever_test_asks_first(project):
    project.write("""
        @pytest.fixture(scope="module")
        def queries():
            return mx.random.uniform().item()

        @pytest.fixture(scope="module", params="ab")
        def keys():
            return mx.random.uniform().item()

        def test_first(queries):
            pass

        def test_second(queries, keys):
            print("\\ndrawn", queries, keys, mx.random.uniform().item())
    """)
    together, alone = (
        [line for line in project.run("--mlx-isolate", "-sk", tests).outlines if line.startswith("drawn")]
        for tests in ("first or second", "second")
    )
    assert together == alone
    assert len({number for line in together for number in line.split()[1:]}) == 4


def test_isolation_needs_no_mlx(project, broken_mlx):
    project.pytester.makepyfile(
        "import random\ndef test_it(): assert random.random() == random.Random(0).random()"
    )
    project.run("--mlx-isolate").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("flags", "wanted"), [(["--mlx-tf32=off"], "0"), (["-o", "mlx_tf32= ON"], "1"), ([], "7")]
)
def test_tf32_is_set_before_conftest_is_loaded(project, monkeypatch, flags, wanted):
    monkeypatch.setenv("MLX_ENABLE_TF32", "7")
    project.write(f"assert os.environ['MLX_ENABLE_TF32'] == {wanted!r}", "conftest.py")
    project.write("def test_it(): pass")
    project.run(*flags).assert_outcomes(passed=1)


def test_tf32_off_overrides_the_project_and_gives_exact_products(project):
    project.write("""
        os.environ["MLX_ENABLE_TF32"] = "1"

        def test_it():
            assert os.environ["MLX_ENABLE_TF32"] == "0"
            a = mx.random.normal((512, 512))
            assert mx.array_equal(a @ mx.eye(512), a)
    """)
    project.run("--mlx-tf32=off").assert_outcomes(passed=1)


def test_a_bad_tf32_value_is_refused(project):
    project.run("--mlx-tf32=maybe").stderr.fnmatch_lines(["ERROR: --mlx-tf32: 'maybe' is not one of on, off"])


def test_a_benchmark_has_the_same_data_and_memory_under_any_selection_unless_it_seeds_its_own(project):
    project.write("""
        import random
        import numpy as np

        IMPORTED = random.randint(1, 999)

        @pytest.fixture(scope="module")
        def shared():
            return {"unread": mx.array([0.0] * random.randint(2**16, 2**17)), "table": mx.zeros(0)}

        def look_up(shared, length):
            if length > len(shared["table"]):
                shared["table"] = mx.ones(length + 1)
            return shared["table"][:length] * 2

        def test_plain(shared):
            mx.eval(look_up(shared, 2**20), mx.random.uniform(), random.random())

        def test_it(mlx_benchmark, shared):
            length = IMPORTED + np.random.randint(999) + mx.random.randint(0, 999).item()
            mlx_benchmark(look_up, shared, length)

        @pytest.fixture(scope="class")
        def seeded():
            random.seed(7), np.random.seed(7), mx.random.seed(7)

        def test_own_seed(mlx_benchmark, seeded):
            drawn = random.random(), np.random.rand(), mx.random.uniform().item()
            random.seed(7), np.random.seed(7), mx.random.seed(7)
            assert drawn == (random.random(), np.random.rand(), mx.random.uniform().item())
            mlx_benchmark(mx.ones, 2)
    """)
    project.write(
        """
        from pytest_mlx.measure import timing

        def printing(workload, measure=timing.measure_memory):
            print("\\ntotal", (memory := measure(workload)).total_bytes)
            return memory

        timing.measure_memory = printing
        """,
        "conftest.py",
    )
    together, alone = (project.bench("--mlx-count-only", "-sk", tests) for tests in ("test", "not plain"))
    together.assert_outcomes(passed=3)
    assert together.results["test_it"]["work"] == alone.results["test_it"]["work"]
    totals = [int(run.stdout.str().split("\ntotal ")[1].split()[0]) for run in (together, alone)]
    assert 2**18 < totals[0] == pytest.approx(totals[1], abs=2**16)


def test_frozen_time_neither_stops_the_clock_nor_warns(project):
    project.write("""
        from freezegun import freeze_time

        @freeze_time("2031-03-04")
        def test_it(mlx_benchmark):
            mlx_benchmark(mx.ones, 8)
    """)
    run = project.bench()
    assert run.results["test_it"]["seconds"] > 1e-9  # the least that is ever recorded
    run.stdout.no_fnmatch_line("*--benchmark-timer*")

"""Running benchmarks: the fixture, the built-in suite, and the record of a run."""

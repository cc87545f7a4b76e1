"""The built-in benchmarks that --mlx-bench adds to a run."""

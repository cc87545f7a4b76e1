"""Hardware-aware tests and trustworthy benchmarks for MLX."""

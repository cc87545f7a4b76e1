"""Hardware-aware tests and trustworthy benchmarks for MLX.

PYTEST_DONT_REWRITE: a program may import this package before it starts pytest.
"""

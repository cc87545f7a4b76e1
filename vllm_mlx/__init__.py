"""Hardware detection, measuring and a vLLM platform for MLX.

PYTEST_DONT_REWRITE: a program may import this package before it starts pytest.
"""

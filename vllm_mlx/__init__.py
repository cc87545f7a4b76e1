"""A vLLM platform for MLX, and in `optimizations` the stable front of hardware detection and measuring.

PYTEST_DONT_REWRITE: a program may import this package before it starts pytest.
"""

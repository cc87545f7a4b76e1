"""Hardware detection, measuring and a vLLM platform for MLX."""

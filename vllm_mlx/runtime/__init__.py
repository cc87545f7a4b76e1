"""Serving mlx-lm's models in batches, in plain MLX. Internal: nothing here imports vLLM or torch."""

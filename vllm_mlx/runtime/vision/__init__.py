"""mlx-vlm's models on the block pool, with an adapter for each family."""

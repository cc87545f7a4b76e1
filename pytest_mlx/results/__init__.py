"""Records, their files and the history. Nothing here imports pytest or MLX."""

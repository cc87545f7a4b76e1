"""Counting the work in MLX's lazy graph. docs/counting-work.md describes the method."""

"""Making mlx-lm's models give the tokens of transformers', or refusing a checkpoint.

`python -m benchmarks.peers.config_sweep` finds what belongs here.
"""

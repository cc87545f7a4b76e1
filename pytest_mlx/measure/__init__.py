"""Timing MLX code: forcing lazy results, the timing loop, and the bandwidth and compute kernels."""

"""Two versions of a project, measured in turns: --mlx-against and bisect."""

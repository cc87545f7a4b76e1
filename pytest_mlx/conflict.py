"""Another project on PyPI, vllm-mlx, installs a package of the same name as our vllm_mlx."""

import functools
import importlib.metadata


@functools.cache
def refuse_conflict() -> None:
    """Raise ValueError if both are installed, since one has then overwritten files of the other."""
    try:
        version = importlib.metadata.version("vllm-mlx")
    except importlib.metadata.PackageNotFoundError:
        return
    raise ValueError(
        f"pytest-mlx cannot share an environment with vllm-mlx {version}: both install a package named "
        "vllm_mlx. Use separate environments, or uninstall vllm-mlx and then reinstall pytest-mlx."
    )

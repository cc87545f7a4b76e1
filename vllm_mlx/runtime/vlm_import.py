"""Importing mlx-vlm, which only the `vision` extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from vllm_mlx.runtime.loading import UnsupportedModelError


def require_mlx_vlm(purpose: str, otherwise: str = "") -> None:
    if find_spec("mlx_vlm") is None:
        raise UnsupportedModelError(
            f"{purpose} needs mlx-vlm: install pytest-mlx with its 'vision' extra.{otherwise}"
        )


@contextmanager
def keeping_auto_processor() -> Iterator[None]:
    """As they are imported, mlx-vlm's models put their own processors in place of transformers'."""
    from transformers import AutoProcessor

    stock = vars(AutoProcessor)["from_pretrained"]
    try:
        yield
    finally:
        AutoProcessor.from_pretrained = stock

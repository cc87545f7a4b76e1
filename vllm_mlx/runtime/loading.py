"""Loading a checkpoint as an mlx-lm module."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.quantized import quantize
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes, load_model

QUANTIZATION_GROUP = 64


class UnsupportedModelError(ValueError):
    """The model cannot be served; the message says why."""


def load_weights(
    folder: Path,
    dtype: mx.Dtype,
    *,
    bits: int | None = None,
    config: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
    classes: Callable[..., tuple[type, type]] = _get_classes,
) -> Any:
    """The checkpoint as a lazy module, so that it can be sharded before anything is read.

    A `config` takes the place of the folder's config.json. With `bits`, a quantized checkpoint must have that
    width and any other is quantized to it.
    """
    with explaining("mlx-lm", folder):
        module, config = _load(folder, config, trust_remote_code=trust_remote_code, get_model_classes=classes)
    cast_weights(module, dtype)
    quantize_to(bits, module, config, folder)
    return module


@contextmanager
def explaining(library: str, folder: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (AssertionError, LookupError, TypeError, ValueError, FileNotFoundError) as error:
        raise UnsupportedModelError(f"{library} cannot load {folder}: {error}{advice}") from error


def quantize_to(bits: int | None, module: Any, config: dict[str, Any], folder: Path) -> None:
    stored_bits = (config.get("quantization") or {}).get("bits")
    if bits is not None and stored_bits is None:
        _quantize(module, bits)
    elif bits not in (None, stored_bits):
        raise UnsupportedModelError(
            f"{folder} holds {stored_bits}-bit weights, but --quantization asks for {bits}. Leave it out."
        )


def _load(folder: Path, config: dict[str, Any] | None, **options: Any) -> Any:
    if config is None:
        return load_model(folder, lazy=True, **options)
    # mlx-lm only adds to the config.json that it finds, so show it the checkpoint with an empty one.
    with with_config(folder, "{}") as view:
        return load_model(view, lazy=True, model_config=config, **options)


@contextmanager
def with_config(folder: Path, text: str) -> Iterator[Path]:
    """A view of the checkpoint with another config.json."""
    with tempfile.TemporaryDirectory() as name:
        view = Path(name)
        (view / "config.json").write_text(text)
        for path in folder.resolve().iterdir():
            if path.name != "config.json":
                (view / path.name).symlink_to(path)
        yield view


def cast_weights(module: Any, dtype: mx.Dtype) -> None:
    # Some models name parameters, such as router biases, that must keep their precision.
    may_cast = getattr(module, "cast_predicate", lambda _: True)
    module.load_weights(
        [
            (name, value.astype(dtype))
            for name, value in parameters(module).items()
            # NVFP4's kernels take a tensor's scale in float32 only.
            if mx.issubdtype(value.dtype, mx.floating) and may_cast(name) and "global_scale" not in name
        ],
        strict=False,
    )


def _quantize(module: Any, bits: int) -> None:
    model_choice = getattr(module, "quant_predicate", None) or (lambda *_: True)

    def choose(name: str, layer: Any) -> Any:
        fits = hasattr(layer, "to_quantized") and layer.weight.shape[-1] % QUANTIZATION_GROUP == 0
        return fits and model_choice(name, layer)

    quantize(module, QUANTIZATION_GROUP, bits, class_predicate=choose)


def family(module: Any) -> str:
    return type(module).__module__.rpartition(".")[2]


def parameters(module: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(module.parameters()))

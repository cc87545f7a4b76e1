"""vLLM's view of MLX as a device.

vLLM imports this module while it is itself half imported, so the rest of vLLM, and MLX, are imported late.
"""

import os
import random
from argparse import ArgumentParser
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import torch
import vllm.version
from vllm.logger import init_logger
from vllm.platforms.interface import Platform, PlatformEnum

from pytest_mlx.hardware import detect_hardware, detect_host
from pytest_mlx.hardware.info import GIB, UNKNOWN_CHIP

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM sets up handlers only under its own name.
logger = init_logger(f"vllm.{__name__}")

VLLM_SERIES = ("0.35", "0.36")
RECURRENT_FAMILIES = ("mamba", "rwkv", "retnet")


def _get_apple_chip_name() -> str:
    """The processor's brand string, such as "Apple M3 Max"."""
    return detect_host().processor or UNKNOWN_CHIP


def _get_unified_memory_size() -> int:
    total_gb = detect_host().total_memory_gb
    if total_gb is None:
        raise RuntimeError("The size of this machine's memory could not be read.")
    return round(total_gb * GIB)


def _is_mlx_available() -> bool:
    return detect_hardware().backend is not None


def _is_apple_silicon() -> bool:
    return detect_host().apple_silicon


def _check_installation() -> None:
    version = vllm.version.__version__
    if ".".join(version.split(".")[:2]) not in VLLM_SERIES:
        raise RuntimeError(
            f"The MLX platform needs vLLM {' or '.join(VLLM_SERIES)}, and this is {version}. "
            "Install one of those, or set VLLM_PLUGINS= to run vLLM without MLX."
        )
    if not _is_mlx_available():
        raise RuntimeError(
            f"The MLX platform is selected, but MLX does not start: {detect_hardware().mlx_error}"
        )
    if find_spec("mlx_lm") is None:
        raise RuntimeError("The MLX platform needs mlx-lm: install pytest-mlx with its 'vllm' extra.")


class MLXPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "mlx"
    device_type = "mlx"
    dispatch_key = "CPU"
    ray_device_key = ""
    device_control_env_var = "MLX_VISIBLE_DEVICES"
    simple_compile_backend = "eager"
    dist_backend = "gloo"
    supported_quantization = ["mlx-4bit", "mlx-8bit"]  # noqa: RUF012
    additional_env_vars: list[str] = []  # noqa: RUF012
    _global_graph_pool = None

    def __repr__(self) -> str:
        return f"<MLXPlatform device={self.device_name}>"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # Every MLX back end computes in bfloat16, in software where the chip cannot.
        return [torch.bfloat16, torch.float16, torch.float32]

    def is_mlx(self) -> bool:
        return True

    def uses_host_device_handling(self) -> bool:
        # Otherwise vLLM asks torch for an "mlx" device.
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def device_count(cls) -> int:
        return 1

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        hardware = detect_hardware()
        return (
            hardware.device_name
            if hardware.backend == "cuda" and hardware.device_name
            else _get_apple_chip_name()
        )

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        hardware = detect_hardware()
        if hardware.backend == "cuda" and hardware.gpu_memory_gb:
            return round(hardware.gpu_memory_gb * GIB)
        return _get_unified_memory_size()

    @classmethod
    def get_device_uuid(cls, device_id: int = 0) -> str:
        return f"mlx-{device_id}"

    @classmethod
    def get_current_memory_usage(cls, device: torch.types.Device | None = None) -> float:
        """This process's resident bytes, plus MLX's arrays if they are on a GPU."""
        import mlx.core as mx

        on_gpu = mx.get_active_memory() if mx.default_device() == mx.gpu else 0
        return float(psutil.Process().memory_info().rss + on_gpu)

    @classmethod
    def inference_mode(cls) -> torch.no_grad:
        return torch.no_grad()

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """MLX has one default device."""

    @classmethod
    def import_kernels(cls) -> None:
        """MLX brings its own."""

    @classmethod
    def seed_everything(cls, seed: int | None = None) -> None:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            cls.manual_seed_all(seed)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        import mlx.core as mx

        mx.random.seed(seed)

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        _check_installation()
        from vllm_mlx.serving import exposure, model_config, pooling, quantization, wiring

        quantization.register()
        wiring.register()
        model_config.register_parser()
        pooling.register_step_size()
        if parser is not None:
            exposure.secure(parser)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        _check_installation()
        from vllm.config import CompilationMode, CUDAGraphMode

        from vllm_mlx.runtime.layout import BLOCK_SIZE
        from vllm_mlx.serving import admission, frontend, images, pooling, scheduler
        from vllm_mlx.serving.fidelity.lengths import limit_length
        from vllm_mlx.serving.refusals import refuse_unsupported_config

        compilation, parallel = vllm_config.compilation_config, vllm_config.parallel_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.cudagraph_capture_sizes = []
        if parallel.worker_cls == "auto":
            model = vllm_config.model_config
            embeds = model and model.runner_type == "pooling"
            parallel.worker_cls = pooling.worker_class(model) if embeds else "vllm_mlx.worker.MLXWorker"
        if parallel.enable_dbo:
            logger.warning("Dual-batch overlap is not supported on MLX, and is switched off.")
            parallel.enable_dbo = False
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = BLOCK_SIZE
        refuse_unsupported_config(vllm_config)
        if vllm_config.model_config:
            images.configure(vllm_config)
            limit_length(vllm_config.model_config)
            admission.install()
            frontend.install(vllm_config)
            scheduler.install(vllm_config)
        # A forked child hangs once its parent has run an MLX operation.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        if parallel.nnodes == 1:
            # The address that vLLM would find for itself may be a VPN's, where its processes never meet.
            os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm_mlx.serving.refusals import refuse_unsupported_request

        refuse_unsupported_request(processed_inputs, params)

    @classmethod
    def verify_quantization(cls, quant: str | None) -> None:
        from vllm_mlx.serving.quantization import AS_STORED

        if quant and quant not in (*cls.supported_quantization, AS_STORED):
            raise ValueError(
                f"{quant} quantization is not supported on MLX. Use a checkpoint made by mlx_lm.convert, "
                f"or an unquantized one with --quantization {' or '.join(cls.supported_quantization)}."
            )

    @classmethod
    def verify_model_arch(cls, model_arch: str) -> None:
        if model_arch != "Mamba2ForCausalLM" and any(
            name in model_arch.lower() for name in RECURRENT_FAMILIES
        ):
            logger.warning("%s keeps recurrent state, which may not be supported on MLX.", model_arch)

    @classmethod
    def get_punica_wrapper(cls) -> str:
        raise NotImplementedError("The MLX worker applies LoRA adapters itself, with no torch kernels.")

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: object = None, *description: object, **named_description: object
    ) -> str:
        """There is one back end, so either form of vLLM's description of a layer is taken and not needed."""
        return "vllm_mlx.attention.MLXAttentionBackend"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: "VllmConfig") -> str:
        return "vllm_mlx.serving.kv_cache.LayoutBuilder"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_mlx.distributed.MLXCommunicator"

import logging
import random

import mlx.core as mx
import numpy as np
import pytest
import torch
from vllm import EngineArgs
from vllm.config import CacheConfig, CompilationMode, CUDAGraphMode, ParallelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.platforms.interface import Platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backend import AttentionBackend

from tests.runtime import families
from vllm_mlx import vllm_platform
from vllm_mlx.distributed import MLXCommunicator
from vllm_mlx.runtime.layout import Layout
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.pool import BlockPool
from vllm_mlx.serving.dtypes import to_mlx_dtype
from vllm_mlx.vllm_platform import MLXPlatform
from vllm_mlx.worker import MLXWorker


@pytest.fixture
def warnings(caplog):
    # vLLM's loggers do not propagate.
    vllm_platform.logger.addHandler(caplog.handler)
    yield lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    vllm_platform.logger.removeHandler(caplog.handler)


def test_vllm_runs_on_it():
    assert isinstance(current_platform, MLXPlatform)
    assert isinstance(current_platform, Platform)


def test_every_quantization_that_it_lists_shrinks_the_weights(start):
    """Starting an engine registers methods with vLLM, which must not lengthen the list."""

    def weight_bytes(method):
        return start("llama", quantization=method).collective_rpc(lambda worker: worker._model.weight_bytes)[
            0
        ]

    plain = weight_bytes(None)
    four, eight = map(weight_bytes, MLXPlatform.supported_quantization)
    assert four < eight < plain / 3


def test_vllm_sets_up_a_host_device_and_no_torch_compiler():
    config = VllmConfig()
    assert config.device_config.device_type == MLXPlatform.device_type
    assert config.compilation_config.mode == CompilationMode.NONE
    assert current_platform.is_mlx()
    assert current_platform.is_out_of_tree()
    # vLLM hands these names to torch.
    assert torch.distributed.is_backend_available(MLXPlatform.dist_backend)
    assert torch.compile(abs, backend=MLXPlatform.simple_compile_backend)(torch.tensor(-1)) == 1
    assert hasattr(torch.DispatchKey, MLXPlatform.dispatch_key)


def test_every_supported_type_computes():
    for dtype in current_platform.supported_dtypes:
        ones = mx.ones((4, 4), to_mlx_dtype(dtype))
        assert (ones @ ones).sum().item() == 64


@pytest.mark.requires_backend("cpu", "metal")
def test_the_device_is_this_machine(hardware):
    assert MLXPlatform.get_device_name() == vllm_platform._get_apple_chip_name() == hardware.processor
    assert MLXPlatform.get_device_total_memory(device_id=0) == vllm_platform._get_unified_memory_size()
    assert MLXPlatform.get_device_total_memory() / 2**30 == pytest.approx(hardware.total_memory_gb)
    assert MLXPlatform.get_device_uuid(0) != MLXPlatform.get_device_uuid(1)
    assert vllm_platform._is_mlx_available()
    assert vllm_platform._is_apple_silicon() == hardware.apple_silicon


def test_memory_usage_includes_mlx():
    before = MLXPlatform.get_current_memory_usage()
    array = mx.ones(2**27)
    mx.eval(array)
    after = MLXPlatform.get_current_memory_usage(device=None)
    assert isinstance(after, float)
    assert after - before > array.nbytes / 2


def test_inference_mode():
    with MLXPlatform.inference_mode():
        assert not torch.is_grad_enabled()
        assert not torch.is_inference_mode_enabled()


def test_seeding():
    def draws(seed, seeder=MLXPlatform.seed_everything):
        seeder(seed)
        return np.array([random.random(), np.random.rand(), torch.rand(1).item(), mx.random.uniform().item()])

    assert (draws(1) == draws(1)).all()
    assert (draws(1) != draws(2)).all()
    assert (draws(None) != draws(None)).all()
    assert draws(1)[-1] == draws(1, MLXPlatform.manual_seed_all)[-1]


def test_config_defaults():
    config = VllmConfig()
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
    assert resolve_obj_by_qualname(config.parallel_config.worker_cls) is MLXWorker
    assert config.cache_config.block_size == Layout(prepare(families.module("llama")).layers).block_size


def test_config_keeps_the_users_choices():
    config = VllmConfig(
        cache_config=CacheConfig(block_size=64), parallel_config=ParallelConfig(worker_cls="a.B")
    )
    assert (config.cache_config.block_size, config.parallel_config.worker_cls) == (64, "a.B")


def test_dual_batch_overlap_is_switched_off(warnings):
    config = VllmConfig(parallel_config=ParallelConfig(enable_dbo=True))
    assert not config.parallel_config.enable_dbo
    assert "Dual-batch overlap" in warnings()[0]


def test_another_vllm_version_is_refused(monkeypatch):
    monkeypatch.setattr("vllm.version.__version__", "0.37.0")
    with pytest.raises(RuntimeError, match=r"needs vLLM 0\.35 or 0\.36, and this is 0\.37\.0"):
        MLXPlatform.pre_register_and_update()


def test_the_command_line_takes_our_cache_type():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    assert parser.parse_args(["--kv-cache-dtype", "mlx-8bit"]).kv_cache_dtype == "mlx-8bit"


def test_quantization_names():
    for name in ("mlx-4bit", "mlx-8bit", None, ""):
        MLXPlatform.verify_quantization(name)
    with pytest.raises(ValueError, match="awq quantization is not supported"):
        MLXPlatform.verify_quantization("awq")


def test_recurrent_architectures_warn(warnings):
    MLXPlatform.verify_model_arch("LlamaForCausalLM")
    MLXPlatform.verify_model_arch("Mamba2ForCausalLM")  # served
    assert not warnings()
    for name in ("MambaForCausalLM", "RWKV7", "retnet"):
        MLXPlatform.verify_model_arch(name)
        assert name in warnings()[-1]


def test_no_torch_kernels_for_lora():
    with pytest.raises(NotImplementedError, match="LoRA"):
        MLXPlatform.get_punica_wrapper()


def test_the_attention_backend_describes_the_pool():
    name = MLXPlatform.get_attn_backend_cls(None, attn_selector_config=None, num_heads=4)
    older = MLXPlatform.get_attn_backend_cls(None, 64, torch.float16, "auto", 16, False, False, False)
    assert name == older
    backend = resolve_obj_by_qualname(name)
    assert isinstance(backend(), AttentionBackend)
    layers = prepare(families.module("deepseek-latent")).layers
    described = sum(backend.layer_config(layer, 16).spec.page_size_bytes for layer in layers)
    assert 5 * described == BlockPool(Layout(layers, 16), 5).nbytes


def test_the_communicator():
    assert resolve_obj_by_qualname(MLXPlatform.get_device_communicator_cls()) is MLXCommunicator

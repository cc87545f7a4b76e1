"""The pool's layout as vLLM's KV cache groups."""

from collections import defaultdict
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig, MambaSpec

from vllm_mlx.attention import MLXAttentionBackend
from vllm_mlx.runtime.layers import Layer, StateShape
from vllm_mlx.runtime.layout import Group, Layout
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.serving.dtypes import to_torch_dtype


def plan_layout(config: VllmConfig, model: ServedModel) -> Layout:
    cache = config.cache_config
    block_size = cache.block_size if cache.user_specified_block_size else None
    layout = Layout(model.layers, block_size, not config.scheduler_config.disable_hybrid_kv_cache_manager)
    # A hit that ends inside a block would have vLLM ask for a copy of that block.
    if cache.prefix_match_unit not in (None, layout.block_size):
        raise ValueError(
            f"Not supported on MLX: a --prefix-match-unit other than the block size, {layout.block_size}."
        )
    return layout


def layer_configs(layout: Layout) -> dict[str, KVCacheLayerConfig]:
    """Each layer's name says which group it is in."""
    return {
        f"groups.{number}.layers.{index}": _layer_config(layout.layers[index], group, layout.block_size)
        for number, group in enumerate(layout.groups)
        for index in group.layers
    }


def charged_bytes(layout: Layout, blocks: int) -> int:
    """The memory in which vLLM finds so many blocks. It counts the widest group, and none of our padding."""
    return blocks * max(int(group.page_size_bytes) for group in _groups(layer_configs(layout)))


def _layer_config(layer: Layer, group: Group, block_size: int) -> KVCacheLayerConfig:
    if not isinstance(layer, StateShape):
        return MLXAttentionBackend.layer_config(replace(layer, window=group.window), block_size)
    spec = MambaSpec(
        block_size=block_size,
        shapes=tuple(array.shape for array in layer.arrays),
        dtypes=tuple(to_torch_dtype(array.dtype) for array in layer.arrays),
    )
    # Also when prefix caching is off: the block table then still has an entry for each block of tokens.
    return MambaManager.layer_config(spec, enable_prefix_caching=True)


def _groups(configs: dict[str, KVCacheLayerConfig]) -> list[KVCacheGroup]:
    members: defaultdict[int, dict[str, KVCacheLayerConfig]] = defaultdict(dict)
    for name, config in configs.items():
        members[int(name.split(".")[1])][name] = config
    return [KVCacheGroup.from_layers(members[number]) for number in sorted(members)]


class LayoutBuilder(DefaultKVCacheConfigBuilder):
    """Keeps the groups that the worker made, in their order."""

    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[KVCacheGroup]:
        cache = vllm_config.cache_config
        recurrent = any(isinstance(config.spec, MambaSpec) for config in layer_configs.values())
        if not recurrent and cache.prefix_cache_retention_interval == 0:
            # By default vLLM keeps a window only at a prompt's end, so that a shared beginning would miss.
            cache.prefix_cache_retention_interval = None
        return _groups(layer_configs)

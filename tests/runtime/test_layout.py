import mlx.core as mx
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_mlx.runtime.layers import LayerShape, StateArray, StateShape
from vllm_mlx.runtime.layout import Layout

DTYPES = st.sampled_from([mx.bfloat16, mx.float32])
SIZES = st.sampled_from([8, 24, 64])
ATTENTION = st.builds(LayerShape, st.integers(1, 4), SIZES, SIZES, DTYPES, st.sampled_from([None, 32, 128]))
ARRAYS = st.builds(StateArray, st.tuples(st.integers(1, 9), st.integers(1, 999)), DTYPES)
STATE = st.builds(StateShape, st.tuples(ARRAYS, ARRAYS))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(ATTENTION | STATE, min_size=1, max_size=12), st.sampled_from([None, 16, 24]))
def test_the_layers_of_a_group_lie_apart_within_a_block(layers, block_size):
    layout = Layout(layers, block_size)
    assert sorted(index for group in layout.groups for index in group.layers) == [*range(len(layers))]
    for number, group in enumerate(layout.groups):
        ends = [0] * len(layout.slab_cells)
        for index in group.layers:
            layer, place = layers[index], layout.places[index]
            size = layer.nbytes if group.recurrent else layer.bytes_per_token * layout.block_size
            assert (place.group, getattr(layer, "window", None)) == (number, group.window)
            assert place.offset * layout.cell_bytes >= ends[place.slab]
            ends[place.slab] = place.offset * layout.cell_bytes + size
            assert ends[place.slab] <= layout.slab_cells[place.slab] * layout.cell_bytes


def test_five_windowed_layers_in_six_keep_little_of_a_long_context():
    layers = [LayerShape(1, 256, 256, mx.bfloat16, window) for window in [*[512] * 5, None] * 4]
    whole = 2**15 * sum(layer.bytes_per_token for layer in layers)
    layout = Layout(layers)
    assert layout.blocks_needed(2**15, in_flight=1) * layout.block_bytes < whole / 5
    kept = Layout(layers, free_windows=False)
    assert kept.blocks_needed(2**15, in_flight=1) * kept.block_bytes == whole


def test_a_large_state_makes_large_blocks_that_attention_fills():
    state = StateShape((StateArray((3, 6144), mx.bfloat16), StateArray((16, 128, 128), mx.float32)))
    attention = LayerShape(2, 256, 256, mx.bfloat16)
    layout = Layout([state, state, state, attention] * 6)
    assert (layout.block_size, len(layout.groups)) == (544, 4)
    assert layout.block_bytes == 6 * 544 * attention.bytes_per_token

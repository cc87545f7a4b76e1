"""When wasted work is cheaper than another pass. It depends on the device, and changes no result."""

import sys
from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class Thresholds:
    padding: int  # the padded tokens in a prefill that cost as much as another pass
    encoder_padding: int  # the padded tokens in an encoder that cost as much as another group of rows
    idle_passes: int  # the passes over finished requests' rows that cost as much as rebuilding the batch
    masked_columns: int  # masked rows are read in multiples of this, so that matrix shapes seldom change


BY_DEVICE = {
    # A CPU pays in full for each padded token and row. A GPU takes about as long for one as for dozens.
    "cpu": Thresholds(padding=0, encoder_padding=0, idle_passes=0, masked_columns=64),
    "metal": Thresholds(padding=32, encoder_padding=128, idle_passes=1, masked_columns=64),
    # Rows are read whole: slicing costs the host more than the columns cost the GPU.
    "cuda": Thresholds(padding=512, encoder_padding=2048, idle_passes=8, masked_columns=sys.maxsize),
}


def device() -> str:
    if mx.default_device() == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def thresholds() -> Thresholds:
    return BY_DEVICE[device()]

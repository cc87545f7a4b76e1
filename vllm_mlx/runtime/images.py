"""The images in a prompt, and which of their features a pass needs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Image:
    """The encoder makes one feature for each of the image's `places` in the prompt."""

    identifier: str  # equal only for images that have the same features
    places: NDArray[np.int64]  # ascending; text may stand between the tiles of one image
    inputs: Mapping[str, Any]  # the processor's tensors; a prefix hit that covers the image needs no pixels

    def within(self, start: int, end: int) -> slice:
        """The features whose places are from `start` up to `end`."""
        return slice(*np.searchsorted(self.places, (start, end)).tolist())


def cut_outside(images: Iterable[Image], start: int, stop: int) -> int:
    """An end for a pass from `start`, near `stop`, that parts no two neighbouring features."""
    for image in images:
        for tile in np.split(image.places, np.flatnonzero(np.diff(image.places) > 1) + 1):
            if tile[0] < stop <= tile[-1]:
                return int(tile[0] if start < tile[0] else tile[-1] + 1)
    return stop

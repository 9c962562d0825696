"""Part of an image, as a language model reads it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Patches(NamedTuple):
    rows: NDArray[np.float32]
    offsets: NDArray[np.int32]
    """Each row's time, y, x and depth, from the slot's position. Most models read only time."""
    causal: bool

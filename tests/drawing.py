"""Most tests start from one seed, and so draw the same arrays. The small ones are drawn once."""

import math
import pickle
from functools import lru_cache, wraps

import numpy as np


def remembered(draw):
    """Caches the array `draw(rng, shape, ...)`. Each call gets a copy, and moves `rng` on."""

    @lru_cache(512)
    def from_state(state, *arguments):
        rng = np.random.default_rng(0)
        rng.bit_generator.state = pickle.loads(state)
        return draw(rng, *arguments), rng.bit_generator.state

    @wraps(draw)
    def again(rng, shape, *arguments):
        shape = np.broadcast_shapes(shape)  # as a tuple
        if math.prod(shape) > 2**19:
            return draw(rng, shape, *arguments)
        state = pickle.dumps(rng.bit_generator.state)
        array, rng.bit_generator.state = from_state(state, shape, *arguments)
        return array.copy()

    return again


@remembered
def normal(rng, shape):
    """Standard normal values in float32."""
    return rng.standard_normal(shape, np.float32)


@remembered
def rounded_normal(rng, shape, size, dtype, largest=math.inf):
    """Normal values of about `size`, clipped and rounded to `dtype`."""
    return (rng.normal(size=shape) * size).clip(-largest, largest).astype(dtype)

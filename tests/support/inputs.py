"""Random input arrays that are the same on every run."""

import numpy as np


def normal(*shape, seed=0, dtype=np.float64):
    """Return an array of standard normal numbers."""
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def normal_float32(*shape, seed=0):
    return normal(*shape, seed=seed, dtype=np.float32)

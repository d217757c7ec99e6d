"""Random numbers from explicit keys. For the same key and dtype, the draws are JAX's where those are unbiased."""

from wengert.random.choices import categorical, choice, permutation
from wengert.random.distributions import bernoulli, exponential, normal, truncated_normal, uniform
from wengert.random.gamma_sampler import gamma
from wengert.random.integers import randint
from wengert.random.keys import fold_in, key, split
from wengert.random.stream import next_key, seed

__all__ = [
    "bernoulli",
    "categorical",
    "choice",
    "exponential",
    "fold_in",
    "gamma",
    "key",
    "next_key",
    "normal",
    "permutation",
    "randint",
    "seed",
    "split",
    "truncated_normal",
    "uniform",
]

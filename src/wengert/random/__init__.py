"""Random numbers from explicit keys, as in JAX.

Each sampler takes a key as its first argument, and the same key always gives the same numbers. Make a key with `key`,
derive more with `split`, or take one from the global stream with `next_key`. For the same key and dtype, the samples
match JAX's up to rounding, except where JAX's are biased.
"""

from wengert.random.choices import categorical, choice, permutation
from wengert.random.distributions import bernoulli, exponential, normal, truncated_normal, uniform
from wengert.random.gamma_sampler import gamma
from wengert.random.integers import randint
from wengert.random.keys import fold_in, key, split
from wengert.random.stream import next_key, seed
from wengert.utils.habit_hooks import explain_missing_names as _explain_missing_names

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

_explain_missing_names(__name__)

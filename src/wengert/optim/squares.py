"""Accumulators of squared gradients that neither overflow nor underflow, for Adam, RMSprop and Adagrad.

The square of a very large or very small gradient does not fit the gradient's dtype, though the square root that these
optimizers divide by does. The accumulator is a *slot*, a tensor that the optimizer keeps for one parameter. Each of its
elements is stored in one of two forms, which the sign tells apart. A positive element is the accumulated square, as in
PyTorch. A negative element is the negated *root*, the square root of the accumulated square.
"""

from wengert.arrays.creation import ones
from wengert.arrays.elementwise import sqrt, where
from wengert.core.dtypes import float_info
from wengert.tensors.tensor import Tensor


def _max_root(slot: Tensor) -> float:
    """Return the largest root that is stored as a square. The smallest such root is the reciprocal of this one."""
    # The square then uses 7/8 of the exponent's range, which leaves room to add squares and to scale them.
    return 2.0 ** (float_info(slot.dtype).maxexp * 7 // 16)


def load_root(slot: Tensor) -> Tensor:
    """Return the square root of the accumulated square."""
    return where(slot < 0, -slot, sqrt(slot))


def store_root(slot: Tensor, root: Tensor) -> Tensor:
    """Set the accumulated square to `root**2`, and return `root`."""
    max_root = _max_root(slot)
    square_fits = (root <= max_root) & (root >= 1 / max_root)
    slot.assign(where(square_fits, root * root, 0 - root))  # `-root` would store a root of 0 as -0.0
    return root


def accumulate_square(slot: Tensor, g: Tensor, decay: float, weight: float) -> Tensor:
    """Set the accumulated square `s` to `decay * s + weight * g**2`, and return the square root of that."""
    # Extreme elements are scaled into range before they are squared. The factors are powers of two, so this is exact.
    # `shrink` brings the largest float, and `grow` the smallest, to where its square is a normal number.
    max_exponent = float_info(slot.dtype).maxexp
    shrink, grow = 2.0 ** -(max_exponent * 5 // 8), 2.0 ** (max_exponent * 3 // 4)
    max_root = _max_root(slot)
    # A positive slot is in range already, so only a stored root or `g` can be extreme.
    magnitude = where(-slot > abs(g), -slot, abs(g))
    is_huge = magnitude > max_root
    is_tiny = (magnitude < 1 / max_root) & (slot <= 0)
    one = ones((), dtype=slot.dtype, device=slot.device)
    scale = where(is_huge, shrink, where(is_tiny, grow, one))
    inverse_scale = where(is_huge, 1 / shrink, where(is_tiny, 1 / grow, one))
    scaled_slot, scaled_g = slot * scale, g * scale
    scaled_square = scaled_slot * where(slot < 0, scaled_slot, scale)  # `s * scale**2`, from either form
    return store_root(slot, sqrt(decay * scaled_square + weight * (scaled_g * scaled_g)) * inverse_scale)


def update_root_mean_square(slot: Tensor, g: Tensor, decay: float | None) -> Tensor:
    """Update a moving average of `g**2`, and return its square root. A `decay` of None means 0."""
    return store_root(slot, abs(g)) if decay is None else accumulate_square(slot, g, decay, 1 - decay)

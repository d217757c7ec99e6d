"""One call of each collective, for the tests of `pmap`."""

import pytest

# Permutations for `ppermute`, as pairs of source and destination.
RING = [(0, 1), (1, 2), (2, 3), (3, 0)]
PARTIAL = [(0, 2), (3, 3)]

# Each function takes a module (`wg` or `jax.lax`), a shard of shape (4, 8), and the name of an axis of size 4.
COLLECTIVES = {
    "psum": lambda lib, x, name: lib.psum(x, name),
    "pmean": lambda lib, x, name: lib.pmean(x, name),
    "pmax": lambda lib, x, name: lib.pmax(x, name),
    "pmin": lambda lib, x, name: lib.pmin(x, name),
    "axis_index": lambda lib, x, name: x * lib.axis_index(name),
    "all_gather": lambda lib, x, name: lib.all_gather(x, name),
    "all_gather last": lambda lib, x, name: lib.all_gather(x, name, axis=2),
    "all_gather tiled": lambda lib, x, name: lib.all_gather(x, name, axis=1, tiled=True),
    "all_to_all": lambda lib, x, name: lib.all_to_all(x, name, 0, 1),
    "all_to_all tiled": lambda lib, x, name: lib.all_to_all(x, name, 1, 0, tiled=True),
    "ppermute": lambda lib, x, name: lib.ppermute(x, name, RING),
}
each_collective = pytest.mark.parametrize("f", COLLECTIVES.values(), ids=COLLECTIVES)

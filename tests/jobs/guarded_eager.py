"""Run the kernels of eager ops with an inaccessible guard page right before or right after every array.

`guarded_eager.py VECTOR_BYTES` prints how many results it compared with NumPy's, unless it crashes.
"""

import itertools
import sys
from functools import partial
from pathlib import Path

import numpy as np

from wengert.backends.cpu import eager, toolchain
from wengert.ops.elementwise import multiply

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.jobs import guarded


def results_and_expected(x, rng):
    for y in (x, x[0, 0], x[..., :1]):
        yield eager.pointwise(multiply, multiply, [x, guarded.guarded_copy(y.copy())]), x * y
    for axes in [(0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)]:
        yield eager.reduce("add", x, axes), x.sum(axes).ravel()
    rows = np.array([0, -1, *rng.integers(len(x), size=5)])
    yield eager.gather(x, [rows]), x[rows]
    expected = x.copy()
    np.add.at(expected, rows, x[rows])
    yield eager.scatter_add(x, guarded.guarded_copy(x[rows]), [rows]), expected


def main(vector_bytes):
    target = toolchain.host_target()._replace(vector_bytes=vector_bytes)
    toolchain.host_target = lambda: target
    eager.array_factory = lambda type: partial(guarded.allocate_guarded, *type)
    rng, count = np.random.default_rng(0), 0
    shapes = itertools.product([1, 3, 9], [1, 2, 16, 17, 1031], [1, 3, 8, 15, 16, 17, 31, 32, 33, 65])
    for shape, guarded.side in itertools.product([*shapes, (2, 18, 4099), (1, 70_001, 1)], ["after", "before"]):
        x = guarded.guarded_copy(rng.integers(-9, 10, shape).astype(np.float32))  # Sums of these are exact.
        for found, expected in results_and_expected(x, rng):
            if found is not None:
                assert np.array_equal(found, expected), shape
                count += 1
    print(count)


if __name__ == "__main__":
    main(int(sys.argv[1]))

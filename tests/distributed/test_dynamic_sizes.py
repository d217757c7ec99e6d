"""Ranks compare the real sizes of a collective, whichever of those are symbols in their own traces."""

import textwrap

import pytest

from tests.support.processes import mpiexec

SOURCE = """
    import numpy as np, pytest, wengert as wg
    world, traces = wg.distributed.init(), []

    def f(x):
        traces.append(None)
        return wg.pmap(lambda x: wg.psum(x * wg.axis_index("i"), "i"), "i", devices=world)(x)

    compiled = wg.jit(f, dynamic=world.rank == 0)
    for shards, length in [(2, 3), (3, 5), (4, 2)]:
        x = np.arange(2.0 * shards * length).reshape(2, shards, length)
        total = compiled(wg.asarray(x[world.rank]))
        np.testing.assert_allclose(total[0], np.arange(2 * shards) @ x.reshape(-1, length))
    assert len(traces) == (3 if world.rank else 1)

    average = wg.jit(lambda x: wg.distributed.average_gradients(x), dynamic=world.rank == 0)
    assert average(wg.ones(3) * world.rank).tolist() == [0.5] * 3

    compiled = wg.jit(f, dynamic=True)
    compiled(wg.ones((2, 3)))
    with pytest.raises(RuntimeError, match=r"(?s)with 4 shards.*with 5 shards"):
        compiled(wg.ones((4 + world.rank, 3)))
    with pytest.raises(RuntimeError, match=r"(?s)shape \\(6,\\).*shape \\(7,\\)"):
        compiled(wg.ones((2, 6 + world.rank)))

    scaled = lambda x, w: wg.pmap(lambda x: wg.psum(x * w, "i"), "i", devices=world)(x)
    compiled = wg.jit(scaled, dynamic=world.rank == 0)
    assert compiled(wg.ones((2, 3)), wg.ones(3)).tolist() == [[4] * 3] * 2
    with pytest.raises(RuntimeError, match=r"different values of a shared float32 tensor of shape \\(3,\\)"):
        compiled(wg.ones((2, 3)), wg.ones(3) * world.rank)
"""


@pytest.mark.heavy
def test_a_dynamic_rank_agrees_with_a_static_one_and_errors_show_numbers():
    done = mpiexec(2, "-c", textwrap.dedent(SOURCE))
    assert done.returncode == 0, done.stderr

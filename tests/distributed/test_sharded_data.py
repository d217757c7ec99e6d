"""Shards of a data set in a real job of two ranks."""

import textwrap

import pytest

from tests.support.processes import mpiexec

pytestmark = pytest.mark.heavy


HEAD = """
import numpy as np, pytest, wengert as wg
from wengert.data import Dataset
world = wg.distributed.init()
rng = np.random.default_rng(world.rank)
numbers = Dataset.from_tensor_slices(np.arange(24))
own = lambda data: [int(x) for x in data.shard(2, world.rank)]
total = wg.pmap(lambda x: wg.psum(x, "i"), "i", devices=world)
counts = lambda rows: total(wg.asarray(np.bincount(rows, minlength=24))[None])[0].numpy()
"""


def run(tmp_path, source):
    (tmp_path / "job.py").write_text(HEAD + textwrap.dedent(source))
    done = mpiexec(2, tmp_path / "job.py")
    assert done.returncode == 0, done.stderr


def test_draws_before_a_shard_give_disjoint_shards(tmp_path):
    run(
        tmp_path,
        """
        wg.random.seed(0)
        kept = numbers.filter(lambda _: wg.random.bernoulli(wg.random.next_key(), 0.7))
        list(filled := kept.cache())
        permuted = Dataset.from_generator(lambda: wg.random.permutation(wg.random.next_key(), 24))
        for data in (kept, kept.shuffle().prefetch(), kept.cache(), filled, permuted):
            for _ in range(3):
                found = counts(own(data))
                assert found.max() == 1 and found.sum() >= 8, found
        """,
    )


def test_a_permutation_that_differs_by_rank_raises_but_noise_does_not(tmp_path):
    run(
        tmp_path,
        """
        order, noisy = rng.permutation(24), lambda x: x + rng.uniform(0, 0.5)
        streamed = Dataset.from_generator(lambda: iter(order))
        looked_up = numbers.map(lambda n: order[int(n)])
        for data in (streamed, looked_up, streamed.map(noisy), looked_up.prefetch(), streamed.cache().repeat(2)):
            own(data)
            with pytest.raises(RuntimeError, match="same seed on every rank"):
                world.barrier()

        steps = 0
        with pytest.raises(RuntimeError, match="overlap"):
            for steps, _ in enumerate(streamed.shard(2, world.rank).repeat().prefetch(1 + 20 * world.rank)):
                world.barrier()
        assert steps == 12

        for data in (
            numbers.map(noisy),
            numbers.map(lambda x: x * rng.choice([-1, 1])),
            Dataset.from_generator(lambda: [noisy(n) for n in range(24)]),
            Dataset.from_generator(lambda: rng.integers(2, size=4)),
        ):
            for _ in range(20):
                own(data)
                world.barrier()
        """,
    )

"""Run collectives over eight shards, and save each rank's part of the values and derivatives."""

import sys

import numpy as np

import wengert as wg

world = wg.distributed.init()
rng = np.random.default_rng(0)
own = slice(8 // world.size * world.rank, 8 // world.size * (world.rank + 1))
x, v, w = rng.normal(size=(8, 8, 3))[own], rng.normal(size=(8, 8, 3))[own], wg.Variable(rng.normal(size=3))
COLLECTIVES = {
    "psum": lambda x: wg.psum(x, "i"),
    "pmax": lambda x: wg.pmax(wg.round(x) + x - x.detach(), "i"),  # with ties
    "all_gather": lambda x: wg.all_gather(x, "i", axis=1),
    "all_to_all": lambda x: wg.all_to_all(x, "i", 0, 1),
    "ppermute": lambda x: wg.ppermute(x, "i", [(0, 7), (7, 0), (1, 1), (2, 3), (3, 6), (4, 2)]),
}


def pmap(f, **options):
    return wg.pmap(f, "i", devices=world, **options)


def derivatives(f):
    shard = lambda x: wg.sin(f(x * w) * (1 + wg.axis_index("i"))).sum()
    whole = lambda x: pmap(shard)(x).sum()
    w.grad = None
    whole(x).backward()
    own = [
        pmap(f)(x),
        pmap(wg.grad(shard))(x),
        wg.grad(whole)(x),
        wg.jvp(pmap(shard), (x,), (v,))[1],
        wg.grad(lambda x: (wg.grad(whole)(x) * v).sum())(x),
        wg.vmap(pmap(f), -1, -1)(np.stack([x, v], -1)),
    ]
    return {"own": own, "shared": wg.distributed.average_gradients(w.grad) * world.size}


def in_other_dtypes(x):
    xs = [x > 0, (9 * x).astype(wg.int8), x.astype(wg.float16), x.astype(wg.bfloat16), x * 1j, x[:0]]
    return [[wg.psum(y, "i"), wg.all_gather(y, "i")] for y in xs]


def loss(w):
    """Return a loss that is equal on all ranks, but mixes replicated values with each rank's data outside `pmap`."""
    mean = pmap(lambda x: wg.pmean(x * w, "i"), out_axes=None)(x * w)
    return pmap(lambda x: wg.pmean(wg.sin(x @ w).sum(), "i"), out_axes=None)(x - mean)


def guarded(x):
    total = wg.psum(x, "i")
    return wg.pmean(x * total, "i") if total[0, 0] > 0 else -total


def looping(x):
    step = lambda y, _: (wg.tanh(y + wg.pmean(y, "i")), None)
    return wg.scan(step, x, length=40)[0].sum()


found = {name: derivatives(f) for name, f in COLLECTIVES.items()}
wg.random.seed(0)
is_last = world.rank == world.size - 1
converging = lambda y: wg.psum((y * y).sum(), "i") > 1, lambda y: (y + wg.pmean(y, "i")) / 3
with_guard, with_nan = pmap(guarded), np.abs(x) * [1, -1, 1]
found["others"] = {
    "own": [
        wg.tree.map(lambda y: y.astype(wg.complex128), pmap(in_other_dtypes)(x)),
        pmap(lambda _: wg.random.normal(wg.random.next_key()))(x),
        pmap(wg.pmap(lambda y: wg.psum(y, ("i", "j")) * wg.axis_index(("j", "i")), "j"))(x),
        wg.vmap(pmap(lambda _: wg.random.normal(wg.random.next_key())), 1, 1)(x),
        wg.grad(lambda x: pmap(lambda x: x * wg.psum(x, "i"))(x)[: -1 if is_last else None].sum())(x),
        wg.grad(lambda x: pmap(lambda x: wg.while_loop(*converging, x))(x).sum())(x),
        [with_guard(sign * x) for sign in (1, -1, 1, -1)],
        wg.grad(lambda x: pmap(looping)(x).sum())(x),
        wg.grad(lambda x: pmap(lambda x: wg.psum(wg.sqrt(x), "i")[:, 0])(x).sum())(with_nan),
    ],
    "shared": [loss(w), wg.distributed.average_gradients(wg.grad(loss)(w))],
}
wg.save(found, f"{sys.argv[1]}/{world.size}-{world.rank}")

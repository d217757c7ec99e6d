"""Real MPI jobs on this host. The oracle is the same program in one process, which transforms/test_pmap.py checks."""

import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_same
from tests.support.paths import TESTS
from tests.support.processes import mpiexec, run_python
from wengert.backends.cpu import processors, threads
from wengert.distributed import averaging

JOBS = TESTS / "jobs"
STYLES = ["backward", "tape", "grad", "minimize", "jit-backward", "jit-tape", "jit-minimize", "jit-pmap"]


def succeed(ranks, *args):
    done = mpiexec(ranks, *args)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def job(tmp_path):
    def run(source, ranks=2):
        head = "import sys, threading, time, numpy as np, wengert as wg\nworld = wg.distributed.init()\n"
        head += "pmap = lambda f: wg.pmap(f, 'i', devices=world)\n"
        (tmp_path / "job.py").write_text(head + textwrap.dedent(source).strip())
        return mpiexec(ranks, tmp_path / "job.py", tmp_path)

    return run


def passes(done):
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    subprocess.run([sys.executable, JOBS / "collectives.py", folder], check=True)
    subprocess.run([sys.executable, JOBS / "training.py", folder, "backward"], check=True)
    return folder


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [2, 4])
def test_values_and_derivatives_do_not_depend_on_the_number_of_ranks(alone, tmp_path, ranks):
    succeed(ranks, JOBS / "collectives.py", tmp_path)
    found = [wg.load(tmp_path / f"{ranks}-{rank}") for rank in range(ranks)]
    for name, expected in wg.load(alone / "1-0").items():
        assert all(wg.isfinite(x).all() for x in wg.tree.leaves(expected))
        assert_same(wg.tree.map(lambda *xs: wg.concat(xs), *[x[name]["own"] for x in found]), expected["own"], 1e-9)
        for x in found:
            assert_same(x[name]["shared"], expected["shared"], 1e-9)


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_every_style_trains_the_same_weights(alone, tmp_path, ranks):
    succeed(ranks, JOBS / "training.py", tmp_path, *STYLES)
    for style in STYLES:
        first, *others = [wg.load(tmp_path / f"{style}-{rank}") for rank in range(ranks)]
        assert_same(first, wg.load(alone / "backward-0"), 1e-5)
        for other in others:
            assert_same(other, first, 1e-30)


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [1, 4])
def test_a_killed_job_goes_on_with_another_number_of_ranks(alone, tmp_path, ranks):
    mpiexec(2, JOBS / "training.py", tmp_path, "tape", "--kill", 2)
    assert wg.latest_checkpoint(tmp_path / "tape").name == "checkpoint-000002.safetensors"
    succeed(ranks, JOBS / "training.py", tmp_path, "tape")
    assert_same(wg.load(tmp_path / "tape-0"), wg.load(alone / "backward-0"), 1e-5)


@pytest.mark.heavy
def test_a_restarted_job_draws_the_same_numbers_on_every_rank(tmp_path):
    arguments = "jit-tape", "--dropout", 0.5
    succeed(2, JOBS / "training.py", tmp_path / "whole", *arguments)
    mpiexec(2, JOBS / "training.py", tmp_path / "cut", *arguments, "--kill", 1)
    assert wg.latest_checkpoint(tmp_path / "cut/jit-tape").name == "checkpoint-000001.safetensors"
    succeed(2, JOBS / "training.py", tmp_path / "cut", *arguments)
    assert_same(wg.load(tmp_path / "cut/jit-tape-1"), wg.load(tmp_path / "whole/jit-tape-1"), 1e-30)


@pytest.mark.heavy
def test_ranks_draw_different_numbers_but_shuffle_identically(job):
    passes(job("""
        everyones = lambda x: pmap(lambda x: wg.all_gather(x, "i"))(x[None])[0].tolist()
        draw = lambda: wg.random.normal(wg.random.next_key())
        data = wg.data.Dataset.from_tensor_slices(np.arange(14)).shuffle().shard(world.size, world.rank)
        assert len(set(sum(everyones(wg.stack(list(data))), []))) == 12 == 3 * len(data)
        assert len(set(everyones(draw()))) == 3
        wg.random.seed(0)
        assert len(set(everyones(wg.jit(draw)()))) == 3
        assert (wg.Checkpoint().save(sys.argv[1]) is None) == (world.rank > 0)
        world.barrier()
        assert wg.Checkpoint().restore(wg.latest_checkpoint(sys.argv[1]))
        assert len(set(everyones(draw()))) == 3
    """, 3))  # fmt: skip


@pytest.mark.heavy
def test_broadcast_carries_a_checkpoint_that_only_rank_0_can_read(job):
    passes(job("""
        def parts():
            model = wg.nn.Sequential(wg.nn.Dense(2), wg.nn.BatchNorm())
            return dict(model=model, optimizer=wg.optim.Adam(model), steps=wg.Variable(world.rank))
        def step(model, optimizer, steps):
            optimizer.minimize(lambda: (model(wg.eye(3)) ** 3).sum())
            state = [model.state_dict(), optimizer.state_dict(), steps]
            return wg.concat([x.flatten().astype(float) for x in wg.tree.leaves(state)])
        old, new = parts(), parts()
        if world.rank == 0:
            step(**old)
            wg.Checkpoint(**new).restore(wg.Checkpoint(**old).save(sys.argv[1]))
        wg.distributed.broadcast(wg.Checkpoint(**new))
        assert (step(**new) == wg.distributed.broadcast(step(**old))).all()
    """))  # fmt: skip


@pytest.mark.heavy
def test_gradients_of_mixed_dtypes_in_small_buckets(job):
    passes(job("""
        wg.distributed.averaging._MAX_BUCKET_BYTES = 64
        shapes = [((3, 4), "f"), ((), "d"), ((9,), "e"), ((0,), "f"), ((40,), "f"), ((2,), "F")]
        make = lambda k: {n: (np.arange(np.prod(s)).reshape(s) * k).astype(t) for n, (s, t) in enumerate(shapes)}
        found = wg.distributed.average_gradients([make(2 * world.rank), None])[0]
        for n, expected in make(1).items():
            np.testing.assert_array_equal(np.asarray(found[n]), expected, strict=True)
    """))  # fmt: skip


def test_buckets_are_few_and_bounded(monkeypatch):
    monkeypatch.setattr(averaging, "_MAX_BUCKET_BYTES", 400)
    values = {str(n): np.zeros(size, "f") for n, size in enumerate([60, 30, 20, 500, 1])}
    assert [list(bucket) for _, bucket in averaging._buckets(values)] == [["0", "1"], ["2"], ["3"], ["4"]]


@pytest.mark.parametrize(
    ("fault", "others", "status", "words"),
    [
        ("raise OSError('no such shard')", "time.sleep(999)", 1, "no such shard"),
        ("sys.exit(3)", "time.sleep(999)", 3, "rank 1 of 2 failed with status 3"),
        ("threading.Timer(999, print).start(); sys.exit(3)", "time.sleep(999)", 3, "status 3"),
        ("sys.excepthook = print; 1 / 0", "time.sleep(999)", 1, "rank 1 of 2 failed"),
        ("exit('out of disk')", "world.barrier()", 1, "out of disk"),
        ("raise SystemExit(3)", "world.barrier()", None, "rank 1 has come to the end"),
        ("pass", "pmap(wg.sin)(wg.ones(1))", 1, "rank 0 has come to pmap.*rank 1 has come to the end"),
    ],
)
@pytest.mark.heavy
def test_one_failing_rank_ends_the_job(job, fault, others, status, words):
    done = job(f"if world.rank:\n    {fault}\nelse:\n    {others}")
    assert done.returncode == status if status else done.returncode
    assert re.search(words, done.stderr, re.DOTALL), done.stderr


@pytest.mark.heavy
def test_a_rank_may_end_early_or_catch_its_own_exit(job):
    done = job("""
        try:
            sys.exit(3)
        except SystemExit as error:
            assert error.code == 3
        if world.rank:
            sys.exit()
        time.sleep(1)
        print("done")
    """)
    assert (done.returncode, done.stdout) == (0, "done\n")


DISAGREEMENTS = {
    'pmap(lambda x: wg.psum(x, "i"))(wg.ones((1, 3 + rank)))': r"psum over 'i' at job.py:\d+.*\(3,\).*\(4,\)",
    'pmap(lambda x: wg.psum(x, "i"))(wg.ones(1, dtype=["float32", "int32"][rank]))': "float32.*int32",
    'pmap(lambda x: wg.axis_index("i"))(wg.ones(1 + rank))': "with 1 shards.*with 2 shards",
    'pmap(lambda x: [wg.psum, wg.pmax][rank](x, "i"))(wg.ones(1))': "psum.*pmax",
    'pmap(lambda x: wg.ppermute(x, "i", [(0, rank)]))(wg.ones(1))': r"\(0, 0\).*\(0, 1\)",
    'pmap(lambda x: wg.psum(x if flag else -x, "i"))(wg.ones(1))': "False at job.py:1.*True at job.py:1",
    "pmap(lambda x: wg.cond(flag, total, total, x))(wg.ones(1))": "false_fun of cond.*true_fun of cond",
    "pmap(lambda x: wg.cond(x > 0, total, wg.sin, x))(flag[None] * 1.0)": "1 of the 2 shards",
    'wg.distributed.average_gradients({"a": wg.ones(2), "b": wg.ones(2) if rank else None})': r"without.*'b'.*'b'",
    "pmap(lambda x: wg.while_loop(lambda n: n < 2, lambda n: n + 1 + 0 * total(n), x))(flag[None] * 1)": "1 of the 2",
    "list(rows.shuffle(seed=rank).shard(2, rank)), world.barrier()": "seed 0 in pass 1.*seed 1 in pass 1.*overlap",
    "[list(x) for x in [rows.shuffle().shard(2, rank)] * (1 + rank)], world.barrier()": "pass 1.*pass 2",
    "wg.vmap(pmap(total))(wg.ones((2 + rank, 1)))": r"sending float32 of shape \(2,\).*\(3,\)",
    "wg.distributed.broadcast(wg.ones(1)) if rank else world.barrier()": "barrier.*broadcast",
}


@pytest.mark.heavy
def test_ranks_that_disagree_all_see_both_sides_and_can_go_on(job):
    passes(job(f"""
        import pytest
        rank, flag, total = world.rank, wg.tensor(bool(world.rank)), lambda x: wg.psum(x, "i")
        rows = wg.data.Dataset.from_tensor_slices(np.arange(8))
        for source, words in {DISAGREEMENTS!r}.items():
            with pytest.raises(RuntimeError, match="(?s)" + words):
                eval(compile(source, "job.py", "eval"))
        assert pmap(total)(wg.ones(1)) == 2
    """))  # fmt: skip


STEPS = """
        import copy, pytest
        from wengert import nn
        from wengert.distributed import average_gradients, broadcast
        x = wg.eye(4) * (1 + world.rank)
        loss = lambda model, x=x: (model(x) ** 2).mean()
        def backward(model, optimizer):
            optimizer.zero_grad()
            loss(model).backward()
            average_gradients(model)
            optimizer.step()
        def minimize(model, optimizer):
            average_gradients(optimizer).minimize(lambda: loss(model))
        def tape(model, optimizer):
            with wg.GradientTape() as tape:
                value = loss(model)
            weights = list(model.parameters())
            optimizer.apply_gradients(zip(average_gradients(tape.gradient(value, weights)), weights))
        def grad(model, optimizer):
            optimizer.step(average_gradients(wg.grad(loss)(model)))
        def mapped(model, optimizer):
            pmap(lambda x: optimizer.step(wg.pmean(wg.grad(loss)(model, x), "i")))(x[None])
        everyones = lambda x: pmap(lambda x: wg.all_gather(x, "i"))(x.detach()[None])[0].numpy()
"""


@pytest.mark.heavy
def test_weights_that_differ_raise_in_every_style_and_change_nothing(job):
    passes(job(STEPS + """
        for style in (backward, minimize, tape, grad, mapped):
            for step in (style, wg.jit(style)):
                model = nn.Sequential(nn.Dense(4, input_size=4))
                optimizer = wg.optim.SGD(model, 0.1)
                for _ in ("a forgotten broadcast", "a new head"):
                    before = model[-1].weight.numpy()
                    with pytest.raises(RuntimeError, match="different values of .*broadcast"):
                        step(model, optimizer)
                    assert (model[-1].weight.numpy() == before).all()
                    step(broadcast(model), optimizer), step(model, optimizer)
                    model = nn.Sequential(*model, nn.Dense(4, input_size=4))
                    optimizer = wg.optim.SGD(model, 0.1)
    """))  # fmt: skip


@pytest.mark.heavy
def test_a_forgotten_broadcast_raises_however_the_gradients_were_made(job):
    passes(job(STEPS + """
        plain = lambda p: ((x @ p["w"]) ** 2).mean()
        draw = lambda: wg.random.normal(wg.random.next_key(), (4,))
        halved = lambda g: wg.tree.map(lambda g: g / 2, g)
        def taped(model):
            with wg.GradientTape() as tape:
                value = loss(model)
            return tape.gradient(value, model.parameters())
        layer = lambda: nn.Dense(2, input_size=4)
        cases = [
            (lambda: {"w": draw()}, wg.grad(plain)),
            (lambda: {"w": wg.Variable(draw())}, wg.grad(plain)),
            (lambda: {"w": draw()}, lambda p: halved(wg.grad(plain)(p))),
            (layer, wg.grad(loss)),
            (layer, lambda model: halved(taped(model))),
            (layer, lambda model: wg.optim.clip_by_global_norm(taped(model), 1.0)[0]),
        ]
        for make, gradient in cases:
            eager = lambda weights: average_gradients(gradient(weights))
            compiled = wg.jit(gradient)
            for step in (eager, wg.jit(eager), lambda weights: average_gradients(compiled(weights))):
                weights = make()
                with pytest.raises(RuntimeError, match="different values of .*broadcast"):
                    step(weights)
                step(broadcast(weights))
    """))  # fmt: skip


@pytest.mark.heavy
def test_weights_that_an_averaging_leaves_out_are_checked(job):
    passes(job(STEPS + """
        def by_dot_grad(body, head, optimizer):
            weights = [*body.parameters(), *head.parameters()]
            optimizer.apply_gradients(zip(average_gradients([w.grad / 2 for w in weights]), weights))
        def without_head(body, head, optimizer):
            average_gradients(body)
            optimizer.step()
        for wrap in (lambda f: f, wg.jit):
            for update, prepare in ((by_dot_grad, lambda head: head), (without_head, broadcast)):
                body, head = broadcast(nn.Dense(4, input_size=4)), prepare(nn.Dense(1, input_size=4))
                optimizer = wg.optim.SGD([body, head], 0.1)
                with pytest.raises(RuntimeError, match="different values of parameter .*broadcast"):
                    wrap(lambda: (loss(head, body(x)).backward(), update(body, head, optimizer)))()
                    world.barrier()
            for style in (backward, minimize, tape):
                body, head = nn.Dense(4, input_size=4).requires_grad_(False), broadcast(nn.Dense(1, input_size=4))
                loss, optimizer = lambda head: (head(body(x)) ** 2).mean(), wg.optim.SGD(head)
                step = wrap(lambda: style(head, optimizer))
                with pytest.raises(RuntimeError, match="different values of weight of the Dense .*broadcast"):
                    step()
                broadcast(body), step()
            table = nn.Embedding(2, 4).requires_grad_(False)
            loss = lambda head: head(table(wg.arange(2))).mean()
            with pytest.raises(RuntimeError, match="weight of the Embedding .*broadcast"):
                wrap(lambda: backward(head, optimizer))()
            loss = lambda model, x: (model(x) ** 2).mean()
    """))  # fmt: skip


@pytest.mark.heavy
def test_drift_in_the_last_step_fails_the_job(job):
    done = job(STEPS + """
        body, head = broadcast([nn.Dense(4, input_size=4), nn.Dense(1, input_size=4)])
        loss(head, body(x)).backward()
        average_gradients(body)
        wg.optim.SGD([body, head], 0.1).step()
    """)  # fmt: skip
    assert done.returncode
    assert "average the gradients of all" in done.stderr


@pytest.mark.heavy
def test_ranks_may_have_weights_of_their_own(job):
    passes(job(STEPS + """
        shared, own = broadcast(nn.Dense(4, input_size=4)), nn.Dense(4, input_size=4)
        judge = nn.Dense(1, input_size=4).requires_grad_(False)
        optimizer, private = wg.optim.SGD(shared, 0.1), wg.optim.SGD(own, 0.1)
        for step in (backward, tape, grad, minimize):
            for _ in range(1 + world.rank):
                private.minimize(lambda: loss(own))
            average_gradients(loss(own).detach())
            if world.rank == 0:
                judge(shared(x))
            step(shared, optimizer)
        both = wg.optim.SGD([shared, split := wg.Variable(wg.random.normal(wg.random.next_key(), (1, 4)))], 0.1)
        for _ in range(2):
            both.zero_grad()
            pmap(lambda row: wg.psum(row, "i"))(shared(split)).sum().backward()
            average_gradients(shared)
            both.step()
        assert np.ptp(everyones(shared.weight), axis=0).max() == 0 < np.ptp(everyones(split), axis=0).min()
    """))  # fmt: skip


@pytest.mark.heavy
def test_equal_weights_cost_no_message(job):
    passes(job(STEPS + """
        model, calls = broadcast(nn.Dense(4, input_size=4)), []
        class Counting:
            def __getattr__(self, name, comm=world._communicator.comm):
                calls.append(name)
                return getattr(comm, name)
        world._communicator.comm = Counting()
        backward(model, wg.optim.SGD(model))
        assert calls == ["Iallreduce"] * 2
    """))  # fmt: skip


@pytest.mark.heavy
def test_drift_of_other_causes_raises_but_rounding_does_not(job):
    passes(job(STEPS + """
        first = broadcast(nn.Dense(300, input_size=4))
        second = broadcast(copy.deepcopy(first))
        pairs = [(model, average_gradients(wg.optim.SGD(model))) for model in (first, second)]
        for step in (minimize, wg.jit(minimize), backward):
            with pytest.raises(RuntimeError, match="(?s)Dense number 1.*Dense number 2.*same order"):
                step(*pairs[world.rank % 2])
        variables = [wg.Variable(0.0), wg.Variable(0.0)]
        with pytest.raises(RuntimeError, match="(?s)newer.*older.*same order"):
            for w in variables[:: (-1) ** world.rank]:
                average_gradients(wg.optim.SGD(w)).minimize(lambda: w * 2)
        first.weight.assign(first.weight * (1 + 2e-7 * world.rank))
        minimize(*pairs[0])
        with wg.no_grad():
            first.weight[3, 7] += 0.01 * (world.rank == 2)
        with pytest.raises(RuntimeError, match="different values of weight"):
            minimize(*pairs[0])
        optimizer = wg.optim.Adam(second, 1e-3 * (1 + world.rank))
        minimize(second, optimizer)
        with pytest.raises(RuntimeError, match="same options"):
            minimize(second, optimizer)
    """, 3))  # fmt: skip


@pytest.mark.heavy
def test_running_statistics_are_those_of_all_ranks(job):
    passes(job(STEPS + """
        for step in (backward, wg.jit(minimize), grad, wg.jit(grad)):
            model = nn.Sequential(nn.BatchNorm(4, momentum=1))
            step(model, wg.optim.SGD(model))
            np.testing.assert_allclose(everyones(model[0].running_mean), np.full((2, 4), (1 + 2) / 2 / 4))
        @wg.jit
        def halved_gradients(model):
            with wg.GradientTape() as tape:
                value = loss(model)
            return [g / 2 for g in tape.gradient(value, model.parameters())]
        def by_dot_grad(model, optimizer):
            loss(model).backward()
            weights = model.parameters()
            optimizer.apply_gradients(zip(average_gradients([w.grad for w in weights]), weights))
        def apart(model, optimizer):
            optimizer.apply_gradients(zip(average_gradients(halved_gradients(model)), model.parameters()))
        for affine in (True, False):
            for style in (tape, minimize, apart, by_dot_grad):
                for wrap in (lambda f: f, wg.jit):
                    model = broadcast(nn.Sequential(nn.BatchNorm(4, momentum=1, affine=affine), nn.Dense(1)).build(x))
                    optimizer = wg.optim.SGD(list(model.parameters()))
                    step = wrap(lambda: style(model, optimizer))
                    step(), step()
                    np.testing.assert_allclose(everyones(model[0].running_mean), np.full((2, 4), (1 + 2) / 2 / 4))
    """))  # fmt: skip


@pytest.mark.heavy
def test_statistics_of_other_models_on_the_way_are_averaged(job):
    passes(job(STEPS + """
        normed = lambda: nn.Sequential(nn.Dense(4, input_size=4), nn.BatchNorm(4, momentum=1))
        def check(norm, inputs):
            rows = everyones(inputs)
            np.testing.assert_allclose(everyones(norm.running_mean), [rows.mean((0, 1))] * 2, 1e-4, 1e-5)
            np.testing.assert_allclose(everyones(norm.running_var), [rows.var(1, ddof=1).mean(0)] * 2, 1e-4, 1e-5)
        def apart(model, optimizer):
            optimizer.step(average_gradients(compiled(model)))
        for step in (backward, tape, grad, wg.jit(minimize), apart):
            body, critic, model = broadcast([normed().requires_grad_(False), normed(), nn.Dense(4, input_size=4)])
            loss = lambda model: (critic(model(body(x))) ** 3).mean()
            compiled, optimizer = wg.jit(wg.grad(loss)), wg.optim.SGD(model, 0.0)
            step(model, optimizer)
            x *= 1.5
            step(model, optimizer)
            check(body[1], body[0](x))
            check(critic[1], critic[0](model(copy.deepcopy(body)(x))))
        critic.eval()
        metric = pmap(lambda x: wg.pmean(critic(x).mean(), "i"))
        metric(x[None])
        critic.train()(x), critic.eval()
        with pytest.raises(RuntimeError, match="running_mean of a BatchNorm.*eval.*broadcast"):
            metric(x[None])
    """))  # fmt: skip


@pytest.mark.heavy
def test_statistics_of_a_ranks_own_model_stay_its_own(job):
    passes(job(STEPS + """
        normed = lambda: nn.Sequential(nn.Dense(4, input_size=4), nn.BatchNorm(4, momentum=1))
        model, critic, judge = broadcast([nn.Dense(4, input_size=4), normed(), normed()])
        own, alone = normed(), nn.BatchNorm(4, momentum=1)
        loss = lambda model: (critic(model(x)) + own(model(x))).mean()
        for step in (backward, wg.jit(minimize)):
            alone(x)
            if world.rank == 0:
                judge(x)
            step(model, wg.optim.SGD(model, 0.0))
            for norm, inputs in ((alone, x), (own[1], own[0](model(x))), (judge[1], judge[0](x) * (1 - world.rank))):
                np.testing.assert_allclose(norm.running_mean, inputs.detach().numpy().mean(0), atol=1e-6)
            assert np.ptp(everyones(critic[1].running_mean), axis=0).max() == 0
    """))  # fmt: skip


@pytest.mark.heavy
def test_shards_that_overlap_fail_the_job_even_if_no_collective_follows(job):
    sharded = "shard = lambda rows: wg.data.Dataset.from_tensor_slices(rows).shuffle(seed=0).shard(2, world.rank)\n"
    done = job(sharded + "list(shard(np.roll(np.arange(8), world.rank)))")
    assert done.returncode
    assert "shards overlap" in done.stderr
    passes(job(sharded + "data = shard(np.arange(8))\nfor _ in range(1 + world.rank): list(data)"))
    passes(job(sharded + "if world.rank: list(shard(np.arange(8)))"))


@pytest.mark.heavy
def test_what_a_pmap_shares_must_be_equal(job):
    passes(job("""
        import pytest
        own = wg.tensor([world.rank, 1 - world.rank])
        for shared in (own, own > 0, own * 1j, own.astype(wg.bfloat16), own.numpy(), world.rank / 2):
            scaled = wg.pmap(lambda x, y: x * y, in_axes=(0, None), devices=world)
            for call in (scaled, wg.vmap(scaled, (0, None))):
                with pytest.raises(RuntimeError, match="shared .*mapped argument"):
                    call(wg.ones((1, 1)), shared)
        with pytest.raises(RuntimeError, match=r"int64 tensor of shape .2,."):
            wg.vmap(lambda row: pmap(lambda x: x * row)(wg.ones(1)))(wg.stack([own * 0, own]))
        special = wg.tensor([np.nan, -np.inf, 3e38, 0])
        pmap(lambda x: x * special)(own)
    """))  # fmt: skip


@pytest.mark.heavy
def test_long_messages_go_in_pieces(job):
    passes(job("""
        from wengert.distributed import mpi
        class Limited:
            def __init__(self, comm):
                self.comm = comm
            def __getattr__(self, name):
                def call(*args):
                    assert all(x.nbytes <= mpi._MAX_MESSAGE_BYTES for x in args if isinstance(x, np.ndarray)), name
                    return getattr(self.comm, name)(*args)
                return call
        mpi._MAX_MESSAGE_BYTES, world._communicator.comm = 40, Limited(world._communicator.comm)
        whole = np.arange(3 * 3 * 17.0).reshape(3, 3, 17)
        each = lambda x: (
            wg.psum(x, "i"), wg.all_gather(x, "i"), wg.all_to_all(x, "i", 0, 0), wg.ppermute(x, "i", [(0, 2)])
        )
        expected = whole.sum(0), whole, whole[:, world.rank], whole[0] * (world.rank == 2)
        for found, wanted in zip(pmap(each)(whole[world.rank][None]), expected):
            np.testing.assert_array_equal(found[0], wanted)
        np.testing.assert_array_equal(wg.distributed.broadcast(wg.tensor(whole[world.rank])), whole[0])
    """, 3))  # fmt: skip


@pytest.mark.heavy
def test_a_rank_that_starts_over_after_a_guard_does_not_repeat_its_collectives(job):
    passes(job("""
        @wg.jit
        def step(x, sign):
            mean = wg.distributed.average_gradients(x)
            return mean if sign > 0 else -mean
        for n, sign in enumerate([[1, 1], [1, -1], [-1, -1], [1, -1]]):
            assert step(wg.tensor(n + 2.0 * world.rank), sign[world.rank]) == sign[world.rank] * (n + 1)
    """))  # fmt: skip


@pytest.mark.heavy
def test_what_ranks_may_do_differently(job):
    passes(job("""
        masked = wg.jit(lambda x: wg.distributed.average_gradients(x[x > 1.5].sum()))
        assert masked(wg.arange(3.0) + world.rank) == (2 + 5) / 2
        data = wg.data.Dataset.from_tensor_slices(np.arange(8)).shuffle(seed=0).shard(2, world.rank)
        if world.rank:
            list(data)
        wg.distributed.broadcast(data)
        list(data)
        world.barrier()
        from mpi4py import MPI
        MPI.Finalize()
    """))  # fmt: skip


@pytest.mark.heavy
def test_ranks_on_one_host_divide_its_cores(job):
    passes(job("""
        from wengert.backends.cpu import processors, threads
        assert threads.active_count() == max(1, processors.max_threads() // 2)
    """))  # fmt: skip


@pytest.mark.parametrize(("others", "expected"), [([], 8), ([range(8)] * 3, 2), ([range(8, 16)], 8), ([range(4)], 6)])
def test_the_thread_count_of_a_rank_follows_the_cpu_affinities_of_all_ranks(monkeypatch, others, expected):
    monkeypatch.delenv("WENGERT_THREADS", raising=False)
    for name, value in {"affinity": frozenset(range(8)), "cgroup_quota": np.inf, "max_threads": 8}.items():
        monkeypatch.setattr(processors, name, lambda value=value: value)
    monkeypatch.setattr(threads.ThreadPool, "thread_limit", 8)
    monkeypatch.setattr(threads.ThreadPool, "instances", [])
    threads.limit_to_fair_share([frozenset(range(8)), *map(frozenset, others)])
    assert threads.active_count() == expected


@pytest.mark.heavy
def test_without_mpi_init_gives_one_rank_unless_several_were_launched():
    source = """
        import sys, wengert as wg
        sys.modules["mpi4py"] = None
        try:
            print(wg.distributed.init())
        except ImportError as error:
            print(error)"""
    assert run_python(source) == "<rank 0 of 1>"
    assert "wengert[mpi]" in run_python(source, SLURM_STEP_NUM_TASKS="2")


@pytest.mark.heavy
def test_a_launcher_that_mpi_does_not_know_is_an_error():
    with pytest.raises(AssertionError, match="MPI sees each alone"):
        run_python("import wengert as wg; wg.distributed.init()", OMPI_COMM_WORLD_SIZE="2")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: wg.distributed.broadcast({"epoch": 3}), TypeError, r"x\['epoch'\] is of type int"),
        (wg.jit(lambda: wg.distributed.World().barrier()), RuntimeError, "barrier.*outside"),
        (lambda: wg.distributed.average_gradients({"n": 3}), TypeError, "psum"),
        (lambda: wg.distributed.average_gradients(wg.nn.Dense(1, input_size=1).state_dict()), TypeError, "state_dict"),
        (lambda: wg.jit(wg.distributed.broadcast)(wg.ones(1)), RuntimeError, "outside"),
        (lambda: wg.distributed.average_gradients([wg.Variable(1.0)]), ValueError, "call backward"),
        (lambda: wg.distributed.average_gradients(wg.optim.LBFGS(wg.Variable(1.0))), TypeError, "pmean"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()

"""Which tensors may mix with a device, and that using a device changes nothing for code on the CPU."""

import numpy as np
import pytest

import wengert as wg
from tests.support.processes import run_python

pytestmark = pytest.mark.heavy


@pytest.fixture
def device():
    return wg.devices("xla")[0]


@pytest.mark.parametrize("shape", [(2,), (5, 2)])
@pytest.mark.parametrize("add", [wg.add, wg.jit(wg.add)], ids=["eager", "jit"])
def test_pairs_of_uint32_are_not_taken_for_keys(device, add, shape):
    pixels = wg.ones(shape, dtype=wg.uint32)
    with pytest.raises(ValueError, match=rf"\.to\('{device.name}'\)"):
        add(pixels, pixels.to(device))


KEYS = {
    "key": lambda: wg.random.key(3),
    "item of split": lambda: wg.random.split(wg.random.key(3))[1],
    "unpacked from split": lambda: next(iter(wg.random.split(wg.random.key(3)))),
    "fold_in": lambda: wg.random.fold_in(wg.random.key(3), 7),
    "clone": lambda: wg.random.key(3).clone(),
    "result of jit": lambda: wg.jit(wg.random.split)(wg.random.key(3))[0],
}


@pytest.mark.parametrize("make_key", KEYS.values(), ids=KEYS)
def test_a_key_on_the_cpu_mixes_with_any_device(device, make_key):
    add_noise = wg.jit(lambda key, x: x + wg.random.uniform(key, x.shape))
    result = add_noise(make_key(), wg.ones(4, device=device))
    assert result.device is device
    np.testing.assert_allclose(result.numpy(), 1 + wg.random.uniform(make_key(), (4,)).numpy(), rtol=1e-6)


def test_a_training_step_on_the_cpu_makes_the_same_calls_after_a_device_was_used():
    script = """
import sys
import wengert as wg

model = wg.nn.Dense(2)
optimizer = wg.optim.SGD(model, lr=0.1)

def calls_of_a_step():
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_qualname))
    optimizer.zero_grad()
    model(wg.ones((3, 4))).sum().backward()
    optimizer.step()
    sys.setprofile(None)
    return calls

before = [calls_of_a_step() for _ in range(3)][-1]
(wg.ones(2, device="xla") + 1).tolist()
assert len(before) > 50 and calls_of_a_step() == before
"""
    run_python(script)

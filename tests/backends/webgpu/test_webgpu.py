"""The WebGPU backend's arithmetic and device limits, compared with NumPy and the CPU."""

import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_same
from tests.support.devices import webgpu_device
from tests.support.inputs import normal, normal_float32
from tests.support.models import convolutional_model, make_training_step, recurrent_model
from tests.support.processes import run_python

pytestmark = pytest.mark.heavy


DEFAULT_LIMITS = {"max-storage-buffers-per-shader-stage": 8, "max-compute-workgroups-per-dimension": 65535}
# These limits are so low that small tensors need several bindings and several rows of workgroups.
TINY_LIMITS = DEFAULT_LIMITS | {"max-storage-buffer-binding-size": 1 << 16, "max-compute-workgroups-per-dimension": 32}


@pytest.fixture
def device():
    return webgpu_device()


def device_with_limits(limits):
    device = webgpu_device()
    return type(device)("webgpu:9", device._adapter, limits)


class TestArithmetic:
    @pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "sqrt", "floor", "round", "less"])
    def test_float64_is_exact(self, device, name):
        rng = np.random.default_rng(0)
        anything = rng.integers(0, 2**64, (2, 20_000), np.uint64).view(float)
        near = rng.normal(size=(2, 20_000)) * 10.0 ** rng.integers(-3, 17, (2, 20_000))
        edges = np.meshgrid(*[[0.0, -0.0, 5e-324, 2e-308, 0.5, 1, -1, 2.5, 1e308, np.inf, -np.inf, np.nan]] * 2)
        args = np.concatenate([anything, near, np.reshape(edges, (2, -1))], 1)[: 1 if name in "sqrt floor round" else 2]
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(*args)
        found = getattr(wg, name)(*[wg.asarray(x, device=device) for x in args]).numpy()
        np.testing.assert_array_equal(found, expected, strict=True)
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))

    def test_conversions_round_as_numpys_do(self, device):
        rng = np.random.default_rng(0)
        whole = rng.integers(-(2**63), 2**63, 9000) >> rng.integers(0, 63, 9000)
        wide = rng.normal(size=9000) * 10.0 ** rng.integers(-48, 41, 9000)
        with np.errstate(over="ignore"):
            for x, dtype in [(whole, "f"), (whole, "d"), (wide, "f"), (wide.astype("f"), "d"), (whole / 3, "i8")]:
                np.testing.assert_array_equal(wg.asarray(x, device=device).astype(np.dtype(dtype)), x.astype(dtype))

    @pytest.mark.parametrize("f", [operator.mul, operator.floordiv, operator.mod, operator.sub, operator.lt])
    @pytest.mark.parametrize("dtype", [np.int64, np.uint64])
    def test_64_bit_integers(self, device, f, dtype):
        rng = np.random.default_rng(0)
        x, y = (rng.integers(-(2**63), 2**63, (2, 5000)) >> rng.integers(0, 62, (2, 5000)) | 1).astype(dtype)
        assert_same(f(wg.asarray(x, device=device), wg.asarray(y, device=device)), f(x, y))

    def test_sines_of_any_size(self, device):
        x = (normal_float32(20_000) * 10.0 ** np.random.default_rng(0).integers(-5, 37, 20_000)).astype("f")
        np.testing.assert_allclose(wg.sin(wg.asarray(x, device=device)), np.sin(x.astype(float)), rtol=1e-6)

    def test_logarithms_in_float64(self, device):
        x = np.concatenate([np.exp(normal(3000) * 200), 1 + normal(3000) / 9, normal(3000) * 1e-9, [0, -1, np.inf]])
        with np.errstate(all="ignore"):
            for name in ("log", "log1p"):
                found = getattr(wg, name)(wg.asarray(x, device=device))
                np.testing.assert_allclose(found, getattr(np, name)(x), rtol=1e-15)

    @pytest.mark.parametrize("name", ["exp", "expm1"])
    def test_exponentials_in_float64(self, device, name):
        x = np.concatenate([np.linspace(-760, 720, 999), np.linspace(-1, 1, 99), [1e-300, np.inf, -np.inf, np.nan]])
        with np.errstate(over="ignore"):
            expected = getattr(np, name)(x)
        np.testing.assert_allclose(getattr(wg, name)(wg.asarray(x, device=device)).numpy(), expected, 1e-15, 1e-323)

    def test_ops_without_a_float64_implementation_raise(self, device):
        with pytest.raises(TypeError, match="sin in float64"):
            wg.sin(wg.ones(2, wg.float64, device=device))


@pytest.mark.parametrize(
    "f",
    [lambda x: x / 0, lambda x: x * 0, lambda x: x - x, lambda x: x / x, lambda x: x + -x, lambda x: x + 1e8 - 1e8],
)
def test_the_shader_compiler_folds_nothing(device, f):
    x = np.float32([1, 0, -2, np.nan, np.inf])
    with np.errstate(all="ignore"):
        assert_same(wg.jit(f)(wg.asarray(x, device=device)), f(x))


def test_a_lost_device_is_an_exception(device):
    source = """
        import wengert as wg
        x = wg.ones(3, device="gpu") + 1
        x.device._queue.device.destroy()
        for use in (lambda: (x + 1).numpy(), x.numpy, lambda: wg.sin(x).numpy()):
            try:
                use()
            except RuntimeError as error:
                print("lost" in str(error))"""
    assert run_python(source).split() == ["True"] * 3


def test_a_device_shows_its_adapter_and_can_be_pickled(device):
    assert str(device._adapter.info["device"]) in repr(device)
    assert ("in software" in repr(device)) == (device._adapter.info["adapter_type"] == "CPU")
    assert repr(wg.ones(1, device=device)) == "Tensor([1.], dtype=float32, device='webgpu:0')"
    assert pickle.loads(pickle.dumps(device)) is device


def test_without_wgpu_the_error_says_what_to_install():
    source = """
        import sys, wengert as wg
        sys.modules["wgpu"] = sys.modules["jax"] = None
        print(wg.devices())
        try:
            wg.devices("gpu")
        except RuntimeError as error:
            print(error)"""
    listed, message = run_python(source).splitlines()
    assert listed == "[cpu]"
    assert "wengert[gpu]" in message


@pytest.mark.parametrize("limits", [DEFAULT_LIMITS, TINY_LIMITS], ids=["default", "tiny"])
def test_results_are_right_on_a_device_with_low_limits(limits):
    device, xs = device_with_limits(limits), [normal_float32(150, 150, seed=n) for n in range(12)]
    f = wg.jit(lambda xs: [sum(x * n for n, x in enumerate(xs)).sum(0), xs[0] @ xs[1], [x + xs[0] for x in xs]])
    assert_same(f([wg.asarray(x, device=device) for x in xs]), f(xs), 1e-4)


def test_too_much_memory_is_an_exception():
    with pytest.raises(MemoryError):
        wg.ones(1 << 20, device=device_with_limits(TINY_LIMITS))
    with pytest.raises(MemoryError):
        wg.ones(1 << 31, device=webgpu_device())


@pytest.mark.parametrize("make", [convolutional_model, recurrent_model])
def test_a_step_moves_only_its_batch_its_loss_and_a_few_numbers(device, make):
    step, counts = make_training_step(make, device, wg.jit), device._queue.counts
    for _ in range(3):
        step()
    before, buffers = counts.copy(), device._queue.counts["buffers"]
    step()
    spent = counts - before
    assert (spent["downloads"], spent["submissions"], counts["buffers"]) == (1, 1, buffers)
    assert spent["bytes uploaded"] < make()[1].nbytes + 6 * 8 + 256


def test_a_float_that_fits_no_integer_converts_as_on_the_cpu(device):
    x = wg.tensor([1e10, -1e10])
    assert_same(x.to(device).astype(wg.int32), x.astype(wg.int32))


def test_listing_the_devices_prints_nothing(monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)  # Without it, Mesa's drivers complain.
    listing = subprocess.run(
        [sys.executable, "-c", "import wengert; wengert.devices()"], capture_output=True, check=True
    )
    assert (listing.stdout, listing.stderr) == (b"", b"")

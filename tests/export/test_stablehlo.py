"""Exported StableHLO modules, run by IREE."""

import subprocess
import sys
import tempfile
from functools import partial
from importlib import util
from pathlib import Path

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.inputs import normal
from tests.support.paths import ROOT
from tests.support.processes import run_python
from wengert import nn


def run_in_iree(text, *args):
    """Run a module with IREE's command-line tools, because its libraries cannot share a process with Vulkan."""
    tools = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.run, cwd=folder, check=True, text=True, timeout=120)
        target = [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            "--iree-llvmcpu-target-cpu=generic",
        ]
        run([tools / "iree-compile", "-", "-o", "m.vmfb", *target], input=text)
        count = text.splitlines()[1].partition("->")[2].count("tensor")
        for n, x in enumerate(args):
            np.save(f"{folder}/x{n}.npy", x)
        files = [f"--input=@x{n}.npy" for n in range(len(args))] + [f"--output=@y{n}.npy" for n in range(count)]
        run([tools / "iree-run-module", "--module=m.vmfb", "--function=main", "--device=local-sync", *files])
        return [np.load(f"{folder}/y{n}.npy") for n in range(count)]


class TestExport:
    @pytest.mark.heavy
    def test_the_digits_model_gives_its_logits_in_iree(self):
        spec = util.spec_from_file_location("digits", ROOT / "examples" / "digits.py")
        spec.loader.exec_module(digits := util.module_from_spec(spec))
        rng = np.random.default_rng(0)
        (training, (images, labels)), layers = digits.load(rng), digits.initial_layers(rng)
        digits.train(layers, *training, 2, rng)
        (logits,) = run_in_iree(wg.export.stablehlo(lambda x: digits.predict(layers, x), images), images.numpy())
        assert_close(logits, digits.predict(layers, images), 1e-4)
        assert (logits.argmax(1) == labels.numpy()).mean() > 0.85

    @pytest.mark.heavy
    def test_layers_trees_loops_and_a_bad_index_in_iree(self):
        wg.random.seed(0)
        convnet = nn.Sequential(nn.Conv2D(4, 3), nn.BatchNorm(), nn.gelu, nn.MaxPool2D(3, stride=2), nn.Dropout(0.5))
        embedding, lstm = nn.Embedding(9, 4), nn.LSTM(5)
        f = lambda batch: [nn.softmax(convnet(batch["image"])), lstm(embedding(batch["words"]))[0]]
        batch = {"image": normal(2, 9, 9, 3, dtype=np.float32), "words": np.arange(8).reshape(2, 4)}
        f(batch)
        convnet.eval()
        text = wg.export.stablehlo(f, batch)
        assert_same(run_in_iree(text, *batch.values()), f(batch), 1e-4)
        assert all(np.isnan(y).all() for y in run_in_iree(text, batch["image"], batch["words"] + 2))

    @pytest.mark.heavy
    def test_a_loop_until_convergence_in_iree(self):
        text = wg.export.stablehlo(
            lambda x: wg.while_loop(lambda y: abs(y).sum() < 500, lambda y: 2 * y, x), wg.ones(3)
        )
        assert_close(run_in_iree(text, np.float32([1, -2, 3])), [[128, -256, 384]])

    @pytest.mark.heavy
    def test_a_tensor_passed_twice_becomes_two_parameters(self):
        x = wg.ones(2)
        text = wg.export.stablehlo(lambda a, b: (a - 2 * b + 10 * x, b), x, x)
        assert_same(run_in_iree(text, *np.float32([[5, 6], [1, 2]])), [*np.float32([[13, 12], [1, 2]])])

    def test_export_does_not_import_jax(self):
        source = "import sys, wengert as wg; wg.export.stablehlo(wg.sin, 1.0); print('jax' in sys.modules)"
        assert run_python(source) == "False"

    @pytest.mark.parametrize(
        ("f", "error", "words"),
        [
            (nn.Dropout(0.5), ValueError, "eval"),
            (lambda x: x.assign(0), ValueError, "state"),
            (wg.linalg.expm, ValueError, "solve runs only in Python"),
            (lambda x: wg.callback(np.sin, x, x), ValueError, "callback"),
            (lambda x: x if x.sum() > 0 else -x, TypeError, "wg.cond"),
            (lambda x: None, ValueError, "no tensor"),
        ],
    )
    def test_functions_that_stablehlo_cannot_express_raise(self, f, error, words):
        with pytest.raises(error, match=words):
            wg.export.stablehlo(f, wg.eye(2))


def test_a_dynamic_jit_is_exported_for_the_sizes_of_the_example():
    def f(x):
        return (wg.tanh(x) * x.shape[0]).mean(0) + wg.arange(x.shape[1])

    dynamic, static, x = wg.jit(f, dynamic=True), wg.jit(f, dynamic=False), wg.ones((3, 4))
    dynamic(wg.ones((5, 2)))
    assert wg.export.stablehlo(dynamic, x) == wg.export.stablehlo(static, x)
    assert str(wg.make_program(dynamic)(x)) == str(wg.make_program(static)(x))

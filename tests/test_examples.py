"""The programs in the examples folder run and learn."""

import gzip
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support.devices import webgpu_device
from tests.support.examples import EXAMPLES, run_example
from tests.support.processes import mpiexec


def test_digits_are_learned_without_any_program_on_the_path(tmp_path):
    command = [sys.executable, EXAMPLES / "digits.py", "--epochs", "4"]
    bare = {"PATH": "", "HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True, check=True)
    assert float(re.fullmatch(r"test accuracy: (0\.\d{3})", done.stdout.splitlines()[-1])[1]) >= 0.9
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.heavy
def test_the_pendulum_is_fitted(tmp_path):
    stiffness, damping = map(
        float, re.search(r"stiffness (\S+), damping (\S+)\n$", run_example("pendulum", tmp_path)).groups()
    )
    assert (round(stiffness, 1), round(damping, 1)) == (9.8, 0.3)


@pytest.mark.heavy
def test_the_conductivity_is_recovered(tmp_path):
    assert float(re.search(r"mean relative error (\S+)\n$", run_example("conductivity", tmp_path))[1]) < 0.05


@pytest.mark.heavy
def test_the_line_ignores_the_outliers(tmp_path):
    slopes = re.findall(r"slope (\S+),", run_example("robust_regression", tmp_path, "--points", 256, "--epochs", 6))
    np.testing.assert_allclose(list(map(float, slopes[:4])), [3] * 4, atol=0.25)


@pytest.mark.heavy
def test_colorbot_learns_resumes_and_answers(tmp_path):
    colours = {"red": "255,0,0", "sea": "0,0,255", "$ink^$": "0,0,0"}
    (tmp_path / "few.csv").write_text("name,red,green,blue\n" + "".join(f"{x},{y}\n" for x, y in colours.items()) * 64)
    options = "--train", "few.csv", "--test", "few.csv", "--checkpoints", "saved"
    assert "resumed" not in run_example("colorbot", tmp_path, *options, "--epochs", 1)
    printed = run_example("colorbot", tmp_path, *options, "--epochs", 8, typed="Red\nこん\n")
    assert re.search(r"resumed after epoch 1\nbest test mse: 0.00\d", printed)
    (red, *others), _ = (map(int, x) for x in re.findall(r"rgb\((\d+), (\d+), (\d+)\) \x1b\[48", printed))
    assert red > 200 > 50 > max(others)


@pytest.mark.heavy
def test_the_cnn_tells_bars_apart(tmp_path):
    labels = np.arange(600, dtype=np.uint8) % 8
    images = np.random.default_rng(0).integers(99, size=(600, 28, 28), dtype=np.uint8)
    images[np.arange(600), 3 * labels] = 255
    for part in ("train", "t10k"):
        for kind, x in {"images-idx3": images, "labels-idx1": labels}.items():
            content = bytes([0, 0, 8, x.ndim]) + np.array(x.shape, ">u4").tobytes() + x.tobytes()
            (tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
    assert float(run_example("fashion_cnn", tmp_path, "--data", ".", "--epochs", 5).split()[-1]) > 0.9


@pytest.mark.heavy
def test_two_ranks_learn_the_digits_and_three_ranks_resume(tmp_path):
    first, second = (mpiexec(n, EXAMPLES / "data_parallel.py", "--epochs", n + 1, cwd=tmp_path) for n in (2, 3))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert second.stdout.startswith("resumed after epoch 3\nepoch 4")
    assert float(re.search(r"test accuracy: (\S+)\n$", second.stdout)[1]) >= 0.9


@pytest.mark.heavy
def test_digits_are_learned_on_a_gpu(tmp_path):
    webgpu_device()
    assert float(run_example("digits", tmp_path, "--epochs", 1, "--device", "gpu").split()[-1]) >= 0.85


@pytest.mark.heavy
def test_bratu_reaches_the_known_height(tmp_path):
    assert abs(float(run_example("bratu", tmp_path, "--points", 49).split()[-1]) - 0.7971) < 1e-3

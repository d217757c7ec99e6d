import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_digits_are_learned_without_any_program_on_the_path(tmp_path):
    command = [sys.executable, EXAMPLES / "digits.py", "--epochs", "4"]
    bare = {"PATH": "", "HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True, check=True)
    assert float(re.fullmatch(r"test accuracy: (0\.\d{3})", done.stdout.splitlines()[-1])[1]) >= 0.9
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


def test_the_pendulum_is_fitted(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "pendulum.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    stiffness, damping = map(
        float, re.fullmatch(r"stiffness (\S+), damping (\S+)", done.stdout.splitlines()[-1]).groups()
    )
    assert (round(stiffness, 1), round(damping, 1)) == (9.8, 0.3)
    assert (tmp_path / "pendulum.png").exists()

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

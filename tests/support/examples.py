"""A helper that runs the programs in the examples folder."""

import subprocess
import sys

from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


def run_example(name, folder, *args, typed=""):
    """Run an example in `folder` with `typed` as its input, check that it saves a picture, and return its output."""
    command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, args)]
    done = subprocess.run(command, cwd=folder, input=typed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return done.stdout

"""Helpers that run Python in other processes."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.paths import TESTS


def run_python(source, **env):
    """Run `source` in a new interpreter with extra environment variables, and return what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env={**os.environ, **env})
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def mpiexec(ranks, *args, **options):
    """Run Python as an MPI job with `ranks` processes. The gforker launcher opens no network port."""
    command = [Path(sys.executable).with_name("mpiexec.gforker"), "-n", ranks, sys.executable, *args]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the test uses system calls of Linux")


def run_job(name, *args):
    """Run a script from tests/jobs, and return the JSON that it prints."""
    command = [sys.executable, TESTS / "jobs" / f"{name}.py", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)

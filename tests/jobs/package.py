"""Install the package outside the checkout, as a user would, and try it there."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import jedi

ROOT = Path(__file__).resolve().parents[2]
MOST_MEGABYTES = 330
# A call that needs each extra. Without the extra, its error must name the command that installs it.
EXTRAS = {
    "gpu": "wg.ones(2, device='webgpu').sum().item()",
    "xla": "wg.ones(2, device='xla').sum().item()",
    "sparse": "wg.sparse_jacobian(wg.sin)(wg.ones(2))",
    "draw": "wg.debug.draw(wg.ones(2))",
    "mpi": "import os; os.environ['PMI_SIZE'] = '2'; wg.distributed.init()",
}
INSTALLED = EXTRAS | {"mpi": "import mpi4py", "examples": "import matplotlib", "pretrained": "import tokenizers"}


def run(*command, **options):
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), env=settings, **{"check": True, **options})


def create_environment(python, name, *requirements):
    """Create or replace a virtual environment with `requirements`, and return its interpreter."""
    run(python, "-m", "venv", "--clear", name)
    interpreter = Path(name, "Scripts" if os.name == "nt" else "bin", "python").absolute()
    run(interpreter, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *requirements)
    return interpreter


def train(python, what):
    files = [path for path in python.parents[1].rglob("*") if path.is_file() and not path.is_symlink()]
    megabytes = sum(path.stat().st_size for path in files) / 1e6
    print(f"{what}: {megabytes:.0f} MB, ", end="", flush=True)
    run(python, "-W", "error", "user.py")
    assert megabytes <= MOST_MEGABYTES


def check_editors(python):
    run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "user.py")
    run(sys.executable, "-m", "pyright", "--pythonpath", python, "user.py")
    script = jedi.Script("import wengert as wg\nwg.ones(2).", environment=jedi.create_environment(python, safe=False))
    assert {"backward", "reshape", "grad"} <= {x.name for x in script.complete()}


def main(options):
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT, capture_output=True)
    (wheel,) = Path("dist").absolute().glob("*.whl")
    shutil.copy(Path(__file__).with_name("user.py"), "user.py")
    for base in options.python:
        if options.git:
            train(create_environment(base, "venv", f"git+{ROOT.as_uri()}"), f"{base}, from git")
        train(python := create_environment(base, "venv", wheel), f"{base}, from the wheel")
    for extra, use in EXTRAS.items():
        failed = run(python, "-c", f"import wengert as wg; {use}", check=False, capture_output=True, text=True)
        assert f"pip install 'wengert[{extra}]'" in failed.stderr, failed.stderr
    check_editors(python)
    for extra, use in INSTALLED.items() if options.extras else ():
        run(create_environment(options.python[0], "venv", f"{wheel}[{extra}]"), "-c", f"import wengert as wg; {use}")
        print(f"the extra {extra} works alone", flush=True)
    if options.oldest:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        oldest = lambda names: [re.sub(r">=([\d.]+).*", r"==\1", x) for x in names if not x.startswith("wengert")]
        train(
            create_environment(options.python[0], "venv", wheel, *oldest(project["dependencies"])),
            "the oldest dependencies",
        )
        for extra, use in INSTALLED.items():
            python = create_environment(
                options.python[0], "venv", f"{wheel}[{extra}]", *oldest(project["optional-dependencies"][extra])
            )
            run(python, "-c", f"import wengert as wg; {use}")
            print(f"the oldest of the extra {extra} works", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", default=[sys.executable], help="the interpreters to try")
    parser.add_argument("--git", action="store_true", help="also install the last commit by its URL")
    parser.add_argument("--extras", action="store_true", help="also install each extra alone")
    parser.add_argument("--oldest", action="store_true", help="also try the lower bounds of the dependencies")
    arguments, before = parser.parse_args(), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            main(arguments)
        finally:
            os.chdir(before)

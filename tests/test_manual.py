"""The manual's code is run, the names that it mentions exist, and its reference is complete."""

import ast
import functools
import json
import re

import matplotlib
import matplotlib.pyplot as plt
import pytest

import wengert as wg
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOK = ROOT / "examples" / "tour.ipynb"


def read(path):
    return path.read_text(encoding="utf-8")


def title(path):
    return path.relative_to(ROOT).as_posix()


def code_cells():
    return [cell for cell in json.loads(read(NOTEBOOK))["cells"] if cell["cell_type"] == "code"]


def run_cell(source, names):
    """Run a notebook cell, and return the value of its last line, which Jupyter would show."""
    module = ast.parse(source)
    last = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else None
    exec(compile(module, NOTEBOOK.name, "exec"), names)
    return None if last is None else eval(compile(ast.Expression(last), NOTEBOOK.name, "eval"), names)


@pytest.mark.heavy
def test_the_notebook_plots_and_draws(monkeypatch):
    matplotlib.use("agg")
    figures, names = [], {}

    def show():
        figures.append(plt.gcf())
        plt.gcf().canvas.draw()
        plt.close()

    monkeypatch.setattr(plt, "show", show)
    with matplotlib.rc_context():
        shown = [run_cell("".join(cell["source"]), names) for cell in code_cells()]
    (svg,) = [x._repr_svg_() for x in shown if hasattr(x, "_repr_svg_")]
    assert svg.startswith("<svg")
    assert "weight" in svg
    assert [[len(axes.lines) for axes in figure.axes] for figure in figures] == [[3], [1, 2]]
    assert names["losses"][-1] < 0.02


def test_the_notebook_is_stored_small_and_with_its_pictures():
    outputs = [output for cell in code_cells() for output in cell["outputs"]]
    assert {output["output_type"] for output in outputs} <= {"display_data", "execute_result"}
    assert {"image/png", "image/svg+xml"} <= {kind for output in outputs for kind in output["data"]}
    assert NOTEBOOK.stat().st_size < 150_000


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_all_python_is_in_blocks_that_are_run(page):
    """The only exception is a quotation from the library's source, which must be exact."""
    for language, code in re.findall(r"^ *```(\S*).*\n((?:.*\n)*?) *```$", read(page), re.MULTILINE):
        assert language, f"name the language of:\n{code}"
        if language.lower() in {"python", "python3", "py"}:
            is_quoted = any(code in read(path) for path in (ROOT / "src").rglob("*.py"))
            assert is_quoted, f"make this a pycon block:\n{code}"
        assert language != "pycon" or code.lstrip().startswith(">>> "), f"without prompts this is not run:\n{code}"


def exists(name):
    try:
        functools.reduce(getattr, name.split("."), wg)
    except AttributeError:
        return False
    return True


@pytest.mark.parametrize("library", ["pytorch", "tensorflow", "jax"])
def test_the_names_in_the_porting_tables_exist(library):
    names = set(re.findall(r"\bwg\.(\w+(?:\.\w+)*)", read(ROOT / "docs" / "porting" / f"{library}.md")))
    assert names
    assert sorted(name for name in names if not exists(name)) == []


def test_the_reference_has_every_public_name():
    """A submodule's entry lists its `__all__`, so only the top level can fall behind."""
    text = "".join(read(page) for page in PAGES if page.parent.name == "reference")
    assert set(wg.__all__) - set(re.findall(r"(?:^::: |`)wengert\.(\w+)(?:$|`)", text, re.MULTILINE)) == set()


def test_the_files_that_the_architecture_page_names_exist():
    paths = set(re.findall(r"[` ](\w+/[\w/]+\.py)\b", read(ROOT / "docs" / "architecture.md")))
    assert len(paths) > 20
    assert sorted(x for x in paths if not (ROOT / x).exists() and not (ROOT / "src" / "wengert" / x).exists()) == []

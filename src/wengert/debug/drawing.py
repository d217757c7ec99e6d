"""Pictures of graphs, laid out by Graphviz."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from wengert.core.ir.program import Program
from wengert.debug import graphs
from wengert.tensors.tensor import Tensor
from wengert.utils.extras import require
from wengert.utils.files import atomic_write

_LONGEST = 60  # characters of a line in a box
_COLOURS = {"source": "#d6e8fa", "light": "#f4f4f4", "heavy": "#fde7c4", "folded": "#e7dcf5"}
_STYLE = """ranksep=0.3 nodesep=0.3 bgcolor=white
node [shape=box style="rounded,filled" fontname=Helvetica fontsize=11 height=0.4]
edge [color="#666666" arrowsize=0.7]"""
_LAYOUT = """import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format="svg", prog="dot"))"""


class Drawing:
    """A picture that shows inline in Jupyter."""

    def __init__(self, svg: str) -> None:
        self._svg = svg

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as an SVG file, which a browser opens."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"save: a drawing is SVG, so its name must end in .svg, not {os.fspath(path)!r}")
        with atomic_write(path) as draft:
            draft.write_text(self._svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self._svg

    def __repr__(self) -> str:
        return '<a drawing; save("graph.svg") writes it>'


def _as_text(line: str) -> str:
    """So that Graphviz finds no escape, entity or markup in it, and XML no character that it forbids."""
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line[:_LONGEST]) + "..." * (len(line) > _LONGEST)
    return line.replace("\\", "\\\\").replace("&", "&amp;").replace("<", "&lt;").replace('"', "&quot;")


def draw(x: Tensor | Program, /) -> Drawing:
    """The history of a tensor, or a program from `make_program`, with its ops, shapes and names.

    Beyond 40 boxes, chains of elementwise ops become one, and beyond 80 so does the middle. It needs the extra `draw`.

    >>> w = wg.Variable([1.0, 2.0], name="w")
    >>> wg.debug.draw(wg.tanh(w).sum())
    <a drawing; save("graph.svg") writes it>
    """
    if not isinstance(x, Tensor | Program):
        raise TypeError(f"draw: expected a tensor, or a program from wg.make_program(f)(*args), not {type(x).__name__}")
    require("pygraphviz", "draw", "draw")
    boxes = graphs.folded(graphs.of_history(x) if isinstance(x, Tensor) else graphs.of_program(x))
    numbers = {box: n for n, box in enumerate(boxes)}
    lines = [
        f'{n} [label="{_as_text(box.title)}\\n{_as_text(box.detail)}" fillcolor="{_COLOURS[box.role]}" '
        f"penwidth={2.5 if box.is_result else 0.7}]"
        for box, n in numbers.items()
    ]
    lines += [f"{numbers[parent]} -> {n}" for box, n in numbers.items() for parent in box.parents]
    return Drawing(_laid_out("\n".join(["digraph wengert {", _STYLE, *lines, "}"])))


def _laid_out(graph: str) -> str:
    """In another process: the X libraries in Graphviz's wheel make a Vulkan driver crash that is loaded after them."""
    settings = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", _LAYOUT], input=graph.encode(), capture_output=True, env=settings)
    if done.returncode:
        raise RuntimeError(f"draw: Graphviz has failed: {done.stderr.decode(errors='replace')[-500:]}")
    svg = done.stdout.decode()
    return svg[svg.index("<svg") :]

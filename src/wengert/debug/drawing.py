"""`draw`, which renders a graph as SVG with Graphviz. `graphs.py` makes a *box* of each op and input."""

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

_MAX_LABEL_LENGTH = 60  # characters in one line of a box
# By kind of box: an input, a cheap op (elementwise or a view), any other op, or the hidden middle of a large graph.
_COLORS = {"source": "#d6e8fa", "light": "#f4f4f4", "heavy": "#fde7c4", "collapsed": "#e7dcf5"}
_STYLE = """ranksep=0.3 nodesep=0.3 bgcolor=white
node [shape=box style="rounded,filled" fontname=Helvetica fontsize=11 height=0.4]
edge [color="#666666" arrowsize=0.7]"""
_LAYOUT_SCRIPT = """import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format="svg", prog="dot"))"""


class Drawing:
    """A picture of a graph, as `draw` returns it. Jupyter shows it inline."""

    def __init__(self, svg: str) -> None:
        self._svg = svg

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to `path`, which must end in `.svg`. Any browser can open the file."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"save: a drawing is SVG, so its name must end in .svg, not {os.fspath(path)!r}")
        with atomic_write(path) as draft:
            draft.write_text(self._svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self._svg

    def __repr__(self) -> str:
        return '<a drawing; save("graph.svg") writes it>'


def draw(x: Tensor | Program, /) -> Drawing:
    """Draw the autograd graph of a tensor, or a traced program, with its ops, shapes and the names of its Variables.

    In a graph of more than 40 boxes, each chain of elementwise ops and views is collapsed into one box. If more than 80
    boxes remain, the middle of the graph is collapsed too. This function needs `pip install 'wengert[draw]'`.

    Args:
        x: A tensor, or a program from `wg.make_program(f)(*args)`.

    Returns:
        A picture that Jupyter shows inline. Its method `save` writes an SVG file.

    >>> w = wg.Variable([1.0, 2.0], name="w")
    >>> wg.debug.draw(wg.tanh(w).sum())
    <a drawing; save("graph.svg") writes it>
    """
    if not isinstance(x, Tensor | Program):
        raise TypeError(f"draw: expected a tensor, or a program from wg.make_program(f)(*args), not {type(x).__name__}")
    require("pygraphviz", extra="draw", caller="draw")
    boxes = graphs.boxes_of_history(x) if isinstance(x, Tensor) else graphs.boxes_of_program(x)
    return Drawing(_render_svg(_to_dot(graphs.collapse(boxes))))


def _to_dot(boxes: list[graphs.GraphBox]) -> str:
    """Return the graph in Graphviz's DOT language."""
    ids = {box: n for n, box in enumerate(boxes)}
    nodes = [
        f'{ids[box]} [label="{_escape_label(box.title)}\\n{_escape_label(box.detail)}" fillcolor="{_COLORS[box.kind]}" '
        f"penwidth={2.5 if box.is_result else 0.7}]"
        for box in boxes
    ]
    edges = [f"{ids[parent]} -> {ids[box]}" for box in boxes for parent in box.parents]
    return "\n".join(["digraph wengert {", _STYLE, *nodes, *edges, "}"])


def _escape_label(text: str) -> str:
    """Shorten `text`, and escape whatever Graphviz would read as markup or XML would forbid."""
    label = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_MAX_LABEL_LENGTH])
    if len(text) > _MAX_LABEL_LENGTH:
        label += "..."
    return label.replace("\\", "\\\\").replace("&", "&amp;").replace("<", "&lt;").replace('"', "&quot;")


def _render_svg(dot: str) -> str:
    # Graphviz runs in another process, because its wheel bundles X11 libraries that crash a Vulkan driver loaded later.
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, "-c", _LAYOUT_SCRIPT], input=dot.encode(), capture_output=True, env=env)
    if process.returncode:
        raise RuntimeError(f"draw: Graphviz has failed: {process.stderr.decode(errors='replace')[-500:]}")
    svg = process.stdout.decode()
    return svg[svg.index("<svg") :]

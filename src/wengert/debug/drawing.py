"""Pictures of graphs, laid out by Graphviz."""

from __future__ import annotations

import os
from pathlib import Path

from wengert.core.extras import require
from wengert.core.files import replacing
from wengert.core.program import Program
from wengert.debug import graphs
from wengert.tensors.tensor import Tensor

_LONGEST = 60  # characters of a line in a box
_COLOURS = {"source": "#d6e8fa", "light": "#f4f4f4", "heavy": "#fde7c4", "folded": "#e7dcf5"}


class Drawing:
    """A picture that shows inline in Jupyter."""

    def __init__(self, svg: str) -> None:
        self._svg = svg

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as an SVG file, which a browser opens."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"save: a drawing is SVG, so its name must end in .svg, not {os.fspath(path)!r}")
        with replacing(path) as draft:
            draft.write_text(self._svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self._svg

    def __repr__(self) -> str:
        return '<a drawing; save("graph.svg") writes it>'


def _as_text(line: str) -> str:
    """So that Graphviz finds no escape, entity or markup in it, and XML no character that it forbids."""
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line[:_LONGEST]) + "..." * (len(line) > _LONGEST)
    return line.replace("\\", "\\\\").replace("&", "&amp;").replace("<", "&lt;")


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
    from pygraphviz import AGraph

    graph = AGraph(directed=True, name="graph", ranksep=0.3, nodesep=0.3, bgcolor="white")
    graph.node_attr.update(shape="box", style="rounded,filled", fontname="Helvetica", fontsize=11, height=0.4)
    graph.edge_attr.update(color="#666666", arrowsize=0.7)
    boxes = graphs.folded(graphs.of_history(x) if isinstance(x, Tensor) else graphs.of_program(x))
    numbers = {box: n for n, box in enumerate(boxes)}
    for box, n in numbers.items():
        label = f"{_as_text(box.title)}\\n{_as_text(box.detail)}"
        graph.add_node(n, label=label, fillcolor=_COLOURS[box.role], penwidth=2.5 if box.is_result else 0.7)
    graph.add_edges_from((numbers[parent], n) for box, n in numbers.items() for parent in box.parents)
    svg: str = graph.draw(format="svg", prog="dot").decode()
    return Drawing(svg[svg.index("<svg") :])

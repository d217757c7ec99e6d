"""The table that a module prints as."""

from collections import Counter
from collections.abc import Callable

from wengert.nn.holdings import Path
from wengert.nn.layout import Composite, Role, Walk
from wengert.tensors.restorable import dotted
from wengert.tensors.tensor import Tensor


def table(walk: Walk, settings: Callable[[Composite], str]) -> str:
    owned: dict[Path, list[tuple[str, Tensor]]] = {path: [] for path, _ in walk.modules}
    totals: Counter[Role] = Counter()
    for path, leaf, role in zip(walk.paths, walk.leaves, walk.roles, strict=True):
        if isinstance(leaf, Tensor) and role is not Role.CONSTANT:
            depth = max(n for n in range(len(path)) if path[:n] in owned)
            owned[path[:depth]].append((dotted(path[depth:]), leaf))
            totals[role] += leaf.size
    rows = []
    for path, module in walk.modules:
        details = ", ".join(filter(None, [settings(module), module.name and f"name={module.name!r}"]))
        kind = type(module).__name__ + f"({details})" * bool(details)
        shapes = ", ".join(f"{name} {x.shape}" for name, x in owned[path]) if module._is_built() else "not built"
        count = sum(x.size for _, x in owned[path])
        rows.append((f"  {dotted(path)}: {kind}" if path else kind, shapes, f"{count:,}" * bool(count)))
    a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [f"{label:{a}}  {shapes:{b}}  {count:>{c}}".rstrip() for label, shapes, count in rows]
    words = {Role.PARAMETER: "trainable", Role.FROZEN: "frozen", Role.STATE: "of state"}
    counts = [f"{totals[role]:,} {word}" for role, word in words.items() if totals[role]]
    is_whole = all(module._is_built() for _, module in walk.modules)
    return "\n".join(lines + [", ".join(counts) + " so far" * (not is_whole)] * bool(counts))

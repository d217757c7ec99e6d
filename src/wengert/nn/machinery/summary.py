"""Formats the table of layers, shapes and parameter counts that `print(model)` shows."""

from collections import Counter
from collections.abc import Callable

from wengert.nn.machinery.holder_search import AccessPath
from wengert.nn.machinery.layout import ModuleBase, Role, Walk
from wengert.tensors.restorable import state_key
from wengert.tensors.tensor import Tensor

_TOTAL_LABELS = {Role.PARAMETER: "trainable", Role.FROZEN: "frozen", Role.STATE: "of state"}


def format_summary(walk: Walk, extra_repr: Callable[[ModuleBase], str]) -> str:
    """Return a row for each module and a line of totals.

    Args:
        walk: Lists the model's submodules and tensors. Each has a path such as `(".body", "[0]", ".weight")`, and each
            tensor has a role: trainable parameter, frozen parameter, state such as a running mean, or constant.
        extra_repr: Gives the text that follows the name of a module's class.
    """
    tensors_by_module: dict[AccessPath, list[tuple[str, Tensor]]] = {path: [] for path, _ in walk.modules}
    totals: Counter[Role] = Counter()
    for path, leaf, role in zip(walk.paths, walk.leaves, walk.roles, strict=True):
        if isinstance(leaf, Tensor) and role is not Role.CONSTANT:
            # A tensor is shown in the row of the innermost module on its path.
            owner_depth = max(n for n in range(len(path)) if path[:n] in tensors_by_module)
            tensors_by_module[path[:owner_depth]].append((state_key(path[owner_depth:]), leaf))
            totals[role] += leaf.size

    rows = [_row(path, module, extra_repr(module), tensors_by_module[path]) for path, module in walk.modules]
    label_width, shapes_width, count_width = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        f"{label:{label_width}}  {shapes:{shapes_width}}  {count:>{count_width}}".rstrip()
        for label, shapes, count in rows
    ]
    footer = ", ".join(f"{totals[role]:,} {label}" for role, label in _TOTAL_LABELS.items() if totals[role])
    if footer:
        lines.append(f"{footer} so far" if any(walk.unbuilt_layers()) else footer)
    return "\n".join(lines)


def _row(
    path: AccessPath, module: ModuleBase, arguments: str, tensors: list[tuple[str, Tensor]]
) -> tuple[str, str, str]:
    """Return the module's label, the shapes of its own tensors, and the number of their elements."""
    details = ", ".join(filter(None, [arguments, module.name and f"name={module.name!r}"]))
    label = f"{type(module).__name__}({details})" if details else type(module).__name__
    if path:
        label = f"  {state_key(path)}: {label}"
    is_built = module._uninitialized is None  # a layer creates its weights on its first call
    shapes = ", ".join(f"{name} {x.shape}" for name, x in tensors) if is_built else "not built"
    count = sum(x.size for _, x in tensors)
    return label, shapes, f"{count:,}" if count else ""

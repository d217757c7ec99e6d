"""Labels that identify a model, an optimizer or a variable across the ranks.

The ranks (processes) compare the labels before they average gradients. That catches ranks that average for different
models, even if those models have equal shapes and weights. An id would differ between processes, so a label is based on
an order that all ranks share.
"""

from wengert.tensors.cell import TOP_LEVEL_TAG
from wengert.tensors.tensor import Tensor
from wengert.utils.weak_identity_map import WeakIdentityMap


class ModelLabels:
    """The labels that have been assigned in this process."""

    def __init__(self) -> None:
        self._labels = WeakIdentityMap[object, str]()
        self._registered_count = 0
        self._previous_variable_time = -1  # the creation time of the most recently labeled variable

    def register(self, x: object) -> None:
        """Give `x` the next number, unless it has a label. All ranks must register their objects in the same order."""
        if self._labels.get(x) is None:
            self._registered_count += 1
            self._labels[x] = f"{type(x).__name__} number {self._registered_count}"

    def describe(self, *objects: object) -> str | None:
        """Return the labels of the objects as one text, or None if none of them has a label."""
        return " with ".join(filter(None, map(self._label_of, objects))) or None

    def _label_of(self, x: object) -> str | None:
        # All ranks create their variables in the same order. So a variable that was never registered is labeled by
        # whether it was created before or after the previous such variable. Here a variable is an autograd leaf, a
        # node without parents, outside all transforms.
        node = None
        if isinstance(x, Tensor) and x._tag is TOP_LEVEL_TAG:  # The tensor was created outside all transforms.
            node = TOP_LEVEL_TAG.recorder.node_of(x._value)
        if node is not None and not node.parents and self._labels.get(x) is None:
            age = "older" if node.time < self._previous_variable_time else "newer"
            self._labels[x] = f"a variable that is {age} than the previously averaged variable"
            self._previous_variable_time = node.time
        return self._labels.get(x)


model_labels = ModelLabels()

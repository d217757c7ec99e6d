"""The slots of each parameter."""

from collections.abc import Mapping

from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.bindings import Watched
from wengert.utils.weak_identity_map import WeakIdentityMap

Slots = dict[str, Tensor]


class SlotTable(Watched):
    """Keeps a parameter's slots for as long as anything else keeps the parameter, which may return to the model."""

    def __init__(self, slots: Mapping[Tensor, Slots]) -> None:
        self._table = WeakIdentityMap[Tensor, Slots]()
        self._slots = self._table.values  # `jit` guards these, and not the keys, which its traces would keep alive
        for parameter, own in slots.items():
            self[parameter] = own

    def get(self, parameter: Tensor) -> Slots | None:
        return self._slots.get(id(parameter))

    def __setitem__(self, parameter: Tensor, slots: Slots) -> None:
        self._table[parameter] = slots

    def as_dict(self) -> dict[Tensor, Slots]:
        return dict(self._table.items())

    def __reduce__(self) -> tuple[object, ...]:
        return SlotTable, (self.as_dict(),)

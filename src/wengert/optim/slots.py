"""The slots of each parameter."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from wengert.api.bindings import Watched
from wengert.tensors.tensor import Tensor

Slots = dict[str, Tensor]


class _Parameter:
    """Hides a weak reference from `jit`, whose traces would keep its target alive."""

    def __init__(self, reference: weakref.ref[Tensor]) -> None:
        self.reference = reference


class SlotTable(Watched):
    """Keeps a parameter's slots for as long as anything else keeps the parameter, which may return to the model.

    A `WeakKeyDictionary` would compare its keys with `==`, which for tensors is elementwise.
    """

    def __init__(self, slots: Mapping[Tensor, Slots]) -> None:
        self._slots: dict[int, Slots] = {}
        self._parameters: dict[int, _Parameter] = {}
        for parameter, own in slots.items():
            self[parameter] = own

    def get(self, parameter: Tensor) -> Slots | None:
        return self._slots.get(id(parameter))

    def __setitem__(self, parameter: Tensor, slots: Slots) -> None:
        key, table = id(parameter), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := table()) is not None:
                del alive._slots[key], alive._parameters[key]

        self._parameters.setdefault(key, _Parameter(weakref.ref(parameter, forget)))
        self._slots[key] = slots

    def as_dict(self) -> dict[Tensor, Slots]:
        alive = [x.reference() for x in list(self._parameters.values())]
        return {x: self._slots[id(x)] for x in alive if x is not None}

    def __reduce__(self) -> tuple[object, ...]:
        return SlotTable, (self.as_dict(),)

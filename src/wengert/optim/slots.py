"""Optimizer state. As in Keras, a *slot* is a tensor that an optimizer keeps for one parameter, such as a momentum."""

from collections.abc import Mapping

from wengert.core.values import ArrayType
from wengert.tensors.cell import tag_of
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.bindings import Guarded
from wengert.transforms.jit.tracing import tracing_frames
from wengert.utils.weak_identity_map import WeakIdentityMap

Slots = dict[str, Tensor]  # the slots of one parameter, by name
SlotSpec = tuple[ArrayType, float]  # the shape and dtype of a slot, and the value that fills it before the first step

# The slot with the float32 master copy of a half-precision parameter. A saved state may lack it, because the copy can
# be made again from the parameter.
MASTER = "master"
STEP = "step"  # The slot that counts the updates of its parameter. It is an integer scalar.


class SlotTable(Guarded):
    """The slots of all parameters.

    Parameters are held weakly. So the slots of a layer that was taken out of the model are freed together with that
    layer, and are still there if the layer is put back. The base class `Guarded` makes `jit` guard the attributes.
    """

    def __init__(self, slots_by_parameter: Mapping[Tensor, Slots]) -> None:
        self._table = WeakIdentityMap[Tensor, Slots]()
        # `jit` guards this dict, whose keys are ids. A guard on the parameters themselves would keep them alive.
        self._slots_by_id = self._table.values
        for parameter, slots in slots_by_parameter.items():
            self[parameter] = slots

    def get(self, parameter: Tensor) -> Slots | None:
        return self._slots_by_id.get(id(parameter))

    def __setitem__(self, parameter: Tensor, slots: Slots) -> None:
        self._table[parameter] = slots
        # Adding a key while `jit` traces would make the trace stale. For a parameter from outside all transforms, the
        # new slots are ordinary inputs of the jitted step, so later calls can reuse that trace.
        if tag_of(parameter) is thread_state.frame.stack()[-1].tag:
            for frame in tracing_frames():
                frame.assumptions.accept_new_key(self._slots_by_id, id(parameter))

    def as_dict(self) -> dict[Tensor, Slots]:
        return dict(self._table.items())

    def __reduce__(self) -> tuple[object, ...]:
        return SlotTable, (self.as_dict(),)

"""Recurrent cells, and the layers that run one along a sequence in a compiled loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from wengert.arrays.creation import arange, ones, zeros
from wengert.arrays.elementwise import tanh, where
from wengert.arrays.indexing import integers
from wengert.arrays.precision import rounded_once
from wengert.arrays.shaping import concat, moveaxis, split
from wengert.core.dtypes import DTypeLike
from wengert.core.shapes import Shape, as_positive_int
from wengert.core.tree import Tree
from wengert.nn import initializers
from wengert.nn.activations import sigmoid
from wengert.nn.basic import dense
from wengert.nn.conventions import at_most, positionals
from wengert.nn.initializers import Initializer
from wengert.nn.layer import Spec, Weighted
from wengert.nn.module import MisfitError
from wengert.ops.gathering import checked
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.transforms.control import scan
from wengert.transforms.jit.compiled import Compiled

State = Sequence[Tensor]  # with the output first
# From the input's part of the gates, the state, and the hidden state's weight and bias.
Step = Callable[[Tensor, State, Tensor, Tensor | None], list[Tensor]]


def _lstm_step(driven: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    enters, stays, new, shows = split(driven + dense(state[0], weight, bias), 4, -1)
    memory = sigmoid(stays) * state[1] + sigmoid(enters) * tanh(new)
    return [sigmoid(shows) * tanh(memory), memory]


def _gru_step(driven: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    (reset, stays, new), own = split(driven, 3, -1), split(dense(state[0], weight, bias), 3, -1)
    candidate = tanh(new + sigmoid(reset + own[0]) * own[2])
    return [candidate + sigmoid(stays + own[1]) * (state[0] - candidate)]


@rounded_once
def lstm_cell(
    x: ArrayLike,
    state: Sequence[ArrayLike],
    input_weight: ArrayLike,
    hidden_weight: ArrayLike,
    bias: ArrayLike | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """One step from `state = (h, c)`, giving `(h, (h, c))`. The weights' columns are the gates i, f, g and o."""
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(f"lstm_cell: state must be the pair (h, c), not {state!r:.60}")
    h, c, weight = (as_tensor(part, "lstm_cell") for part in (*state, hidden_weight))
    h, c = _lstm_step(dense(x, input_weight, bias), [h, c], weight, None)
    return h, (h, c)


@rounded_once
def gru_cell(
    x: ArrayLike,
    state: ArrayLike,
    input_weight: ArrayLike,
    hidden_weight: ArrayLike,
    bias: ArrayLike | None = None,
    hidden_bias: ArrayLike | None = None,
) -> tuple[Tensor, Tensor]:
    """One step from the state `h`, giving `(h, h)`. The columns are the gates r, z and n; r acts after the product."""
    h, weight = as_tensor(state, "gru_cell"), as_tensor(hidden_weight, "gru_cell")
    own = None if hidden_bias is None else as_tensor(hidden_bias, "gru_cell")
    (h,) = _gru_step(dense(x, input_weight, bias), [h], weight, own)
    return h, h


@rounded_once
def _one_step(step: Step, x: Tensor, state: State, weights: Sequence[Tree]) -> list[Tensor]:
    input_weight, bias, *own = weights
    return step(dense(x, input_weight, bias), state, *own)


@rounded_once
def _along(
    step: Step, reverse: bool, x: Tensor, state: list[Tensor], lengths: Tensor | None, weights: Sequence[Tree]
) -> tuple[Tensor, list[Tensor]]:
    input_weight, bias, *own = weights
    x, count = moveaxis(x, -2, 0), x.shape[-2]
    is_real = None
    if lengths is not None:
        message = f"lengths must lie from 0 to the {count} steps of the input, but one is {{}}"
        ends = wrap(checked(to_value(lengths, "lengths"), 0, count, ValueError, message))
        is_real = (arange(count).reshape(count, *[1] * ends.ndim) < ends)[..., None]
        x = where(is_real, x, 0)

    def advance(old: list[Tensor], element: tuple[Tensor, Tensor | None]) -> tuple[list[Tensor], Tensor]:
        driven, is_on = element
        new = step(driven, old, *own)
        if is_on is None:
            return new, new[0]
        return [where(is_on, a, b) for a, b in zip(new, old, strict=True)], where(is_on, new[0], 0)

    last, outputs = scan(advance, state, (dense(x, input_weight, bias), is_real), reverse=reverse)
    return moveaxis(outputs, 0, -2), last


_compiled = Compiled(_along, (0, 1), ours="recurrence")


def _open_forget_gate(key: ArrayLike, shape: Shape, dtype: DTypeLike | None) -> Tensor:
    units = shape[0] // 4
    return concat([zeros(units, dtype=dtype), ones(units, dtype=dtype), zeros(2 * units, dtype=dtype)])


class Recurrent(Weighted):
    input_weight: Tensor
    hidden_weight: Tensor
    bias: Tensor | None
    hidden_bias: Tensor | None
    _is_lstm: ClassVar[bool]

    @positionals(at_most(1, "pass only the number of units, and input_size= by keyword"))
    def __init__(
        self,
        units: int,
        *,
        bias: bool = True,
        weight_init: Initializer | None = None,
        input_size: int | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.units = as_positive_int(units, self._caller, "units")
        self._will_start(bias, weight_init)
        super().__init__(input_size, name, dtype)

    def _specs(self, size: int) -> dict[str, Spec | None]:
        width = self.units * (4 if self._is_lstm else 3)
        bias = Spec((width,), _open_forget_gate if self._is_lstm else initializers.zeros) if self._has_bias else None
        return {
            "input_weight": Spec((size, width), self._weight_init),
            "hidden_weight": Spec((self.units, width), initializers.orthogonal()),
            "bias": bias,
            "hidden_bias": None if self._is_lstm else bias,
        }

    def _settings(self) -> str:
        return str(self.units)

    @property
    def _step(self) -> Step:
        return _lstm_step if self._is_lstm else _gru_step

    @property
    def _weights(self) -> Sequence[Tensor | None]:
        return self.input_weight, self.bias, self.hidden_weight, self.hidden_bias

    def _state(self, given: Tree, batch: Shape) -> list[Tensor]:
        shape, count = (*batch, self.units), 1 + self._is_lstm
        if given is None:
            return [zeros(shape, dtype=self.dtype, device=self.hidden_weight.device) for _ in range(count)]
        parts = given if self._is_lstm and isinstance(given, tuple | list) else [given]
        state = [wrap(to_value(part, self._caller, self.dtype)) for part in parts]
        if (shapes := [part.shape for part in state]) != [shape] * count:
            wanted = f"a pair (h, c), each of shape {shape}" if self._is_lstm else str(shape)
            raise MisfitError(self, f"got a state of shape {' and '.join(map(str, shapes))}, but wants {wanted}")
        return state

    def _public(self, state: State) -> Tree:
        return tuple(state) if self._is_lstm else state[0]


class Cell(Recurrent):
    def forward(self, x: ArrayLike, state: Tree = None) -> tuple[Tensor, Tree]:
        x = self._sized(x, "...", "features")
        new = _one_step(self._step, x, self._state(state, x.shape[:-1]), self._weights)
        return new[0], self._public(new)


class Unrolled(Recurrent):
    def forward(
        self, x: ArrayLike, state: Tree = None, *, lengths: ArrayLike | None = None, reverse: bool = False
    ) -> tuple[Tensor, Tree]:
        x = self._sized(x, "...", "steps", "features")
        batch, ends = x.shape[:-2], None if lengths is None else wrap(integers(lengths, self._caller, "lengths"))
        if ends is not None and ends.shape != batch:
            raise MisfitError(self, f"got lengths of shape {ends.shape}, but an input of shape {x.shape} wants {batch}")
        outputs, last = _compiled(self._step, bool(reverse), x, self._state(state, batch), ends, self._weights)
        return outputs, self._public(last)


class LSTMCell(Cell):
    """`cell(x, state=None)` takes `(..., features)` and gives `(h, (h, c))`.

    `input_weight` starts Glorot-uniform, `hidden_weight` orthogonal, and `bias` at 1 for the forget gate and else at 0.
    """

    _is_lstm = True


class GRUCell(Cell):
    """`cell(x, state=None)` takes `(..., features)` and gives `(h, h)`."""

    _is_lstm = False


class LSTM(Unrolled):
    """An `LSTMCell` along `(..., steps, features)`. It gives the outputs of all steps, and the last `(h, c)`.

    Past an example's entry in `lengths` its outputs are 0 and its state stands still. With `reverse` it reads each
    example from its end, and the outputs keep the order of the input.

    >>> outputs, (h, c) = wg.nn.LSTM(4)(wg.ones((2, 5, 3)), lengths=wg.tensor([5, 2]))
    >>> outputs.shape, h.shape
    ((2, 5, 4), (2, 4))
    """

    _is_lstm = True


class GRU(Unrolled):
    """Like `LSTM`, for a `GRUCell`. It gives the outputs and the last `h`."""

    _is_lstm = False

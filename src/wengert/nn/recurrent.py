"""LSTM and GRU cells, and the layers that run a cell along a sequence in a compiled loop.

Each step is split in two. The projection of the input, `x @ input_weight + bias`, does not depend on the state, so a
layer computes it for all time steps in one matrix product. Only the remainder runs in the loop.
If `lengths` is given, the products with `input_weight` and `hidden_weight` skip the sequences that have finished.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from wengert.arrays.creation import arange, ones, zeros
from wengert.arrays.elementwise import tanh, where
from wengert.arrays.masked_matmul import masked_matmul
from wengert.arrays.nn_primitives import (
    as_integer_tensor,
    as_strong_tensor,
    check_in_range,
    host_array,
    is_concrete_on_host,
    is_tracing,
    sigmoid,
)
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import concat, moveaxis, split
from wengert.core.devices import CPU
from wengert.core.dtypes import DTypeLike
from wengert.core.shapes import Shape, as_positive_int
from wengert.core.sizes.numbers import provably_equal
from wengert.core.tree import Tree
from wengert.nn import initializers
from wengert.nn.basic import dense
from wengert.nn.initializers import Initializer
from wengert.nn.layer import LazyLayer
from wengert.nn.machinery.uninitialized import VariableSpec, VariableSpecs
from wengert.nn.module import LayerError
from wengert.nn.positional_arguments import allow_at_most, on_positional_args
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms.control import scan
from wengert.transforms.jit.compiled import library_jit
from wengert.utils.arguments import as_flag

RecurrentState = list[Tensor]  # `[h, c]` for an LSTM and `[h]` for a GRU; `h` is also the output
RecurrentWeights = tuple[Tensor, Tensor | None, Tensor, Tensor | None]  # input weight and bias, hidden weight and bias
# Computes the new state from the projected input, the projected `h` and the old state.
RecurrentStep = Callable[[Tensor, Tensor, RecurrentState], RecurrentState]


def _lstm_step(projected_x: Tensor, projected_h: Tensor, state: RecurrentState) -> RecurrentState:
    _, c = state
    input_gate, forget_gate, candidate, output_gate = split(projected_x + projected_h, 4, -1)
    new_c = sigmoid(forget_gate) * c + sigmoid(input_gate) * tanh(candidate)
    return [sigmoid(output_gate) * tanh(new_c), new_c]


def _gru_step(projected_x: Tensor, projected_h: Tensor, state: RecurrentState) -> RecurrentState:
    (h,) = state
    x_reset, x_update, x_candidate = split(projected_x, 3, -1)
    h_reset, h_update, h_candidate = split(projected_h, 3, -1)
    candidate = tanh(x_candidate + sigmoid(x_reset + h_reset) * h_candidate)
    return [candidate + sigmoid(x_update + h_update) * (h - candidate)]


@computes_half_in_float32
def lstm_cell(
    x: ArrayLike,
    state: Sequence[ArrayLike],
    input_weight: ArrayLike,
    hidden_weight: ArrayLike,
    bias: ArrayLike | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Compute one step of an LSTM, and return the output and the new state, `(h, (h, c))`.

    The columns of the weights and the bias are in PyTorch's order: input gate, forget gate, candidate, output gate.

    Args:
        x: The input, `(..., features)`.
        state: The pair `(h, c)`, each of shape `(..., units)`.
        input_weight: `(features, 4 * units)`.
        hidden_weight: `(units, 4 * units)`.
        bias: `(4 * units,)`, or None.

    >>> state = wg.zeros((2, 5)), wg.zeros((2, 5))
    >>> output, state = wg.nn.lstm_cell(wg.ones((2, 3)), state, wg.ones((3, 20)), wg.ones((5, 20)))
    >>> output.shape
    (2, 5)
    """
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(f"lstm_cell: state must be the pair (h, c), not {state!r:.60}")
    h, c = (as_tensor(part, "lstm_cell") for part in state)
    hidden_weight = as_tensor(hidden_weight, "lstm_cell")
    h, c = _lstm_step(dense(x, input_weight, bias), dense(h, hidden_weight), [h, c])
    return h, (h, c)


@computes_half_in_float32
def gru_cell(
    x: ArrayLike,
    state: ArrayLike,
    input_weight: ArrayLike,
    hidden_weight: ArrayLike,
    bias: ArrayLike | None = None,
    hidden_bias: ArrayLike | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute one step of a GRU, and return the output and the new state, which are the same: `(h, h)`.

    The columns of the weights and the biases are in PyTorch's order: reset gate, update gate, candidate. As in PyTorch,
    the reset gate is applied after the product with `hidden_weight`.

    Args:
        x: The input, `(..., features)`.
        state: The hidden state `h`, `(..., units)`.
        input_weight: `(features, 3 * units)`.
        hidden_weight: `(units, 3 * units)`.
        bias: `(3 * units,)`, which is added to `x @ input_weight`, or None.
        hidden_bias: `(3 * units,)`, which is added to `h @ hidden_weight`, or None.

    >>> output, state = wg.nn.gru_cell(wg.ones((2, 3)), wg.zeros((2, 5)), wg.ones((3, 15)), wg.ones((5, 15)))
    >>> output.shape
    (2, 5)
    """
    h = as_tensor(state, "gru_cell")
    hidden_weight = as_tensor(hidden_weight, "gru_cell")
    hidden_bias = None if hidden_bias is None else as_tensor(hidden_bias, "gru_cell")
    (h,) = _gru_step(dense(x, input_weight, bias), dense(h, hidden_weight, hidden_bias), [h])
    return h, h


@computes_half_in_float32
def _run_one_step(step: RecurrentStep, x: Tensor, state: RecurrentState, weights: RecurrentWeights) -> RecurrentState:
    input_weight, bias, hidden_weight, hidden_bias = weights
    return step(dense(x, input_weight, bias), dense(state[0], hidden_weight, hidden_bias), state)


def _project(x: Tensor, weight: Tensor, is_active: Tensor | None) -> Tensor:
    """Multiply the rows of `x` where `is_active` by `weight`. A NaN in another row reaches no result or gradient."""
    return x @ weight if is_active is None else masked_matmul(x, weight, is_active)


def _add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@computes_half_in_float32
def _run_sequence(
    step: RecurrentStep,
    reverse: bool,
    x: Tensor,
    state: RecurrentState,
    limits: tuple[Tensor, Tensor] | None,
    weights: RecurrentWeights,
) -> tuple[Tensor, RecurrentState]:
    """Scan `step` over `(..., steps, features)`, and return the outputs of all steps and the final state.

    `limits` is None, or `(lengths, arange(n))`: the length of each sequence, and the `n` steps to run. No sequence is
    longer than `n`, and the outputs of the later steps are zeros.
    """
    input_weight, bias, hidden_weight, hidden_bias = weights
    num_steps = x.shape[-2]
    x = moveaxis(x, -2, 0)
    is_within_length = None
    if limits is not None:
        lengths, times = limits
        message = "lengths must lie from 0 to the {1} steps of the input, but one is {0}"
        lengths = check_in_range(lengths, num_steps, ValueError, message, "lengths", details=[num_steps])
        x = x[: times.shape[0]]
        is_within_length = (times.reshape(*times.shape, *[1] * lengths.ndim) < lengths)[..., None]

    def body(old_state: RecurrentState, inputs: tuple[Tensor, Tensor | None]) -> tuple[RecurrentState, Tensor]:
        projected_x, is_active = inputs
        projected_h = _project(old_state[0], hidden_weight, is_active)
        new_state = step(_add_bias(projected_x, bias), _add_bias(projected_h, hidden_bias), old_state)
        output = new_state[0]
        if is_active is None:
            return new_state, output
        carry = [where(is_active, new, old) for new, old in zip(new_state, old_state, strict=True)]
        return carry, where(is_active, output, 0)

    final_state, outputs = scan(
        body, state, (_project(x, input_weight, is_within_length), is_within_length), reverse=reverse
    )
    if not provably_equal(x.shape[0], num_steps):
        outputs = concat([outputs, zeros((num_steps - x.shape[0], *outputs.shape[1:]), dtype=outputs.dtype)])
    return moveaxis(outputs, 0, -2), final_state


# The loop runs compiled even in eager code, with the same code for all batch sizes and numbers of steps.
_jitted_run_sequence = library_jit(
    _run_sequence, "recurrence", (0, 1), dynamic={2: slice(-1), 3: slice(-1), 4: slice(None)}
)


def _steps_to_run(x: Tensor, lengths: Tensor) -> int:
    """Return how many steps of `x` to run: the longest of `lengths` if that is free to read, and otherwise all steps.

    Only eager code on the CPU can read the lengths without waiting, and run fewer steps without compiling again.
    """
    num_steps = x.shape[-2]
    if is_tracing() or x.device is not CPU or not is_concrete_on_host(lengths):
        return num_steps
    return min(int(host_array(lengths).max(initial=2)), num_steps)  # Fewer than 2 steps would compile again.


def _initial_lstm_bias(key: ArrayLike, shape: Shape, dtype: DTypeLike | None) -> Tensor:
    """Return 1 for the forget gate and 0 for the others, so that a new LSTM tends to keep its memory."""
    units = shape[0] // 4
    return concat([zeros(units, dtype=dtype), ones(units, dtype=dtype), zeros(2 * units, dtype=dtype)])


class RecurrentLayer(LazyLayer):
    """The base class of the LSTM and GRU layers and cells, which holds their weights and checks their state."""

    input_weight: Tensor
    hidden_weight: Tensor
    bias: Tensor | None
    hidden_bias: Tensor | None
    _is_lstm: ClassVar[bool]

    @on_positional_args(allow_at_most(1, "units", "pass only the units, as in {call}, and input_size= by keyword"))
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
        self.units = as_positive_int(units, self._class_name, "units")
        self._has_bias = as_flag(bias, self._class_name, "bias")
        super().__init__(input_size, name, dtype, weight_init)

    def _variable_specs(self, input_size: int) -> VariableSpecs:
        width = self.units * (4 if self._is_lstm else 3)
        bias_initializer = _initial_lstm_bias if self._is_lstm else initializers.zeros
        bias = VariableSpec((width,), bias_initializer) if self._has_bias else None
        return {
            "input_weight": VariableSpec((input_size, width)),
            "hidden_weight": VariableSpec((self.units, width), initializers.orthogonal()),
            "bias": bias,
            "hidden_bias": None if self._is_lstm else bias,
        }

    def _extra_repr(self) -> str:
        return str(self.units)

    @property
    def _step(self) -> RecurrentStep:
        return _lstm_step if self._is_lstm else _gru_step

    @property
    def _weights(self) -> RecurrentWeights:
        return self.input_weight, self.bias, self.hidden_weight, self.hidden_bias

    def _as_state(self, state: Tree, batch_shape: Shape) -> RecurrentState:
        """Check the user's state, and return it as a list of tensors. None stands for zeros."""
        shape = (*batch_shape, self.units)
        count = 2 if self._is_lstm else 1
        if state is None:
            return [zeros(shape, dtype=self.dtype, device=self.hidden_weight.device) for _ in range(count)]
        parts = state if self._is_lstm and isinstance(state, tuple | list) else [state]
        tensors = [as_strong_tensor(part, self._class_name, self.dtype) for part in parts]
        shapes = [x.shape for x in tensors]
        if shapes != [shape] * count:
            expected = f"a pair (h, c), each of shape {shape}" if self._is_lstm else str(shape)
            raise LayerError(self, f"got a state of shape {' and '.join(map(str, shapes))}, but wants {expected}")
        return tensors

    def _state_for_user(self, state: RecurrentState) -> Tree:
        return tuple(state) if self._is_lstm else state[0]


class SingleStepLayer(RecurrentLayer):
    """The base class of `LSTMCell` and `GRUCell`."""

    def forward(self, x: ArrayLike, state: Tree = None) -> tuple[Tensor, Tree]:
        """Compute one step, and return the output, `(..., units)`, and the new state.

        Args:
            x: The input, `(..., features)`.
            state: `(h, c)` for an LSTM and `h` for a GRU, each of shape `(..., units)`. The default is zeros.
        """
        x = self._prepare_input(x, "...", "features")
        new_state = _run_one_step(self._step, x, self._as_state(state, x.shape[:-1]), self._weights)
        return new_state[0], self._state_for_user(new_state)


class SequenceLayer(RecurrentLayer):
    """The base class of `LSTM` and `GRU`."""

    def forward(
        self, x: ArrayLike, state: Tree = None, *, lengths: ArrayLike | None = None, reverse: bool = False
    ) -> tuple[Tensor, Tree]:
        """Run along a sequence, and return the outputs of all steps, `(..., steps, units)`, and the final state.

        Args:
            x: The input, `(..., steps, features)`.
            state: The initial state: `(h, c)` for an LSTM and `h` for a GRU, each of shape `(..., units)`. The default
                is zeros.
            lengths: The number of steps of each example, as integers of shape `(...)`. Beyond its length, an example's
                outputs are 0 and its state does not change.
            reverse: Whether to read each example from its end to its start. The outputs keep the order of the input.
        """
        x = self._prepare_input(x, "...", "steps", "features")
        batch_shape = x.shape[:-2]
        lengths = None if lengths is None else as_integer_tensor(lengths, self._class_name, "lengths")
        if lengths is not None and lengths.shape != batch_shape:
            raise LayerError(
                self, f"got lengths of shape {lengths.shape}, but an input of shape {x.shape} wants {batch_shape}"
            )
        initial_state = self._as_state(state, batch_shape)
        limits = None if lengths is None else (lengths, arange(_steps_to_run(x, lengths), device=x.device))
        outputs, final_state = _jitted_run_sequence(self._step, bool(reverse), x, initial_state, limits, self._weights)
        return outputs, self._state_for_user(final_state)


class LSTMCell(SingleStepLayer):
    """One step of an LSTM: `cell(x, state)` takes `(..., features)` and returns `(h, (h, c))`.

    It has the same arguments and weights as `LSTM`.

    >>> cell = wg.nn.LSTMCell(4)
    >>> output, state = cell(wg.ones((2, 3)))
    >>> output, state = cell(wg.ones((2, 3)), state)
    >>> output.shape
    (2, 4)
    """

    _is_lstm = True


class GRUCell(SingleStepLayer):
    """One step of a GRU: `cell(x, state)` takes `(..., features)` and returns `(h, h)`.

    It has the same arguments and weights as `GRU`.

    >>> output, state = wg.nn.GRUCell(4)(wg.ones((2, 3)))
    >>> output.shape
    (2, 4)
    """

    _is_lstm = False


class LSTM(SequenceLayer):
    """An LSTM layer. It takes `(..., steps, features)`, and returns the outputs of all steps and the final `(h, c)`.

    Args:
        units: The size of the hidden state `h`.
        bias: Whether the gates have biases.
        weight_init: The initializer of `input_weight`. The default is `initializers.glorot_uniform()`.
        input_size: The number of input features. If it is given, the weights are created at once, and otherwise by the
            first call.
        name: A name for error messages and for `print(model)`.
        dtype: The dtype of the weights, to which the input is converted. The default is the default float dtype.

    Attributes:
        input_weight: `(features, 4 * units)`, with its columns ordered as for `lstm_cell`.
        hidden_weight: `(units, 4 * units)`, initially orthogonal.
        bias: `(4 * units,)`, initially 1 for the forget gate and 0 elsewhere.

    >>> outputs, (h, c) = wg.nn.LSTM(4)(wg.ones((2, 5, 3)), lengths=wg.tensor([5, 2]))
    >>> outputs.shape, h.shape
    ((2, 5, 4), (2, 4))
    """

    _is_lstm = True


class GRU(SequenceLayer):
    """A GRU layer. It takes `(..., steps, features)`, and returns the outputs of all steps and the final `h`.

    Args:
        units: The size of the hidden state `h`.
        bias: Whether the gates have biases.
        weight_init: The initializer of `input_weight`. The default is `initializers.glorot_uniform()`.
        input_size: The number of input features. If it is given, the weights are created at once, and otherwise by the
            first call.
        name: A name for error messages and for `print(model)`.
        dtype: The dtype of the weights, to which the input is converted. The default is the default float dtype.

    Attributes:
        input_weight: `(features, 3 * units)`, with its columns ordered as for `gru_cell`.
        hidden_weight: `(units, 3 * units)`, initially orthogonal.
        bias: `(3 * units,)`, initially 0.
        hidden_bias: `(3 * units,)`, initially 0.

    >>> outputs, h = wg.nn.GRU(4)(wg.ones((2, 5, 3)))
    >>> outputs.shape, h.shape
    ((2, 5, 4), (2, 4))
    """

    _is_lstm = False

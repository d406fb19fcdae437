"""Recurrent cells, the layers that run them along padded batches, and a binary Tree-LSTM cell.

Gate orders, biases and names are PyTorch's. Weights are stored (in, out), so they are the transposes of PyTorch's.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any, ClassVar

from .. import random
from ..base.errors import located
from ..core import Operand, Tensor, Variable, asarray
from ..ops.checks import check_range
from ..ops.creation import arange, zeros
from ..ops.elementwise import sigmoid, tanh
from ..ops.joining import concat, split, stack
from ..ops.shapes import moveaxis
from .layers import _drop_probability, dropout
from .module import Module
from .recurrence import ADVANCE, Layout, State, Weights, project, run, zeroed


class _Gated(Module):
    """Sizes, initial weights and checks of shapes."""

    _state_names: ClassVar[tuple[str, ...]] = ("h",)

    def __init__(self, input_size: int, hidden_size: int) -> None:
        self.input_size, self.hidden_size = self._size("input_size", input_size), self._size("hidden_size", hidden_size)

    def _size(self, name: str, value: Any) -> int:
        if not isinstance(value, Integral) or value < 1:
            raise self._error(f"{name} must be a positive integer, not {value!r}")
        return int(value)

    def _error(self, message: str) -> Exception:
        return located(ValueError, f"{type(self).__name__}: {message}")

    def _drawn(self, shape: tuple[int, ...], dtype: Any, generator: random.Generator | None) -> Variable:
        bound = self.hidden_size**-0.5
        return Variable((generator or random.default_generator).uniform(shape, -bound, bound, dtype=dtype))

    def _input(self, input: Operand, dtype: Any) -> Tensor:
        x = asarray(input, dtype)
        if x.shape[-1:] != (self.input_size,):
            raise self._error(f"the last axis of an input of shape {x.shape} must hold the {self.input_size} features")
        return x

    def _state(self, hx: Any, shape: tuple[int, ...], dtype: Any) -> State:
        if hx is None:
            return (zeros(shape, dtype),) * len(self._state_names)
        if len(self._state_names) == 2 and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise self._error("a state must be a pair (h, c)")
        state = tuple(asarray(x, dtype) for x in (hx if len(self._state_names) == 2 else [hx]))
        for name, x in zip(self._state_names, state):
            if x.shape != shape:
                raise self._error(f"the state {name} must have shape {shape}, not {x.shape}")
        return state


class _Recurrence(_Gated):
    """The weights that a cell shares with its layer. A `suffix` picks one set of weights, such as "_l0"."""

    _gates: ClassVar[int]

    def _kind(self) -> str:
        raise NotImplementedError

    def _add_weights(self, suffix: str, inputs: int, bias: bool, *source: Any) -> None:
        width = self._gates * self.hidden_size
        for name, rows in ("weight_ih", inputs), ("weight_hh", self.hidden_size):
            setattr(self, name + suffix, self._drawn((rows, width), *source))
        for name in "bias_ih", "bias_hh":
            setattr(self, name + suffix, self._drawn((width,), *source) if bias else None)

    def _from_torch(self, name: str, value: Tensor) -> Tensor:
        return value.T if name.startswith(("weight_ih", "weight_hh")) else value

    def _weights(self, suffix: str) -> Weights:
        return Weights(*(getattr(self, name + suffix) for name in Weights._fields))


class _Elman(_Recurrence):
    _gates = 1
    nonlinearity: str

    def _choose(self, nonlinearity: str) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise self._error(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        self.nonlinearity = nonlinearity

    def _kind(self) -> str:
        return self.nonlinearity


class _LongShortTerm(_Recurrence):
    _gates, _state_names = 4, ("h", "c")

    def _kind(self) -> str:
        return "lstm"


class _ResetUpdate(_Recurrence):
    _gates = 3

    def _kind(self) -> str:
        return "gru"


class _Cell(_Recurrence):
    weight_ih: Variable

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = "float32",
        *,
        generator: random.Generator | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self._add_weights("", self.input_size, bias, dtype, generator)
        if device is not None:
            self.to(device)

    def forward(self, input: Operand, hx: Any = None) -> Any:
        """The state after one `input`, or after one for each row. `hx` is the state before, by default zeros."""
        x = self._input(input, self.weight_ih.dtype)
        kind, weights = self._kind(), self._weights("")
        old = self._state(hx, (*x.shape[:-1], self.hidden_size), x.dtype)
        state = ADVANCE[kind](project(kind, x, weights), old, weights)
        return state if len(state) == 2 else state[0]


class RNNCell(_Elman, _Cell):
    """One step of a plain recurrent network: h = tanh(x @ weight_ih + bias_ih + h @ weight_hh + bias_hh).

    `nonlinearity` is "tanh" or "relu". `input_size`, `hidden_size`, `bias` and the rest are as in `LSTMCell`.
    """

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh", *args: Any, **more: Any
    ) -> None:
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, bias, *args, **more)


class LSTMCell(_LongShortTerm, _Cell):
    """One step of an LSTM: `h, c = cell(x, (h, c))`.

    With gates i, f, g and o, it computes c = sigmoid(f) * c + sigmoid(i) * tanh(g) and h = sigmoid(o) * tanh(c).

    Parameters
    ----------
    input_size, hidden_size : int
        The size of the last axis of the input and of the state.
    bias : bool
        Whether to learn biases.
    device, dtype, generator
        As in `Linear`.
    """


class GRUCell(_ResetUpdate, _Cell):
    """One step of a gated recurrent unit: `h = cell(x, h)`.

    With gates r, z and n, it computes h = (1 - z) * n + z * h. The reset gate r acts after the product with h and its
    bias. `input_size`, `hidden_size`, `bias`, `device`, `dtype` and `generator` are as in `LSTMCell`.
    """


class _Layer(_Recurrence):
    weight_ih_l0: Variable

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: str | None = None,
        dtype: Any = "float32",
        generator: random.Generator | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.num_layers, self.dropout = self._size("num_layers", num_layers), _drop_probability(dropout)
        self.batch_first, self.bidirectional, self.generator = bool(batch_first), bool(bidirectional), generator
        for layer in range(self.num_layers):
            suffixes = self._suffixes(layer)
            inputs = len(suffixes) * self.hidden_size if layer else self.input_size
            for suffix in suffixes:
                self._add_weights(suffix, inputs, bias, dtype, generator)
        if device is not None:
            self.to(device)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def forward(
        self, input: Operand, hx: Any = None, lengths: Operand | None = None, *, gaps: Operand | None = None
    ) -> tuple[Tensor, Any]:
        """Run along a batch of sequences.

        Parameters
        ----------
        input : array of shape (steps, batch, features)
            With `batch_first` it is (batch, steps, features). A single sequence is (steps, features).
        hx : array of shape (layers * directions, batch, hidden_size), optional
            The first state, by default zeros. For an LSTM it is a pair (h, c) of these.
        lengths : array of integers, optional
            Where each sequence ends. What follows is ignored, and the outputs there are zero.
        gaps : array of booleans, optional
            Steps at which the output and the state become zero, so that sentences can lie end to end in a sequence.

        Returns
        -------
        output : Tensor
            The last layer's h at every step, with the two directions side by side.
        state : Tensor, or a pair for an LSTM
            The final state of every layer and direction.
        """
        x = self._input(input, self.weight_ih_l0.dtype)
        if x.ndim not in (2, 3):
            raise self._error(f"an input is a sequence with 2 axes or a batch with 3, not of shape {x.shape}")
        if gaps is not None and ((gaps := asarray(gaps)).shape != x.shape[:-1] or gaps.dtype.kind != "b"):
            raise self._error(f"gaps must be booleans of shape {x.shape[:-1]}, not {gaps.dtype} of {gaps.shape}")

        def turned(x: Tensor) -> Tensor:
            return moveaxis(x, 0, 1) if self.batch_first and x.ndim == 3 else x

        x = turned(x)
        layout = self._layout(x, lengths, None if gaps is None else turned(asarray(gaps)[..., None]))
        x = zeroed(zeroed(x, layout.ended), layout.gaps)  # NaN there would reach the gradient of the weights
        first = self._state(hx, (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1], self.hidden_size), x.dtype)
        last: list[State] = []
        for layer in range(self.num_layers):
            if layer:
                x = dropout(x, self.dropout, self.training, self.generator)
            outputs = []
            for suffix in self._suffixes(layer):
                start, reverse = tuple(part[len(last)] for part in first), suffix.endswith("_reverse")
                state, output = run(self._kind(), reverse, x, start, layout, self._weights(suffix))
                last.append(state)
                outputs.append(output)
            x = concat(outputs, -1)
        final = tuple(stack(parts) for parts in zip(*last))
        return turned(x), final if len(final) == 2 else final[0]

    def _layout(self, x: Tensor, lengths: Operand | None, gaps: Tensor | None) -> Layout:
        if lengths is None:
            return Layout(None, gaps, None)
        if (lengths := asarray(lengths)).shape != x.shape[1:-1]:
            raise self._error(f"lengths must have shape {x.shape[1:-1]}, one for each sequence, not {lengths.shape}")
        lengths = check_range(lengths, len(x) + 1, what="sequence length")
        ended = arange(len(x)).reshape((len(x), *(1,) * (x.ndim - 1))) >= lengths[..., None]
        return Layout(ended, gaps, lengths.max() if lengths.size else None)


class RNN(_Elman, _Layer):
    """`RNNCell` along a sequence: `output, h = rnn(x, h, lengths)`.

    `nonlinearity` is "tanh" or "relu". `input_size`, `hidden_size`, `num_layers` and the rest are as in `LSTM`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **options)


class LSTM(_LongShortTerm, _Layer):
    """`LSTMCell` along a sequence: `output, (h, c) = lstm(x, (h, c), lengths)`.

    Parameters
    ----------
    input_size, hidden_size, bias
        As in `LSTMCell`.
    num_layers : int
        How many are stacked, each reading the outputs of the one below.
    batch_first : bool
        Whether inputs and outputs are (batch, steps, features), in place of (steps, batch, features).
    dropout : float
        The probability of dropping an output between two layers.
    bidirectional : bool
        Whether each layer also runs backwards, which doubles the size of the output.
    device, dtype, generator
        As in `Linear`.

    Examples
    --------
    >>> lstm = nn.LSTM(4, 8, batch_first=True, bidirectional=True)
    >>> output, (h, c) = lstm(np.ones((2, 5, 4)), lengths=[5, 3])
    >>> output.shape, h.shape
    ((2, 5, 16), (2, 2, 8))
    """


class GRU(_ResetUpdate, _Layer):
    """`GRUCell` along a sequence: `output, h = gru(x, h, lengths)`.

    Parameters
    ----------
    input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device, dtype, generator
        As in `LSTM`.
    """


class TreeLSTMCell(_Gated):
    """A binary Tree-LSTM. `cell.leaf(x)` is the state (h, c) of a word, and `cell(left, right)` that of a phrase.

    The gates i, o and u see the word, or both children. Each child has a forget gate that sees that child alone.
    `input_size`, `hidden_size`, `device`, `dtype` and `generator` are as in `LSTMCell`.
    """

    _state_names = ("h", "c")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        device: str | None = None,
        dtype: Any = "float32",
        *,
        generator: random.Generator | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size)
        size = self.hidden_size
        self.weight_leaf = self._drawn((self.input_size, 3 * size), dtype, generator)
        self.weight_children = self._drawn((2 * size, 3 * size), dtype, generator)
        self.weight_forget_left = self._drawn((size, size), dtype, generator)
        self.weight_forget_right = self._drawn((size, size), dtype, generator)
        self.bias = self._drawn((3 * size,), dtype, generator)
        self.bias_forget = self._drawn((size,), dtype, generator)
        if device is not None:
            self.to(device)

    def leaf(self, input: Operand) -> State:
        """The state (h, c) of a word, from its vector."""
        i, o, u = split(self._input(input, self.bias.dtype) @ self.weight_leaf + self.bias, 3, -1)
        c = sigmoid(i) * tanh(u)
        return sigmoid(o) * tanh(c), c

    def forward(self, left: Any, right: Any) -> State:
        """The state (h, c) of a phrase, from those of its two children."""
        if not all(isinstance(child, tuple | list) and len(child) == 2 for child in (left, right)):
            raise self._error("each child must be a state (h, c); cell.leaf(x) gives that of a word")
        shape = (*asarray(left[0]).shape[:-1], self.hidden_size)
        left, right = (self._state(child, shape, self.bias.dtype) for child in (left, right))
        return self.combine(left, right, *self.branch_weights())

    def branch_weights(self) -> tuple[Variable, ...]:
        """What `combine` takes after the two states."""
        return self.weight_children, self.bias, self.weight_forget_left, self.weight_forget_right, self.bias_forget

    @staticmethod
    def combine(left: State, right: State, *weights: Tensor) -> State:
        """`forward` as a pure function, for a caller that takes the gradient itself."""
        (h_left, c_left), (h_right, c_right) = left, right
        children, bias, forget_left, forget_right, bias_forget = weights
        i, o, u = split(concat([h_left, h_right], -1) @ children + bias, 3, -1)
        kept_left = sigmoid(h_left @ forget_left + bias_forget) * c_left
        kept_right = sigmoid(h_right @ forget_right + bias_forget) * c_right
        c = sigmoid(i) * tanh(u) + kept_left + kept_right
        return sigmoid(o) * tanh(c), c

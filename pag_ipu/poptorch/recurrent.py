"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as loops, where their ATen ops would come unrolled."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from pag_ipu import ops
from pag_ipu.control.scan.api import scan
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.stand_ins import blank, tensors_in

# From the input's term, the hidden state's term and the state, to the new state.
Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], Sequence[Tensor]]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    admit, keep, candidate, show = ops.split(from_input + from_hidden, 4, 1)
    memory = ops.sigmoid(keep) * state[1] + ops.sigmoid(admit) * ops.tanh(candidate)
    return [ops.sigmoid(show) * ops.tanh(memory), memory]


def _gru(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (reset, update, candidate), hidden = ops.split(from_input, 3, 1), ops.split(from_hidden, 3, 1)
    candidate = ops.tanh(candidate + ops.sigmoid(reset + hidden[0]) * hidden[2])
    return [candidate + ops.sigmoid(update + hidden[1]) * (state[0] - candidate)]


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, state: [ops.tanh(from_input + from_hidden)],
    "rnn_relu": lambda from_input, from_hidden, state: [ops.relu(from_input + from_hidden)],
}


def _layer(cell: Cell, xs: Tensor, state: list[Tensor], weights: Sequence[Tensor], biased: bool, reverse: bool) -> Any:
    def step(state: list[Tensor], from_input: Tensor) -> tuple[list[Tensor], Tensor]:
        from_hidden = state[0] @ weights[1].T
        hidden, *rest = cell(from_input, from_hidden + weights[3] if biased else from_hidden, state)
        hidden = hidden @ weights[-1].T if len(weights) % 2 else hidden
        return [hidden, *rest], hidden

    return scan(step, state, xs @ weights[0].T + weights[2] if biased else xs @ weights[0].T, reverse=reverse)


def recurrent(cell: Cell, xs: Tensor, initial: Any, weights: Sequence[Tensor], *options: Any) -> list[Tensor]:
    """The arguments and results of `torch.lstm` and its relatives."""
    biased, layers, dropout, training, bidirectional, batch_first = options
    initial = [initial] if isinstance(initial, Tensor) else initial
    xs, directions, finals = xs.swapaxes(0, 1) if batch_first else xs, 1 + bidirectional, []
    each = len(weights) // (layers * directions)
    for layer in range(layers):
        xs, outputs = ops.dropout(xs, dropout, training=training) if layer else xs, []
        for place in range(layer * directions, (layer + 1) * directions):
            own = weights[place * each : (place + 1) * each]
            final, ys = _layer(cell, xs, [x[place] for x in initial], own, biased, reverse=place % directions == 1)
            finals.append(final)
            outputs.append(ys)
        xs = ops.concat(outputs, 2)
    return [xs.swapaxes(0, 1) if batch_first else xs, *map(ops.stack, zip(*finals))]


def recurrent_shapes(xs: Any, initial: Any, weights: Any, *options: Any) -> tuple[Any, ...]:
    """Meta tensors like the results, for the same arguments as torch's tensors."""
    states, directions = tensors_in(initial), 1 + options[4]
    outputs = blank((*xs.shape[:2], directions * states[0].shape[2]), xs.dtype)
    return outputs, *[blank(state.shape, state.dtype) for state in states]

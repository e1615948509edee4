"""LSTM and GRU, with torch's arguments, parameter names and results. A trace holds every step of the sequence."""

import math
from typing import Any, ClassVar

import numpy as np

from mlrun.autograd import Tensor, concat, stack, where
from mlrun.autograd.tensor import as_tensor, common
from mlrun.nn import init as initial
from mlrun.nn.attention import as_mask
from mlrun.nn.dense import Dropout, check_sizes, operands
from mlrun.nn.init import Rng
from mlrun.nn.module import Module, Parameter

Hidden = tuple[Tensor, ...]  # h, and for an LSTM also c


class _Recurrent(Module):
    _gates: ClassVar[int]
    weight_ih_l0: Parameter

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        rng: Rng = None,
    ) -> None:
        check_sizes(input_size, hidden_size, num_layers)
        if not 0 <= proj_size < hidden_size:
            raise ValueError(f"proj_size must be at least 0 and below hidden_size, not {proj_size}")
        if dropout and num_layers == 1:
            raise ValueError("dropout acts between layers, so it needs num_layers above 1")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.bidirectional, self.proj_size = bias, batch_first, bidirectional, proj_size
        self.dropout, self._dropout = dropout, Dropout(dropout, rng=rng)
        self._directions = ("", "_reverse") if bidirectional else ("",)
        gates, outputs = self._gates * hidden_size, proj_size or hidden_size
        for layer in range(num_layers):
            inputs = outputs * len(self._directions) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {"weight_ih": (gates, inputs), "weight_hh": (gates, outputs)}
            shapes |= {"bias_ih": (gates,), "bias_hh": (gates,)} if bias else {}
            shapes |= {"weight_hr": (proj_size, hidden_size)} if proj_size else {}
            for direction in self._directions:
                for name, shape in shapes.items():
                    values = initial.uniform(shape, 1 / math.sqrt(hidden_size), rng)
                    setattr(self, f"{name}_l{layer}{direction}", Parameter(values))

    def _step(self, gates: Tensor, hidden: Hidden, cell: str) -> Hidden:
        """`gates` is the input's part of them. `cell` ends the names of the parameters."""
        raise NotImplementedError

    def _linear(self, x: Tensor, part: str, cell: str) -> Tensor:
        x, *parameters = operands(x, getattr(self, f"weight_{part}{cell}"), getattr(self, f"bias_{part}{cell}", None))
        return x._op("linear", *parameters)

    def _run(self, x: Any, given: Any, widths: tuple[int, ...], lengths: Any, mask: Any) -> tuple[Tensor, Hidden]:
        x = common(x, self.weight_ih_l0)[0]
        if x.ndim != 3 or x.shape[2] != self.input_size:
            axes = "batch, length" if self.batch_first else "length, batch"
            raise ValueError(f"{type(self).__name__} takes ({axes}, {self.input_size}), but got shape {x.shape}")
        x = x if self.batch_first else x.swapaxes(0, 1)  # dropout draws its noise by rows
        real, starts = _real_positions(x, lengths, mask), self._starts(x, given, widths)
        if real is not None:
            x = where(real, x, 0)
        steps_real = None if real is None else _steps(real)
        ends: list[Hidden] = []
        for layer in range(self.num_layers):
            x, outputs = self._dropout(x) if layer else x, []
            for direction in self._directions:
                output, end = self._scan(x, starts[len(ends)], steps_real, f"_l{layer}{direction}")
                outputs.append(output)
                ends.append(end)
            x = concat(outputs, 2) if self.bidirectional else outputs[0]
        x = x if real is None else where(real, x, 0)
        return x if self.batch_first else x.swapaxes(0, 1), tuple(map(stack, zip(*ends, strict=True)))

    def _scan(self, x: Tensor, hidden: Hidden, real: list[Tensor] | None, cell: str) -> tuple[Tensor, Hidden]:
        """One layer in one direction: its output at each step, and its last state."""
        inputs, outputs = _steps(self._linear(x, "ih", cell)), {}
        positions = range(len(inputs))
        for position in reversed(positions) if cell.endswith("_reverse") else positions:
            new = self._step(inputs[position], hidden, cell)
            hidden = tuple(where(real[position], *pair) for pair in zip(new, hidden, strict=True)) if real else new
            outputs[position] = hidden[0]
        return stack([outputs[position] for position in positions], 1), hidden

    def _starts(self, x: Tensor, given: Any, widths: tuple[int, ...]) -> list[Hidden]:
        """The state with which each layer and direction begins."""
        cells = self.num_layers * len(self._directions)
        if given is None:
            return [tuple(Tensor(np.zeros((len(x), width), x.dtype)) for width in widths)] * cells
        shapes = [(cells, len(x), width) for width in widths]
        if [each.shape for each in given] != shapes:
            wanted, found = (" and ".join(map(str, each)) for each in (shapes, (each.shape for each in given)))
            raise ValueError(f"{type(self).__name__}'s hx must have shape {wanted}, not {found}")
        return [tuple(as_tensor(each).to(x.dtype)[cell] for each in given) for cell in range(cells)]


def _real_positions(x: Tensor, lengths: Any, mask: Any) -> Tensor | None:
    """As (batch, length, 1), or None if there is no padding."""
    if lengths is not None:
        if mask is not None or as_tensor(lengths).shape != x.shape[:1]:
            raise ValueError(f"give either a mask, or lengths of shape {x.shape[:1]}")
        mask = as_tensor(lengths).unsqueeze(1) > np.arange(x.shape[1])
    if mask is None:
        return None
    mask = as_mask(mask)
    if mask.shape != x.shape[:2]:
        raise ValueError(f"mask must have shape (batch, length), here {x.shape[:2]}, not {mask.shape}")
    return mask.unsqueeze(2)


def _steps(x: Tensor) -> list[Tensor]:
    """Of (batch, length, features). Cut by halves, since a slice's gradient is as large as what it was cut from."""
    if x.shape[1] == 1:
        return [x.squeeze(1)]
    return [step for half in x.chunk(2, 1) for step in _steps(half)]


class LSTM(_Recurrent):
    _gates = 4

    def forward(self, x: Any, hx: Any = None, *, lengths: Any = None, mask: Any = None) -> tuple[Tensor, Hidden]:
        """`output, (h, c)`. Padding, by `lengths` or where `mask` is false, leaves the state alone and outputs 0."""
        if hx is not None and not isinstance(hx, tuple | list):
            raise TypeError("LSTM's hx is a pair (h, c). Give the rows' lengths by name, as lengths=.")
        return self._run(x, hx, (self.proj_size or self.hidden_size, self.hidden_size), lengths, mask)

    def _step(self, gates: Tensor, hidden: Hidden, cell: str) -> Hidden:
        write, forget, candidate, read = (gates + self._linear(hidden[0], "hh", cell)).chunk(4, 1)
        c = forget.sigmoid() * hidden[1] + write.sigmoid() * candidate.tanh()
        h = read.sigmoid() * c.tanh()
        return self._linear(h, "hr", cell) if self.proj_size else h, c


class GRU(_Recurrent):
    _gates = 3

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
        rng: Rng = None,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, rng=rng)

    def forward(self, x: Any, hx: Any = None, *, lengths: Any = None, mask: Any = None) -> tuple[Tensor, Tensor]:
        """`output, h`. Padding, by `lengths` or where `mask` is false, leaves the state alone and outputs 0."""
        output, (h,) = self._run(x, None if hx is None else (hx,), (self.hidden_size,), lengths, mask)
        return output, h

    def _step(self, gates: Tensor, hidden: Hidden, cell: str) -> Hidden:
        (h,), split = hidden, 2 * self.hidden_size
        recurrent = self._linear(h, "hh", cell)
        reset, keep = (gates[:, :split] + recurrent[:, :split]).sigmoid().chunk(2, 1)
        candidate = (gates[:, split:] + reset * recurrent[:, split:]).tanh()
        return (candidate + keep * (h - candidate),)

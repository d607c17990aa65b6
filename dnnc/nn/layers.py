"""Stand-ins for `torch.nn`'s recurrent layers. They are no subclasses, since Dynamo refuses to trace into any."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from dnnc import ops
from dnnc.api.capture import stays_with_pytorch
from dnnc.api.compiled import outside_dynamo
from dnnc.api.recorded import Arguments, fpmath_of
from dnnc.api.recording import mistake
from dnnc.api.sizes import resized, telltale_sizes
from dnnc.frontends.jit import Traced
from dnnc.nn.stock_cells import layer

Tensor = torch.Tensor

# Dynamo must not trace this, as it knows from PyTorch 2.13 on. Before, only torch.nn's own layers kept it from trying.
pad_packed_sequence._torchdynamo_disable = True  # type: ignore[attr-defined]


class _Packing(NamedTuple):
    batch_sizes: Tensor
    batch: int


class _Layers(torch.nn.Module):
    _stock: ClassVar[type[torch.nn.RNNBase]]
    mode: str
    input_size: int
    hidden_size: int
    proj_size: int
    num_layers: int
    dropout: float
    bidirectional: bool
    _all_weights: list[list[str]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        try:
            self._become(self._stock(*args, **kwargs))
        except (TypeError, ValueError) as error:
            raise mistake(str(error)) from None

    def _become(self, stock: torch.nn.RNNBase) -> None:
        """Takes over its settings, parameters and hooks, but not the list of weights that it keeps for cuDNN."""
        for name, value in vars(stock).items():
            if not name.startswith("_flat_weight"):
                vars(self)[name] = copy.copy(value) if isinstance(value, dict | set) else value

    all_weights = torch.nn.RNNBase.all_weights
    extra_repr = torch.nn.RNNBase.extra_repr
    reset_parameters = torch.nn.RNNBase.reset_parameters

    def flatten_parameters(self) -> None:
        """The kernels read each weight where it lies, so there is nothing to do."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        states = [] if hx is None else list(hx) if isinstance(hx, tuple | list) else [hx]
        y: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            if torch.compiler.is_dynamo_compiling() and stays_with_pytorch(input.data):  # Dynamo cannot trace its op
                return outside_dynamo(self.forward, input, hx)  # type: ignore[no-any-return]
            packing = _Packing(input.batch_sizes, _batch_of(input, states))
            self._check(input.data, states, [packing.batch])
            data, *states = self._run(input.data, _permuted(states, input.sorted_indices), packing)
            y, states = PackedSequence(data, *input[1:]), _permuted(states, input.unsorted_indices)
        elif not isinstance(input, Tensor) or input.dim() not in (2, 3):
            raise mistake("the input must be a tensor of 2 or 3 dims, or a PackedSequence")
        elif input.dim() == 2:
            self._check(input, states, [])
            y, *states = (x[:, 0] for x in self._run(input[:, None], [state[:, None] for state in states]))
        else:
            x = input.transpose(0, 1) if self.batch_first else input
            self._check(x, states, [x.shape[1]])
            y, *states = self._run(x, states)
            y = y.transpose(0, 1) if self.batch_first else y
        return y, tuple(states) if self.mode == "LSTM" else states[0]

    def _state_shapes(self, batch: Sequence[int]) -> list[tuple[int, ...]]:
        leading = (len(self._all_weights), *batch)
        h = (*leading, self.proj_size or self.hidden_size)
        return [h, (*leading, self.hidden_size)] if self.mode == "LSTM" else [h]

    def _check(self, x: Tensor, states: Sequence[Any], batch: Sequence[int]) -> None:
        if x.shape[-1] != self.input_size:
            raise mistake(f"the input must have {self.input_size} features, not {x.shape[-1]}")
        if states and (shapes := [getattr(state, "shape", None) for state in states]) != self._state_shapes(batch):
            wanted, given = (
                " and ".join(str(shape if shape is None else list(shape)) for shape in side)
                for side in (self._state_shapes(batch), shapes)
            )
            raise mistake(f"the state must be {wanted}, not {given}")

    def _run(self, x: Tensor, states: list[Tensor], packing: _Packing | None = None) -> list[Tensor]:
        """Of a time-major or a packed `x`: the output in the same form, and the final states."""
        if stays_with_pytorch(x):
            return self._run_in_pytorch(x, states, packing)
        if packing is None:
            return self._run_kernels(x, states, None)
        # One copy each way, where PyTorch's own padding makes one for each length and its gradient one for each step.
        is_live = torch.arange(packing.batch, device="cpu") < packing.batch_sizes[:, None]
        rows = is_live.flatten().nonzero_static(size=x.shape[0])[:, 0].to(x.device)
        lengths = is_live.sum(0).to(x.device, torch.int32)
        padded = x.new_zeros(is_live.numel(), x.shape[1]).index_copy_(0, rows, x).unflatten(0, is_live.shape)
        y, *states = self._run_kernels(padded, states, lengths)
        return [y.flatten(0, 1).index_select(0, rows), *states]

    def _run_kernels(self, x: Tensor, states: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
        if not (self.training and self.dropout and self.num_layers > 1):
            return _compiled_stack(self.mode, x, states, self._weights(self._all_weights), lengths)  # type: ignore[no-any-return]
        finals = []
        for depth, own in enumerate(_layer_slices(self.num_layers, 1 + self.bidirectional)):
            x = torch.nn.functional.dropout(x, self.dropout) if depth else x
            initial, weights = [state[own] for state in states], self._weights(self._all_weights[own])
            x, *last = _compiled_stack(self.mode, x, initial, weights, lengths)
            finals.append(last)
        return [x, *_joined(finals)]

    def _weights(self, directions: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        # A module's getattr is slow, and only weight_norm and the like need it.
        own: dict[str, Any] = self._parameters
        return {name: own[name] if name in own else getattr(self, name) for names in directions for name in names}

    def _run_in_pytorch(self, x: Tensor, states: list[Tensor], packing: _Packing | None) -> list[Tensor]:
        weights = list(self._weights(self._all_weights).values())
        _working_dtype(x, weights[0], states)
        batch = x.shape[1] if packing is None else packing.batch
        states = states or [x.new_zeros(shape) for shape in self._state_shapes([batch])]
        run, hx = getattr(torch, self.mode.lower()), states if self.mode == "LSTM" else states[0]
        rest = (hx, weights, self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        y, *finals = run(x, *rest, False) if packing is None else run(x, packing.batch_sizes, *rest)
        # When PyTorch 2.11 traces its own LSTM, the final states get a stray dim.
        return [y, *(final.flatten(0, -3) for final in finals)]


class LSTM(_Layers):
    """`torch.nn.LSTM`, with its arguments, `state_dict` and results."""

    _stock = torch.nn.LSTM


class GRU(_Layers):
    """`torch.nn.GRU`, with its arguments, `state_dict` and results."""

    _stock = torch.nn.GRU


class RNN(_Layers):
    """`torch.nn.RNN`, with its arguments, `state_dict` and results."""

    _stock = torch.nn.RNN


def convert(model: torch.nn.Module) -> torch.nn.Module:
    """Swaps the model's `torch.nn` recurrent layers for dnnc's, which share their parameters, and returns it.

    A subclass of one is left alone, since its own methods may rely on PyTorch's.
    """
    if not isinstance(model, torch.nn.Module):
        raise mistake(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    stand_ins = {module: _stand_in(module) for module in model.modules()}
    for parent in stand_ins:
        parent._modules.update({name: stand_ins[child] for name, child in parent._modules.items() if child is not None})
    return stand_ins[model]


def _stand_in(module: torch.nn.Module) -> torch.nn.Module:
    stock = parametrize.type_before_parametrizations(module)
    kind: type[_Layers] | None = next((kind for kind in (LSTM, GRU, RNN) if kind._stock is stock), None)
    if kind is None or not isinstance(module, torch.nn.RNNBase):
        return module
    if parametrize.is_parametrized(module):
        # PyTorch keeps a module's parametrized weights as properties of a class of its own.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    result = kind.__new__(kind)
    result._become(module)
    return result


def stack(
    mode: str, x: Tensor, states: Sequence[Tensor], weights: Mapping[str, Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """The output and the final states of the layers that have these weights, which go by PyTorch's names."""
    by_place: dict[str, dict[str, Tensor]] = {}
    for name, weight in weights.items():
        kind, _, place = name.partition("_l")
        by_place.setdefault(place, {})[kind] = weight
    directions, each = list(by_place.values()), 1 + any(place.endswith("reverse") for place in by_place)
    dtype, finals = _working_dtype(x, directions[0]["weight_ih"], states), []
    for own in _layer_slices(len(directions) // each, each):
        x, *last = layer(mode, x, [state[own] for state in states], directions[own], lengths, dtype, fpmath_of("rnn"))
        finals.append(last)
    return [ops.reorder(result, layout="abc") for result in (x, *_joined(finals))]  # contiguous, as PyTorch's are


class _AtAnySize(Traced):
    """`stack`, recorded once for all batches, and for all lengths but that of a single step, which needs no loop."""

    def _restate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        mode, x, states, weights, lengths = args
        steps, batch = itertools.islice(telltale_sizes(weights.values()), 2)
        states = [resized(state, {1: batch}, [1]) for state in states]
        lengths = None if lengths is None else resized(lengths, {0: batch}, [0])
        return (mode, resized(x, {0: steps, 1: batch}, [1]), states, weights, lengths), kwargs

    def _title(self, args: Sequence[Any]) -> str:
        mode, x, *_ = args
        return f"{mode.lower()}{'_step' * (len(x) == 1)}"


_compiled_stack = _AtAnySize(stack)


def _layer_slices(layers: int, directions: int) -> list[slice]:
    return [slice(depth * directions, (depth + 1) * directions) for depth in range(layers)]


def _joined(finals: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    """Each layer's final states, as those of the stack."""
    return finals[0] if len(finals) == 1 else [torch.cat(parts) for parts in zip(*finals, strict=True)]


def _batch_of(packed: PackedSequence, states: Sequence[Any]) -> int:
    """In PyTorch's graphs it is best taken from a shape. As a tensor's value, it may break the graph."""
    if not torch.compiler.is_compiling():
        return int(packed.batch_sizes[0])
    if packed.sorted_indices is not None:
        return packed.sorted_indices.shape[0]
    if states and isinstance(states[0], Tensor) and states[0].dim() == 3:
        torch._assert_async(packed.batch_sizes[0] == states[0].shape[1], "the state must have a row for each sequence")
        return states[0].shape[1]
    batch: Any = packed.batch_sizes[0].item()
    torch._check(batch >= 1)
    return batch  # type: ignore[no-any-return]


def _permuted(states: list[Tensor], order: Tensor | None) -> list[Tensor]:
    return states if order is None else [state.index_select(1, order) for state in states]


def _working_dtype(x: Tensor, weight: Tensor, states: Sequence[Tensor]) -> torch.dtype:
    if x.device != weight.device:
        raise mistake(f"the input must be on {weight.device}, like the weights, not on {x.device}")
    if not x.is_meta and torch.is_autocast_enabled(x.device.type) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    for other in {tensor.dtype for tensor in (x, *states)} - {weight.dtype}:
        raise mistake(f"the input and the state must be {weight.dtype}, like the weights, not {other}")
    return weight.dtype

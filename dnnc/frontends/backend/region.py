"""The program of a run of Dynamo's nodes, as it is recorded from their fake tensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from string import ascii_lowercase
from typing import Any, NamedTuple

import torch
from torch import fx

from dnnc.api.capture import stays_with_pytorch
from dnnc.api.recorded import fpmath_of
from dnnc.api.recording import StandIn
from dnnc.api.symbolic import hint
from dnnc.errors import Error
from dnnc.frontends.backend.dynamic import DynamicRecorder, formula_of, with_one_inferred
from dnnc.frontends.backend.program import Draft
from dnnc.frontends.backend.values import Values, memory_of
from dnnc.ir import dtypes
from dnnc.ir.layouts import Layout, parse_layout
from dnnc.ir.program import Function, Type, ValueName

Tensor = torch.Tensor

_SWITCHES: Mapping[str, Any] = {"matmul": "matmul", "attention": "matmul", "conv": "conv", "deconv": "conv"}


class NeedsAnother(Error):
    """This region cannot take the node, but a new one may."""


class _Known(NamedTuple):
    tensor: Tensor
    name: ValueName
    changes: int
    """How often the region had changed the tensor's memory when this was its value."""
    is_view: bool


def layout_of(tensor: Tensor) -> Layout | None:
    """A dense one with the tensor's order of dims, unit ones too, by which PyTorch tells a memory format."""
    if not tensor.dim():
        return None
    shape, strides = (list(map(hint, sizes)) for sizes in (tensor.shape, tensor.stride()))
    order = sorted(range(tensor.dim()), key=lambda dim: (-strides[dim], shape[dim] == 1))
    return parse_layout("".join(ascii_lowercase[dim] for dim in order))


class Region(DynamicRecorder):
    def __init__(self, name: str, outer: Mapping[int, fx.Node], values: Values) -> None:
        """`outer` has the node of each tensor, by its id, that exists before the region runs."""
        super().__init__(name)
        self._outer, self._values = outer, values
        self._seed: StandIn | None = None
        self._known: dict[int, _Known] = {}
        self._recorded: dict[Hashable, list[StandIn]] = {}
        self.inputs: dict[str, Tensor] = {}
        """By the names of their parameters."""
        self.changes = Counter[int]()
        """For each memory, how often the region changes it."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """After a failure, each tensor has the value that it had. Statements that nothing reads are dropped later."""
        before = dict(self._known), self.changes.copy(), self._device
        try:
            with self.active():
                yield
        except BaseException:
            self._known, self.changes, self._device = before
            raise

    @property
    def device(self) -> torch.device:
        assert self._device is not None
        return self._device

    def admit(self, tensor: Tensor) -> None:
        """Of each tensor that is read or made."""
        if not Values.is_plain(tensor):
            raise Error("it takes or gives what is no plain, dense tensor")
        if stays_with_pytorch(tensor):
            raise Error(f"it takes or gives a tensor on {tensor.device}")
        if (dtype := dtypes.from_torch(tensor.dtype)).is_float and dtype.bits == 8:
            raise Error("PyTorch's 8-bit floats do not saturate, as dnnc's do")
        list(map(hint, tensor.shape))
        if self._device not in (None, tensor.device):
            raise NeedsAnother(f"it has tensors on {self._device} and on {tensor.device}")
        self._device = tensor.device

    def bind(self, tensor: Tensor, value: Tensor, is_view: bool = False) -> None:
        self.admit(tensor)
        self._known[id(tensor)] = _Known(tensor, self.name_of(value), self.changes[memory_of(tensor)], is_view)

    def is_view(self, tensor: Tensor) -> bool:
        """Whether the region made it as one. A change to it would have to reach its base."""
        return id(tensor) in self._known and self._known[id(tensor)].is_view

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        """A change in place. Other tensors in the same memory are then of no more use to this region."""
        self.name_of(tensor)
        name = self.stand_in(self.name_of(value))
        self.changes[memory_of(tensor)] += 1
        self.bind(tensor, name)

    def changed_inputs(self) -> list[Tensor]:
        return [x for x in self.inputs.values() if id(x) in self._known and self._known[id(x)].changes]

    def name_of(self, tensor: Tensor) -> ValueName:
        if isinstance(tensor, StandIn):
            return tensor.value
        if id(tensor) not in self._known:
            self._known[id(tensor)] = _Known(tensor, self._input(tensor), 0, False)
        if self._known[id(tensor)].changes != self.changes[memory_of(tensor)]:
            raise NeedsAnother("it reads a tensor that was changed through another")
        return self._known[id(tensor)].name

    def _input(self, tensor: Tensor) -> ValueName:
        if id(tensor) not in self._outer:
            raise Error("it makes a tensor from Python's values")
        self.admit(tensor)
        if earlier := [name for name, known in self.inputs.items() if known is tensor]:
            return ValueName(earlier[0])  # from a failed attempt
        declared = Type(layout=layout_of(tensor))  # which its gradient gets
        stem, dims = _stem(self._outer[id(tensor)].name), self._dims_of(tensor.shape)
        name = self.placeholder(stem, dims, tensor.dtype, declared).value
        self.inputs[name.text] = tensor
        return name

    def _name_a_dim(self, formula: Hashable) -> None:
        for tensor in filter(Values.is_plain, map(self._values.get, self._outer.values())):
            if tensor.device == self._device and formula in map(formula_of, tensor.shape):
                self.name_of(tensor)
                return

    def fresh_seed(self) -> StandIn:
        if self._seed is None:
            self._seed = self.placeholder("seed", [], torch.int64)
        return self._seed

    def record(self, op: str, arguments: Mapping[str, Any], declared: Type = Type(), count: int = 0) -> list[StandIn]:
        """Equal calls are recorded once, so that what they give is stored once. Only results have layouts."""
        arguments, x = dict(arguments), arguments.get("x")
        if op == "reorder" and isinstance(x, Tensor) and declared.dtype in (None, dtypes.from_torch(x.dtype)):
            return [self.stand_in(self.name_of(x))]
        if op in _SWITCHES and self.device.type == "cuda":
            arguments["fpmath"] = fpmath_of(_SWITCHES[op])
        if op == "reshape":
            arguments["shape"] = with_one_inferred(arguments["shape"])
        given = [(name, self._argument(name, value)) for name, value in arguments.items() if value is not None]
        if (key := (op, repr(given), declared)) not in self._recorded:
            self._recorded[key] = super().record(op, arguments, replace(declared, layout=None), count)
        return self._recorded[key]

    def program(self, results: Sequence[Tensor]) -> Function:
        """It returns these, in their layouts, and maybe more after them."""
        draft = Draft(self._parameters, self._statements, self._scope)
        return draft.finish(self.name, [(self.name_of(x), layout_of(x)) for x in results], self.takes_gradients)


def _stem(name: str) -> str:
    """`weight`, of `l_self_modules_0_parameters_weight_`. With like names, a stack's layers share their kernels."""
    return re.sub(r"^l_(.*_(parameters|buffers)_)?|[_\d]+$", "", name) or "x"

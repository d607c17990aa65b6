"""Recording at PyTorch's sizes. Its static ones are numbers in the program, and its dynamic ones are named dims."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.fx.experimental.symbolic_shapes import statically_known_true

import dnnc.ops as ops
from dnnc.api.recording import Recorder, StandIn
from dnnc.api.symbolic import evaluate
from dnnc.errors import Error
from dnnc.ir import expr
from dnnc.ir.expr import Symbol, Unresolved
from dnnc.ir.program import Item, Type, ValueName, Word

_FREE_IN_PYTORCH = {"slice", "reshape"}
_BINARY_OPERANDS = {"a", "b"}


class DynamicRecorder(Recorder):
    """Rules see PyTorch's own symbols, so it guards whatever they assume of a size."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._dims: dict[Hashable, str] = {}
        self._sizes: dict[Symbol, Any] = {}

    def _name_a_dim(self, formula: Hashable) -> None:
        """Adds a parameter with this size, if it can: only those name dims."""
        raise NotImplementedError

    def _dims_of(self, shape: Sequence[Any]) -> list[int | str]:
        """Of a new parameter."""
        for size in shape:
            if (formula := formula_of(size)) is not None and formula not in self._dims:
                equals = (dim.name for dim, other in self._sizes.items() if statically_known_true(size == other))
                name = self._dims[formula] = next(equals, f"D{len(self._sizes)}")
                self._sizes.setdefault(Symbol(name), size)
                self._scope.dims[name] = expr.of(Symbol(name))
        return [self._dims.get(formula_of(size)) or int(size) for size in shape]

    def stand_in(self, name: ValueName, strides: Sequence[int] | None = None) -> StandIn:
        node = self._scope.values[name.text]
        shape = [evaluate(extent, self._sizes) for extent in node.shape]
        device = self._device or torch.device("cpu")
        tensor = StandIn.without_data(shape, make_contiguous_strides_for(shape), node.dtype.storage, device)
        tensor.value = name
        return tensor

    def record(self, op: str, arguments: Mapping[str, Any], declared: Type = Type(), count: int = 0) -> list[StandIn]:
        try:
            return super().record(op, arguments, declared, count)
        except Unresolved as unresolved:
            if op not in _FREE_IN_PYTORCH:
                _make_static(self._sizes[Symbol(name)] for name in unresolved.names)
            raise Error("it needs a dynamic size as a number") from None

    def _item(self, name: str, value: Any) -> Item:
        if (formula := formula_of(value)) is None:
            return super()._item(name, int(value) if isinstance(value, torch.SymInt) else value)
        if name in _BINARY_OPERANDS:  # the compiler takes a sum of ones for its length
            ones = ops.broadcast(1.0, [value], dtype=torch.float64)
            return self.name_of(ops.reorder(ops.reduce(ones, "sum", [0], keep_dims=False), dtype=torch.int64))
        if name == "shape" and formula not in self._dims:
            self._name_a_dim(formula)
        if name != "shape" or formula not in self._dims:
            raise Error("it computes with a dynamic size")
        return Word(self._dims[formula])


def formula_of(size: Any) -> Any:
    """None unless it is a dynamic size."""
    return size.node.expr if isinstance(size, torch.SymInt) and not size.node.expr.is_number else None


def with_one_inferred(shape: Sequence[Any]) -> list[Any]:
    """For `reshape`. A program can name a dynamic size, but not a product of them."""
    derived = [dim for dim, formula in enumerate(map(formula_of, shape)) if not getattr(formula, "is_symbol", True)]
    return [-1 if [dim] == derived else size for dim, size in enumerate(shape)]


def _make_static(sizes: Iterable[torch.SymInt]) -> None:
    for size in sizes:
        for symbol in size.node.expr.free_symbols:
            size.node.shape_env.evaluate_expr(symbol)  # which PyTorch then guards

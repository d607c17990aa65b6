"""Compiled graphs in torch autograd."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from dnnc.errors import Error
from dnnc.ir.graph import Graph
from dnnc.passes.differentiate import Derivative
from dnnc.runtime.buffers import dim_order, signature
from dnnc.runtime.executable import Call, Executable, Sizes
from dnnc.tuning import session

MOST_CACHED_CALLS = 1024


def remember(cache: dict[Any, Any], key: Hashable, value: Any) -> Any:
    """Exact shapes may never repeat, so their caches are bounded. A miss finds its kernels still compiled."""
    if len(cache) >= MOST_CACHED_CALLS:
        cache.clear()
    cache[key] = value
    return value


class Trainable:
    """A graph's two passes, for one choice of the inputs that need a gradient."""

    def __init__(self, graph: Graph, wanted: Sequence[int]) -> None:
        self.derivative = Derivative(graph, wanted)
        self.wanted, self.results = wanted, len(graph.outputs)
        self.forward = Executable(self.derivative.forward)
        self._backward: dict[Hashable, Executable] = {}
        self._calls: dict[Hashable, Call] = {}

    def backward(
        self,
        tensors: Sequence[torch.Tensor],
        seeded: tuple[int, ...],
        orders: tuple[tuple[int, ...], ...],
        sizes: Sizes,
        device: torch.device,
    ) -> list[torch.Tensor]:
        key = (signature(tensors), seeded, orders, *sizes.values(), session.chooser)
        if (call := self._calls.get(key)) is None:
            if (seeded, orders) not in self._backward:
                self._backward[seeded, orders] = Executable(self.derivative.backward(seeded, orders))
            call = self._backward[seeded, orders].prepare(tensors, (), sizes, device, session.chooser)
            remember(self._calls, key, call)
        return call(tensors)


class Differentiated:
    """A prepared call whose results join the autograd graph."""

    def __init__(
        self, trainable: Trainable, tensors: Sequence[torch.Tensor], sizes: Sizes, device: torch.device
    ) -> None:
        self.trainable, self.sizes, self.device = trainable, sizes, device
        self.forward = trainable.forward.prepare(tensors, (), sizes, device, session.chooser)
        self.kernels = self.forward.kernels
        self.orders = tuple(dim_order(tensors[position]) for position in trainable.wanted)

    def __call__(self, tensors: Sequence[torch.Tensor], outs: object = ()) -> Sequence[torch.Tensor]:
        return _Function.apply(self, *tensors)  # type: ignore[no-untyped-call,no-any-return]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Differentiated, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        trainable, produced = call.trainable, call.forward(tensors)
        everything, results = [*tensors, *produced], produced[: trainable.results]
        ctx.call = call
        ctx.save_for_backward(*(everything[position] for position in trainable.derivative.saved))
        ctx.mark_non_differentiable(
            *(x for at, x in enumerate(results) if at not in trainable.derivative.differentiable)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error("dnnc has no second derivatives, so its backward pass cannot run with create_graph=True")
        call: Differentiated = ctx.call
        seeds = {position: x.resolve_neg() for position, x in enumerate(cotangents) if x is not None}
        tensors = [*ctx.saved_tensors, *seeds.values()]
        gradients = call.trainable.backward(tensors, tuple(seeds), call.orders, call.sizes, call.device)
        by_input = dict(zip(call.trainable.wanted, gradients, strict=True))
        return None, *(by_input.get(position) for position in range(len(ctx.needs_input_grad) - 1))

"""The op that stands for a program under `torch.compile` and `torch.export`: `dnnc::call(text, tensors)`.

On real tensors it is an ordinary call. Traced, it comes apart into `dnnc::forward` and `dnnc::backward`. Their fake
results must be the real ones' in all but data, so both name the dims that are constants, and fix every result's layout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._guards import detect_fake_mode

from dnnc.api import arguments
from dnnc.api.autograd import Differentiated, Trainable
from dnnc.api.calls import MOST_CACHED_CALLS, CallCache
from dnnc.api.compiled import Compiled
from dnnc.api.symbolic import at_hints, evaluate, hint
from dnnc.ir.expr import Symbol
from dnnc.ir.graph import Graph
from dnnc.ir.parser import parse_module
from dnnc.passes.expand import expand
from dnnc.primitives import PRIMITIVES
from dnnc.runtime.call import Call
from dnnc.runtime.devices import engine_device
from dnnc.runtime.executable import Executable
from dnnc.tuning import session

Tensor = torch.Tensor


@functools.lru_cache(MOST_CACHED_CALLS)
def _program(text: str) -> Compiled:
    """The text's last function. Its shapes are checked at a call, since a recorded one may hold only at some sizes."""
    return Compiled([*parse_module(text, "<dnnc::call>", PRIMITIVES).values()][-1])


def _call(text: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    program = _program(text)
    tensors = arguments.in_order(program.function, program.parameters, tensors, {})
    if detect_fake_mode(tensors) is None:
        return list(program.run(tensors))
    dims, device = arguments.bind_dims(program.parameters, tensors), arguments.find_device(program.parameters, tensors)
    dynamic = {name for name, size in dims.items() if not isinstance(size, int)}
    _, variable = program.specialize(list(map(at_hints, tensors)), {name: hint(n) for name, n in dims.items()}, dynamic)
    names = program.function.dim_names
    constants = [-1 if Symbol(name) in variable else int(dims[name]) for name in names]
    wanted = [at for at, tensor in enumerate(tensors) if tensor.requires_grad and torch.is_grad_enabled()]
    # Inductor copies an op's arguments into comments, where a second line would be Python.
    text = program.text.replace("\n", " ")
    setting = text, constants, wanted, [dims[name] for name in names if Symbol(name) in variable], device
    if not wanted:
        return list(_forward(*setting, tensors))
    forward, backward = functools.partial(_forward, *setting), functools.partial(_backward, *setting)
    return list(Differentiated(_trainable(text, tuple(constants), tuple(wanted)), forward, backward).run(tensors))


torch.library.define("dnnc::call", "(str text, Tensor[] tensors) -> Tensor[]")
torch.library.impl("dnnc::call", "CompositeImplicitAutograd", _call)


@torch.library.custom_op("dnnc::forward", mutates_args=())
def _forward(
    text: str, constants: list[int], wanted: list[int], sizes: list[int], device: torch.device, tensors: list[Tensor]
) -> list[Tensor]:
    """`constants` has each named dim's value, or -1 for those in `sizes`. The results are followed by saved values."""
    return _pass(text, tuple(constants), tuple(wanted)).run(tensors, sizes, device)


@torch.library.custom_op("dnnc::backward", mutates_args=())
def _backward(
    text: str,
    constants: list[int],
    wanted: list[int],
    sizes: list[int],
    device: torch.device,
    tensors: list[Tensor],
    seeded: Sequence[int],
) -> list[Tensor]:
    """From the saved tensors and the cotangents of the `seeded` results, the gradients of the `wanted` inputs."""
    return _pass(text, tuple(constants), tuple(wanted), tuple(seeded)).run(tensors, sizes, device)


@_forward.register_fake
@_backward.register_fake
def _fake(text: str, constants: Any, wanted: Any, sizes: Any, device: torch.device, _: Any, *seeded: Any) -> Any:
    return _pass(text, tuple(constants), tuple(wanted), *map(tuple, seeded)).empty_results(sizes, device)


def past_the_dispatcher(
    text: str, constants: Sequence[int], wanted: Sequence[int], seeded: Sequence[int] | None = None
) -> Callable[[Sequence[Tensor], Sequence[int], torch.device], list[Tensor]]:
    """Either op, for a caller that only hands saved values on, so that they may lie as suits the kernels."""
    own = _pass(text, tuple(constants), tuple(wanted), None if seeded is None else tuple(seeded), is_opaque=True)

    def run_pass(tensors: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> list[Tensor]:
        return own.run(tensors, sizes, device)

    return run_pass


class _Pass:
    def __init__(self, graph: Graph, symbols: Sequence[Symbol], visible: int | None = None) -> None:
        """PyTorch must know the layouts of the first `visible` results, or of all."""
        shown = [replace(x, order=x.order or tuple(range(x.node.rank))) for x in graph.outputs[:visible]]
        self._graph, self._symbols = replace(graph, outputs=(*shown, *graph.outputs[len(shown) :])), symbols
        self._calls: CallCache[Call] = CallCache()

    @functools.cached_property
    def _executable(self) -> Executable:
        return Executable(self._graph)

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> list[Tensor]:
        key = (device, *sizes)
        call, tensors = self._calls.find(key, tensors) or self._prepare(key, tensors, sizes, device)
        return call.run(tensors)

    def empty_results(self, sizes: Sequence[Any], device: torch.device) -> list[Tensor]:
        bindings = dict(zip(self._symbols, sizes, strict=True))
        return [
            torch.empty_permuted(
                [evaluate(extent, bindings) for extent in output.node.shape],
                output.order or (),
                dtype=output.node.dtype.storage,
                device=engine_device(output.engine, device),
            )
            for output in self._graph.outputs
        ]

    def _prepare(
        self, key: Hashable, tensors: Sequence[Tensor], sizes: Sequence[int], device: torch.device
    ) -> tuple[Call, list[Tensor]]:
        bindings = dict(zip(self._symbols, sizes, strict=True))
        tensors = arguments.as_inputs_of(self._graph, tensors, bindings)
        return self._calls.find(key, tensors) or self._calls.add(
            key, tensors, (), self._executable.prepare(tensors, (), bindings, device, session.chooser)
        )


@functools.lru_cache(MOST_CACHED_CALLS)
def _pass(
    text: str,
    constants: tuple[int, ...],
    wanted: tuple[int, ...],
    seeded: tuple[int, ...] | None = None,
    is_opaque: bool = False,
) -> _Pass:
    names = _program(text).function.dim_names
    symbols = [Symbol(name) for name, value in zip(names, constants, strict=True) if value < 0]
    if not wanted:
        return _Pass(_graph(text, constants), symbols)
    trainable = _trainable(text, constants, wanted)
    forward = trainable.derivative.forward
    if seeded is None:
        return _Pass(forward, symbols, trainable.results if is_opaque else None)
    return _Pass(trainable.derivative.backward(seeded, [forward.inputs[at].order for at in wanted]), symbols)


@functools.lru_cache(MOST_CACHED_CALLS)
def _trainable(text: str, constants: tuple[int, ...], wanted: tuple[int, ...]) -> Trainable:
    return Trainable(_graph(text, constants), wanted)


def _graph(text: str, constants: Sequence[int]) -> Graph:
    function = _program(text).function
    return expand(function, {name: n for name, n in zip(function.dim_names, constants, strict=True) if n >= 0})

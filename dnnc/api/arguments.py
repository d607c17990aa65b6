"""Checks a call against a function's declared types, and finds its sizes and its device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from dnnc.errors import Error, located, unknown
from dnnc.ir import expr
from dnnc.ir.expr import Symbol
from dnnc.ir.graph import Graph, Output
from dnnc.ir.printer import print_item, print_type
from dnnc.ir.program import Function, Parameter
from dnnc.ir.storage import stored_shape
from dnnc.runtime.buffers import byte_span, has_memory, overlaps_itself
from dnnc.runtime.devices import CPU, default_device, engine_device

_TRACING_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


def in_order(
    function: Function, parameters: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    names = [parameter.name.text for parameter in parameters]
    with located(function.name.location):
        if len(args) > len(names):
            raise Error(f"{print_item(function.name)} takes {len(names)} argument(s), not {len(args)}")
        given = dict(zip(names, args, strict=False))
        for name in kwargs:
            if name in given:
                raise Error(f"argument {name!r} is given twice")
            if name not in names:
                raise unknown("argument", name, names)
    given |= kwargs
    for parameter in parameters:
        if parameter.name.text not in given:
            hint = "; give it by position, since out= is for results" * (parameter.name.text == "out")
            raise Error(f"no tensor is given for {print_item(parameter.name)}{hint}", parameter.name.location)
    return [given[name] for name in names]


def require_no_transform() -> None:
    """A tracer would record the allocations and miss the kernels, and the others would allocate no memory."""
    if torch._C._are_functorch_transforms_active():
        raise Error("dnnc takes no part in torch.func")
    if forward_ad._current_level >= 0:
        raise Error("dnnc has no forward-mode derivatives")
    if torch._C._is_tracing() or any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
        raise Error("dnnc cannot run under torch.jit.trace, make_fx or fake tensors; use torch.compile or torch.export")


def require_dense(value: Any, what: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise Error(f"{what} must be a torch tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested or value.is_neg() or value.device.type not in ("cpu", "cuda"):
        raise Error(f"{what} must be a plain, dense tensor on the CPU or a GPU")


def require_tensor(value: Any, what: str) -> None:
    require_dense(value, what)
    try:
        is_backed = value.numel() == 0 or has_memory(value)
    except RuntimeError:
        is_backed = False
    if not is_backed:
        raise Error(f"{what} has no memory of its own, as under tracing, torch.func or fake tensors")
    if value.numel() and value.storage_offset() * value.itemsize + byte_span(value) > value.untyped_storage().nbytes():
        raise Error(f"{what} reaches past the end of its storage, which was resized")


def require_tensors(parameters: Sequence[Parameter], tensors: Sequence[Any]) -> None:
    for parameter, tensor in zip(parameters, tensors, strict=True):
        with located(parameter.name.location):
            require_tensor(tensor, print_item(parameter.name))


def bind_dims(
    parameters: Sequence[Parameter], tensors: Sequence[torch.Tensor], partial: bool = False
) -> dict[str, int]:
    """The value of each named dim. With `partial`, a blocked dim that no other dim gives may stay open."""
    dims: dict[str, int] = {}
    for parameter, tensor in zip(parameters, tensors, strict=True):
        declared, name = parameter.type, print_item(parameter.name)
        assert declared.dtype is not None
        with located(parameter.name.location):
            require_dense(tensor, name)
            if tensor.dtype != declared.dtype.storage:
                raise Error(
                    f"{name} is {print_type(declared)}, so it needs {declared.dtype.storage}, not {tensor.dtype}"
                )
        for dim, extent in _logical_extents(parameter, tensor):
            dims.setdefault(dim, extent)
    for parameter, tensor in zip(parameters, tensors, strict=True):
        declared, name = parameter.type, print_item(parameter.name)
        assert declared.dtype is not None
        assert declared.dims is not None
        named = [dim for dim in declared.dims if isinstance(dim, str)]
        shape = tuple(dims.get(dim, 2) if isinstance(dim, str) else dim for dim in declared.dims)
        with located(parameter.name.location):
            expected = list(stored_shape(declared.dtype, shape, declared.layout))
            if len(expected) != tensor.dim():
                raise Error(f"{name} is {print_type(declared)}, so it needs {len(expected)} dim(s), not {tensor.dim()}")
            if open_dims := [dim for dim in named if dim not in dims]:
                if partial:
                    continue
                raise Error(
                    f"padding hides the blocked dim {open_dims[0]}; give a number, or name it in a plain dim too"
                )
            if expected != list(tensor.shape):
                known = "".join(f", with {dim} = {dims[dim]}" for dim in dict.fromkeys(named))
                raise Error(
                    f"{name} is {print_type(declared)}{known}, so it needs shape {expected}, not {list(tensor.shape)}"
                )
    return dims


def _logical_extents(parameter: Parameter, tensor: torch.Tensor) -> list[tuple[str, int]]:
    """What the tensor's shape says of named dims: each is stored whole, halved, or hidden in blocks."""
    declared = parameter.type
    assert declared.dtype is not None
    assert declared.dims is not None
    probes = [expr.of(Symbol(dim)) * 2 if isinstance(dim, str) else dim for dim in declared.dims]
    stored = stored_shape(declared.dtype, tuple(probes), declared.layout)
    extents = []
    for size, extent in zip(stored, tensor.shape, strict=False):
        if isinstance(symbol := expr.only_atom(size // max(expr.content(size), 1)), Symbol):
            extents.append((symbol.name, extent * 2 // expr.content(size)))
    return extents


def find_device(
    parameters: Sequence[Parameter], tensors: Sequence[torch.Tensor], fallback: torch.device | None = None
) -> torch.device:
    """The device that runs the kernels: that of the tensors whose engine is not declared."""
    undeclared = [(p, tensor.device) for p, tensor in zip(parameters, tensors, strict=True) if p.type.engine is None]
    gpus = [tensor.device for tensor in tensors if tensor.is_cuda]
    device = next((d for _, d in undeclared if d != CPU), gpus[0] if gpus else fallback or default_device())
    for parameter, tensor in zip(parameters, tensors, strict=True):
        with located(parameter.name.location):
            if tensor.device != (expected := engine_device(parameter.type.engine, device)):
                hint = "; move it, declare it `on cpu`, or call inside dnnc.interpret()" * (tensor.device == CPU)
                raise Error(f"{print_item(parameter.name)} is on {tensor.device}, but must be on {expected}{hint}")
    return device


def check_outs(
    outs: Sequence[Any], outputs: Sequence[Output], sizes: Mapping[Symbol, int], device: torch.device
) -> None:
    if len(outs) != len(outputs):
        raise Error(f"out= needs a tensor or None for each of the {len(outputs)} result(s), and has {len(outs)}")
    for out, output in zip(outs, outputs, strict=True):
        if out is None:
            continue
        require_tensor(out, what := f"out= for {output.name!r}")
        shape = [expr.evaluate(extent, sizes) for extent in output.node.shape]
        expected = f"{output.node.dtype.storage} {shape} on {engine_device(output.engine, device)}"
        if (actual := f"{out.dtype} {list(out.shape)} on {out.device}") != expected:
            raise Error(f"{what} must be {expected}, not {actual}")
        if overlaps_itself(out):
            raise Error(f"{what} has elements that share memory, as an expanded tensor does")


def as_inputs_of(graph: Graph, tensors: Sequence[torch.Tensor], sizes: Mapping[Symbol, int]) -> list[torch.Tensor]:
    """For a pass that PyTorch calls. Autograd's gradients may be sparse, negated views, or zeros without memory.

    Nor does it notice that a saved tensor was given other `.data`, was freed, or came back changed from its hooks.
    """
    tensors = [x.clone() if x._is_zerotensor() else x.to_dense().resolve_neg() for x in tensors]
    expected = [(x.dtype.storage, [expr.evaluate(extent, sizes) for extent in x.shape]) for x in graph.inputs]
    if (given := [(tensor.dtype, list(tensor.shape)) for tensor in tensors]) != expected:
        raise Error(f"@{graph.name} was traced for the tensors {expected}, not {given}")
    for x, tensor in zip(graph.inputs, tensors, strict=True):
        require_tensor(tensor, f"%{x.name} of @{graph.name}")
    return tensors

"""Makes the functions of `dnnc.ops` from the primitives."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dnnc.api.autograd import remember
from dnnc.api.compiled import Compiled, outside_dynamo
from dnnc.api.recording import ACTIVE, Recorder, caller_location
from dnnc.errors import Error, unknown
from dnnc.ir import dtypes
from dnnc.ir.layouts import parse_layout
from dnnc.ir.parser import parse_engine, parse_type
from dnnc.ir.program import Type
from dnnc.ir.signature import Primitive
from dnnc.primitives import PRIMITIVES

_TEXT_ONLY = {"scan"}
_RESULT_OPTIONS = ("dtype", "layout", "device", "out")


class Typed(NamedTuple):
    """A tensor with the type that it holds, where its own shape cannot say: `Typed(w, "u4[4096, 512]")`."""

    tensor: torch.Tensor
    type: str

    def declared(self) -> Type:
        declared = parse_type(str(self.type))
        if any(isinstance(dim, str) for dim in declared.dims or ()):
            raise Error(f"the dims of a Typed tensor must be numbers, not {self.type}")
        return declared


def call_key(value: Any) -> Any:
    """What a recorded function assumes of an argument."""
    if isinstance(value, torch.Tensor):
        return value.is_nested or value.shape, value.dtype, value.device
    if isinstance(value, list | tuple):
        return type(value), *map(call_key, value)
    # repr tells 1 from 1.0 and from True. Any other object, a module say, is itself or another.
    if isinstance(value, int | float):
        return repr(value)
    if type(value).__hash__ is None:
        raise Error(f"a {type(value).__name__} is neither a torch tensor nor hashable, as a constant must be")
    return type(value), value


def _result_type(dtype: Any, layout: Any, device: Any) -> Type:
    if isinstance(dtype, torch.dtype):
        dtype = dtypes.from_torch(dtype).name
    if dtype is not None and str(dtype) not in dtypes.DTYPES:
        raise unknown("dtype", str(dtype), dtypes.DTYPES)
    return Type(
        dtypes.DTYPES.get(dtype),
        layout=None if layout is None else parse_layout(str(layout)),
        engine=None if device is None else parse_engine(str(device)),
    )


def _by_name(primitive: Primitive, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(primitive.signature.parameters)
    for name in kwargs.keys() - names:
        raise unknown(f"argument of {primitive.name}", name, [*names, *_RESULT_OPTIONS])
    try:
        return dict(primitive.signature.bind_partial(*args, **kwargs).arguments)
    except TypeError as error:
        raise Error(f"{primitive.name}: {error}") from None


def _compile(primitive: Primitive, arguments: dict[str, Any], result: Type, crosses: bool) -> Compiled:
    """With a stated device, the first operand may be anywhere."""
    recorder, stand_ins = Recorder(primitive.name), dict(arguments)
    for position, (name, value) in enumerate(
        item for item in arguments.items() if isinstance(item[1], torch.Tensor | Typed)
    ):
        tensor, declared = (value.tensor, value.declared()) if isinstance(value, Typed) else (value, Type())
        if crosses and position == 0 and isinstance(tensor, torch.Tensor) and tensor.is_cpu:
            declared = replace(declared, engine="cpu")
        stand_ins[name] = recorder.parameter(name, tensor, declared)
    return recorder.finish(recorder.record(primitive.name, stand_ins, result))


def _make(primitive: Primitive) -> Callable[..., Any]:
    known: dict[Hashable, tuple[Compiled, list[str]]] = {}
    names = list(primitive.signature.parameters)

    def op(
        *args: Any, dtype: Any = None, layout: Any = None, device: Any = None, out: Any = None, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return outside_dynamo(op, *args, dtype=dtype, layout=layout, device=device, out=out, **kwargs)
        try:
            if recorder := ACTIVE.get():
                if out is not None:
                    raise Error("inside dnnc.jit an op takes no out=; give it to the jitted function")
                declared = _result_type(dtype, layout, device)
                first, *others = recorder.record(primitive.name, _by_name(primitive, args, kwargs), declared)
                return (first, *others) if others else first
            key = (*map(call_key, args), *kwargs, *map(call_key, kwargs.values()), repr((dtype, layout, device)))
            if (found := known.get(key)) is None:
                arguments = _by_name(primitive, args, kwargs)
                compiled = _compile(primitive, arguments, _result_type(dtype, layout, device), device is not None)
                found = remember(known, key, (compiled, [parameter.name.text for parameter in compiled.parameters]))
            compiled, tensor_names = found
            kwargs.update(zip(names, args, strict=False))
            result = compiled(
                *[x.tensor if isinstance(x := kwargs[name], Typed) else x for name in tensor_names], out=out
            )
            op.kernels = compiled.kernels  # type: ignore[attr-defined]
            return result
        except Error as error:
            error.location = error.location or caller_location()
            raise

    options = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _RESULT_OPTIONS)
    own = (parameter.replace(annotation=parameter.empty) for parameter in primitive.signature.parameters.values())
    op.__name__ = op.__qualname__ = primitive.name
    op.__doc__, op.__module__ = primitive.define.__doc__, "dnnc.ops"
    op.kernels = []  # type: ignore[attr-defined]
    op.__signature__ = inspect.Signature([*own, *options])  # type: ignore[attr-defined]
    return op


OPS = {name: _make(primitive) for name, primitive in PRIMITIVES.items() if name not in _TEXT_ONLY}

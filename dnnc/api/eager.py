"""Makes the functions of `dnnc.ops` from the primitives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from dnnc.api.recorded import Arguments, Recorded
from dnnc.api.recording import ACTIVE, Typed
from dnnc.api.trees import outline
from dnnc.errors import Error, unknown
from dnnc.ir import dtypes
from dnnc.ir.layouts import parse_layout
from dnnc.ir.parser import parse_engine
from dnnc.ir.printer import print_type
from dnnc.ir.program import Type
from dnnc.ir.signature import Primitive
from dnnc.primitives import PRIMITIVES

_TEXT_ONLY = {"scan", "gradient"}
_RESULT_OPTIONS = ("dtype", "layout", "device", "out")


class Op(Recorded):
    def __init__(self, primitive: Primitive) -> None:
        super().__init__(functools.partial(_record, primitive), primitive.name)
        options = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _RESULT_OPTIONS)
        own = (parameter.replace(annotation=parameter.empty) for parameter in primitive.signature.parameters.values())
        self._primitive, self.__signature__ = primitive, inspect.Signature([*own, *options])
        self.__name__ = self.__qualname__ = primitive.name
        self.__doc__, self.__module__ = primitive.define.__doc__, "dnnc.ops"

    def __repr__(self) -> str:
        return f"<dnnc op {self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__

    def _key(self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[torch.Tensor]) -> Hashable:
        """An op heeds none of PyTorch's switches."""
        return (*kwargs, outline((*args, *kwargs.values()), tensors)) if kwargs else outline(args, tensors)

    def _restate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """By name, as the program's parameters are. With a stated device, the first operand may be anywhere."""
        arguments = _by_name(self._primitive, args, {name: kwargs[name] for name in kwargs.keys() - _RESULT_OPTIONS})
        if self._primitive.variadic:
            return args, kwargs
        named = dict(zip(arguments, args, strict=False)) | dict(kwargs)
        first = next((name for name, x in arguments.items() if isinstance(x, torch.Tensor | Typed)), None)
        if first and kwargs.get("device") is not None:
            x = arguments[first]
            tensor, declared = (x.tensor, x.declared()) if isinstance(x, Typed) else (x, Type())
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
                named[first] = Typed(tensor, print_type(replace(declared, engine="cpu")))
        return (), named


def _record(
    primitive: Primitive, /, *args: Any, dtype: Any = None, layout: Any = None, device: Any = None, **kwargs: Any
) -> Any:
    recorder = ACTIVE.get()
    assert recorder is not None
    declared = _result_type(dtype, layout, device)
    first, *others = recorder.record(primitive.name, _by_name(primitive, args, kwargs), declared)
    return (first, *others) if others else first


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


def _by_name(primitive: Primitive, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = list(primitive.signature.parameters)
    for name in kwargs.keys() - names:
        raise unknown(f"argument of {primitive.name}", name, [*names, *_RESULT_OPTIONS])
    if primitive.variadic and len(args) == 1 and isinstance(args[0], list | tuple):
        (args,) = args
    try:
        return dict(primitive.signature.bind_partial(*args, **kwargs).arguments)
    except TypeError as error:
        raise Error(f"{primitive.name}: {error}") from None


OPS = {name: Op(primitive) for name, primitive in PRIMITIVES.items() if name not in _TEXT_ONLY}

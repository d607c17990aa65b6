"""`dnnc.jit`: a graph from PyTorch code, by running it on tensors without data and recording its ATen ops."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dnnc.api.recorded import Recorded
from dnnc.errors import Error
from dnnc.frontends.tracing import Tracer


def jit(function: Callable[..., Any]) -> Jitted:
    """Compiles a function of PyTorch code and `dnnc.ops`. Arguments that are not tensors are constants."""
    if not callable(function):
        raise Error(f"jit takes a Python function, not a {type(function).__name__}")
    return Jitted(function)


class Traced(Recorded):
    """A recorded function that may use PyTorch's ops too."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        owners = [x for x in (function, getattr(function, "__self__", None)) if isinstance(x, torch.nn.Module)]
        super().__init__(function, getattr(function, "__name__", "jitted"), owners)

    def __reduce__(self) -> Any:
        """As a function pickles: by its name, where the decorator put this in its place."""
        name = getattr(self._function, "__qualname__", "")
        is_named = getattr(inspect.getmodule(self._function), name, None) is self
        return name if is_named else (type(self), (self._function,))

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        # Autocast's cache would hand the trace a weight's stale copy, or keep a traced one for later.
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        # Under torch.export no mode hears of the functions, so all ops are kept whole, as in inference mode.
        whole = torch._C._AutoDispatchBelowAutograd if torch.compiler.is_exporting() else contextlib.nullcontext
        try:
            with whole(), Tracer():
                yield
        finally:
            torch.set_autocast_cache_enabled(was_caching)


class Jitted(Traced):
    """It can also be a method. PyTorch 2.11's Dynamo cannot read such an object from an instance's attribute."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        bind: Any = functools.partial if torch.compiler.is_dynamo_compiling() else types.MethodType
        return self if instance is None else bind(self, instance)

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` reads that of a module's `forward`."""
        return self._function.__code__

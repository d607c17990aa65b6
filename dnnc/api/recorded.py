"""A Python function of tensors, called as the programs that it records. Ops and jitted functions are of this kind."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.utils import _pytree as pytree

from dnnc.api import capture
from dnnc.api.arguments import require_no_transform
from dnnc.api.autograd import Differentiated
from dnnc.api.calls import CallCache, as_outs, remember
from dnnc.api.recording import ACTIVE, Recorder, Trace, Typed, caller_location, draw_seed
from dnnc.api.trees import fill, numbered, outline
from dnnc.errors import Error
from dnnc.runtime.call import Call, Outs
from dnnc.runtime.compiler import Kernel

Arguments: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]

_is_any_autocast_enabled, _default_dtype = torch._C._is_any_autocast_enabled, torch.get_default_dtype
_precision = torch._C._get_fp32_precision_getter


class Recorded:
    """The function's Python runs once for each set of shapes and constants. Its kernels are shared among shapes."""

    def __init__(self, function: Callable[..., Any], name: str, owners: Sequence[torch.nn.Module] = ()) -> None:
        self._function, self._name, self.owners = function, name, list(owners)
        self._switches: tuple[str, ...] = ()
        """The TF32 switches that any of its traces has read."""
        self._traces: dict[Hashable, Trace] = {}
        self._calls: CallCache[tuple[Call | Differentiated, Trace]] = CallCache()
        self.kernels: list[Kernel] = []
        """What the last call launched, in order."""

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return capture.under_dynamo(self, args, kwargs, out)
        try:
            if ACTIVE.get():
                if out is not None:
                    raise Error("inside dnnc.jit a call takes no out=; give it to the outermost jitted function")
                return self._function(*args, **kwargs)
            if is_exporting():
                return capture.under_export(self, args, kwargs, out)
            tensors: list[torch.Tensor] = []
            key, outs = self._key(args, kwargs, tensors), () if out is None else as_outs(out)
            (call, trace), inputs = self._calls.find(key, tensors, outs) or self._prepare(args, kwargs, outs)
            if trace.seed is not None:
                inputs[trace.seed] = draw_seed(inputs[trace.seed].device)
            self.kernels = call.kernels
            results = call.run(inputs, outs)
            return results[0] if type(trace.results) is int else fill(trace.results, results)
        except Error as error:
            error.location = error.location or caller_location()
            raise

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
        """The program for these arguments, whose tensors need no data."""
        args, kwargs = self._restate(args, kwargs)

        def key() -> Hashable:
            tensors: list[torch.Tensor] = []
            return self._key(args, kwargs, tensors), _types(tensors), torch.is_grad_enabled()

        trace = self._traces.get(key())
        if trace is None or trace.captured_types != _types(trace.captured):
            trace = self._record(args, kwargs)
            remember(self._traces, key(), trace)  # recording may have added a switch to it
        return trace

    def _restate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """The arguments to record with, in place of a call's. They must keep the order of the tensors."""
        return args, kwargs

    def _title(self, args: Sequence[Any]) -> str:
        """The program's name, with which those of its kernels begin."""
        return self._name

    def _listening(self) -> contextlib.AbstractContextManager[Any]:
        """The context that the function is recorded in."""
        return contextlib.nullcontext()

    def _key(self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[torch.Tensor]) -> Hashable:
        casts = _is_any_autocast_enabled() and tuple(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
        )
        arguments = outline((*args, kwargs, self.owners) if kwargs or self.owners else args, tensors)
        precisions = self._switches and tuple(_precision("cuda", op) for op in self._switches)
        return arguments, len(args), casts, _default_dtype(), precisions

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], outs: Outs
    ) -> tuple[tuple[Call | Differentiated, Trace], list[torch.Tensor]]:
        require_no_transform()
        tensors: list[torch.Tensor] = []
        trace = self.trace(args, kwargs)
        key = self._key(args, kwargs, tensors)
        call, _ = trace.compiled.prepare([*tensors, *trace.captured], outs)
        return self._calls.add(key, tensors, outs, (call, trace), trace.captured)

    def _record(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
        recorder, names = Recorder(self._title(args)), _argument_names(self._function, args, kwargs)

        def stand_in(name: str, value: Any) -> Any:
            if isinstance(value, Typed):
                return recorder.parameter(name, value.tensor, value.declared())
            return recorder.parameter(name, value) if isinstance(value, torch.Tensor) else value

        def stand_ins(name: str, value: Any) -> Any:
            return pytree.tree_map(functools.partial(stand_in, name), value, is_leaf=lambda x: isinstance(x, Typed))

        args = [stand_ins(names[min(position, len(names) - 1)], value) for position, value in enumerate(args)]
        kwargs = {name: stand_ins(name, value) for name, value in kwargs.items()}
        given = len(recorder.tensors)
        with recorder.active(), self._listening():
            results, template = numbered(self._function(*args, **kwargs))
        if not results or not all(isinstance(result, torch.Tensor) for result in results):
            raise Error(f"{self._name} must return a tensor, or tuples, lists and dicts of tensors")
        self._switches = tuple(sorted(recorder.switches.union(self._switches)))
        compiled, captured = recorder.finish(results), recorder.tensors[given:]
        seed = next((at for at, tensor in enumerate(recorder.tensors) if tensor is recorder.seed), None)
        return Trace(compiled, captured, _types(captured), seed, template)


def fpmath_of(op: Literal["rnn", "matmul", "conv"]) -> str:
    """What PyTorch's TF32 switch for such ops allows. The trace in hand then depends on it."""
    if recorder := ACTIVE.get():
        recorder.switches.add(op)
    return "tf32" if _precision("cuda", op) == "tf32" else "f32"


def _types(tensors: Sequence[torch.Tensor]) -> Hashable:
    return tuple(x.is_nested or x.layout != torch.strided or (x.shape, x.stride(), x.dtype, x.device) for x in tensors)


def _argument_names(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    try:
        return list(inspect.signature(function).bind(*args, **kwargs).arguments)
    except ValueError:
        return ["x"]  # PyTorch's built-in functions have no signatures
    except TypeError as error:
        raise Error(str(error)) from None

"""`dnnc.jit`: a graph from PyTorch code, by running it on tensors without data and recording its ATen ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from dnnc import ops
from dnnc.api.autograd import remember
from dnnc.api.compiled import Compiled
from dnnc.api.eager import Typed, call_key
from dnnc.api.recording import ACTIVE, Recorder, caller_location
from dnnc.errors import Error
from dnnc.frontends.aten import RULES
from dnnc.runtime.compiler import Kernel


def jit(function: Callable[..., Any]) -> Jitted:
    """Compiles a function of PyTorch code and `dnnc.ops`. Arguments that are not tensors are constants."""
    if not callable(function):
        raise Error(f"jit takes a Python function, not a {type(function).__name__}")
    return Jitted(function)


class _Trace(NamedTuple):
    compiled: Compiled
    captured: list[torch.Tensor]
    structure: pytree.TreeSpec


class Jitted:
    """The function's Python runs once for each set of shapes and constants. Its kernels are shared among shapes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: dict[Hashable, _Trace] = {}
        self.kernels: list[Kernel] = []
        """What the last call launched, in order."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if ACTIVE.get():
            return self._function(*args, **kwargs)
        if not kwargs and all(isinstance(argument, torch.Tensor) for argument in args):
            leaves, structure = args, None
        else:
            leaves, structure = pytree.tree_flatten((args, kwargs), _is_typed)  # type: ignore[assignment]
        try:
            key = (structure, *map(call_key, leaves), torch.is_grad_enabled())
            trace = self._traces.get(key) or remember(self._traces, key, self._trace(args, kwargs))
            tensors = [x.tensor if isinstance(x, Typed) else x for x in leaves if isinstance(x, torch.Tensor | Typed)]
            results = trace.compiled(*tensors, *trace.captured, out=out)
        except Error as error:
            error.location = error.location or caller_location()
            raise
        self.kernels = trace.compiled.kernels
        if trace.structure.is_leaf():
            return results
        return pytree.tree_unflatten(results if isinstance(results, tuple) else [results], trace.structure)

    def _trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Trace:
        recorder = Recorder(getattr(self._function, "__name__", "jitted"))
        try:
            names = list(inspect.signature(self._function).bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise Error(f"{recorder.name}: {error}") from None

        def stand_in(name: str, value: Any) -> Any:
            if isinstance(value, Typed):
                return recorder.parameter(name, value.tensor, value.declared())
            return recorder.parameter(name, value) if isinstance(value, torch.Tensor) else value

        def stand_ins(name: str, value: Any) -> Any:
            return pytree.tree_map(functools.partial(stand_in, name), value, is_leaf=_is_typed)

        args = [stand_ins(names[min(position, len(names) - 1)], value) for position, value in enumerate(args)]
        kwargs = {name: stand_ins(name, value) for name, value in kwargs.items()}
        given, token = len(recorder.tensors), ACTIVE.set(recorder)
        try:
            with _Tracer(recorder):
                results, structure = pytree.tree_flatten(self._function(*args, **kwargs))
        finally:
            ACTIVE.reset(token)
        if not results or not all(isinstance(result, torch.Tensor) for result in results):
            raise Error(f"{recorder.name} must return a tensor, or tuples, lists and dicts of tensors")
        return _Trace(recorder.finish(results), recorder.tensors[given:], structure)


def _is_typed(value: object) -> bool:
    return isinstance(value, Typed)


class _Tracer(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder, self.takes_gradients = recorder, torch.is_grad_enabled()

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        try:
            return self._record(op, args, kwargs or {})
        except Error as error:
            error.location = error.location or caller_location()
            raise

    def _record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if name in ("_local_scalar_dense", "is_nonzero"):
            raise Error("a jitted function cannot read a tensor's value in Python; use torch.where to choose by it")
        if op._schema.is_mutable:
            raise Error(f"a jitted function cannot change a tensor in place, as {name} does; return a new one")
        if name == "lift_fresh":
            return args[0]
        if name not in RULES:
            raise Error(f"dnnc.jit cannot compile {op}")
        metas, options = pytree.tree_map_only(torch.Tensor, _meta, (args, kwargs))
        try:
            expected = op(*metas, **{key: "meta" if key == "device" else value for key, value in options.items()})
        except (RuntimeError, IndexError) as error:
            raise Error(f"{name}: {error}") from None
        try:
            inspect.signature(RULES[name]).bind(*args, **kwargs, to=expected)
        except TypeError:
            raise Error(f"dnnc.jit cannot compile {op} with these arguments") from None
        return pytree.tree_map(self._result, expected, RULES[name](*args, **kwargs, to=expected))

    def _result(self, expected: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """With PyTorch's strides, on which its choice between a view and a copy depends."""
        if self.takes_gradients and not torch.is_grad_enabled():
            value = ops.detach(value)
        return self.recorder.stand_in(self.recorder.name_of(value), expected.stride())


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

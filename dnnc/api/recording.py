"""Turns Python calls on tensors into a function of statements. `dnnc.ops` and `dnnc.jit` both go through this."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import numbers
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes

from dnnc.api.arguments import bind_dims, require_dense
from dnnc.api.compiled import Compiled, outside_dynamo
from dnnc.errors import Error, Location
from dnnc.ir import dtypes
from dnnc.ir.parser import parse_type
from dnnc.ir.program import (
    Argument,
    Call,
    Function,
    FunctionName,
    Item,
    Module,
    Parameter,
    Statement,
    Type,
    ValueName,
    Word,
)
from dnnc.passes.expand import Scope
from dnnc.primitives import PRIMITIVES
from dnnc.runtime.devices import default_device

ACTIVE: ContextVar[Recorder | None] = ContextVar("recorder", default=None)

_LIBRARIES = (Path(__file__).parents[1], Path(torch.__file__).parent, Path(contextlib.__file__))
_compiled: dict[str, Compiled] = {}


def caller_location() -> Location | None:
    """The innermost line of the user's own Python."""
    frame = inspect.currentframe()
    while frame and any(Path(frame.f_code.co_filename).is_relative_to(library) for library in _LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return None
    file, position = frame.f_code.co_filename, inspect.getframeinfo(frame, 0).positions
    line = linecache.getline(file, frame.f_lineno, frame.f_globals)
    return Location(file, frame.f_lineno, ((position and position.col_offset) or 0) + 1, line.rstrip())


def mistake(message: str) -> Error:
    """An error at the user's line, for code that Dynamo follows. It cannot raise one, but can quote the message."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=message)
        return outside_dynamo(mistake, message)  # type: ignore[no-any-return]
    return Error(message, caller_location())


def draw_seed(device: torch.device) -> torch.Tensor:
    """From PyTorch's generator and on the device, so that `manual_seed` repeats it and a CUDA graph does not."""
    return torch.randint(2**63 - 1, (), device=device)


class Typed(NamedTuple):
    """A tensor with the type that it holds, where its own shape cannot say: `Typed(w, "u4[4096, 512]")`."""

    tensor: torch.Tensor
    type: str

    def declared(self) -> Type:
        declared = parse_type(str(self.type))
        if any(isinstance(dim, str) for dim in declared.dims or ()):
            raise Error(f"the dims of a Typed tensor must be numbers, not {self.type}")
        return declared


class StandIn(torch.Tensor):
    """A recorded value: a tensor with a logical shape, a dtype and a device, and no data."""

    value: ValueName
    is_aliased = False
    """Whether a change in place would show elsewhere: in the caller's tensor, or in a view."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def without_data(
        cls, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, device: torch.device
    ) -> StandIn:
        return cls._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced {self.dtype}{list(self.shape)}>"

    def tolist(self, *_: Any, **__: Any) -> NoReturn:
        raise Error("a jitted function cannot read a tensor's value in Python, or hook into it", caller_location())

    numpy = register_hook = tolist

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Error("this tensor was made while dnnc.jit traced a function, and has no value outside of it")


class Trace(NamedTuple):
    compiled: Compiled
    captured: list[torch.Tensor]
    """The tensors that the function found by itself. The program takes them after the arguments'."""
    captured_types: Hashable
    seed: int | None
    """The position of the input that each call draws anew."""
    results: Any
    """A template for `fill`."""


class Recorder:
    def __init__(self, name: str, device: torch.device | None = None) -> None:
        self.name, self.takes_gradients, self._device = name, torch.is_grad_enabled(), device
        self.tensors: list[torch.Tensor] = []
        """The real tensor of each parameter that has one."""
        self._parameters: list[Parameter] = []
        self._statements: list[Statement] = []
        self._scope = Scope(Module(), {})
        self._captured: dict[int, ValueName] = {}
        self._outermost, self._streams = self, itertools.count()
        self.switches: set[str] = set()
        """PyTorch's TF32 switches that the function has read."""
        self.seed: torch.Tensor | None = None
        """The one of `tensors` that each call replaces by a new `draw_seed`."""

    def parameter(self, wanted: str, tensor: torch.Tensor, declared: Type = Type()) -> StandIn:
        require_dense(tensor, wanted)
        self.tensors.append(tensor)
        self._device = self._device or tensor.device
        if declared.dims is not None and declared.dims != tensor.shape:
            stand_in = self.placeholder(wanted, declared.dims, tensor.dtype, declared)
            bind_dims(self._parameters[-1:], [tensor])  # once its dims have names, any sizes would fit
            return stand_in
        return self.placeholder(wanted, tensor.shape, tensor.dtype, declared, tensor.stride())

    def placeholder(
        self,
        wanted: str,
        shape: Sequence[int | str],
        dtype: torch.dtype,
        declared: Type = Type(),
        strides: Sequence[int] | None = None,
    ) -> StandIn:
        declared = replace(declared, dtype=declared.dtype or dtypes.from_torch(dtype), dims=tuple(shape), location=None)
        self._parameters.append(parameter := Parameter(self._fresh(wanted), declared))
        self._scope.declare(parameter)
        stand_in = self.stand_in(parameter.name, strides)
        stand_in.is_aliased = True
        return stand_in

    def nested(self, name: str) -> Recorder:
        """A recorder for a function that this one will take as an argument."""
        inner = Recorder(f"{name}{len(self._scope.module)}", self._device)
        inner._outermost, inner.switches = self._outermost, self.switches
        return inner

    @property
    def is_nested(self) -> bool:
        return self._outermost is not self

    def fresh_seed(self) -> StandIn:
        """An s64 scalar that is drawn anew for each call. A nested function captures it like a weight."""
        outermost = self._outermost
        if outermost.seed is None:
            with _disable_current_modes():
                outermost.seed = torch.zeros((), dtype=torch.int64, device=self._device or default_device())
        return self.stand_in(self.name_of(outermost.seed))

    def draw_keys(self) -> dict[str, Any]:
        """`seed` and `stream` for a draw that is independent of all others."""
        return {"seed": self.fresh_seed(), "stream": next(self._outermost._streams)}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = ACTIVE.set(self)
        try:
            yield
        finally:
            ACTIVE.reset(token)

    def name_of(self, tensor: torch.Tensor) -> ValueName:
        """A real tensor that the code found by itself, a weight say, becomes a further parameter."""
        if isinstance(tensor, StandIn):
            return tensor.value
        if id(tensor) not in self._captured:
            # PyTorch lets a scalar on the CPU take part in a GPU's ops.
            declared = Type(engine="cpu" if tensor.is_cpu and not tensor.dim() else None)
            self._captured[id(tensor)] = self.parameter("captured", tensor, declared).value
        return self._captured[id(tensor)]

    def stand_in(self, name: ValueName, strides: Sequence[int] | None = None) -> StandIn:
        node = self._scope.values[name.text]
        device = self._device or default_device()
        shape = [int(extent) for extent in node.shape]
        tensor = StandIn.without_data(shape, strides, node.dtype.storage, device)
        tensor.value = name
        return tensor

    def record(self, op: str, arguments: Mapping[str, Any], declared: Type = Type(), count: int = 0) -> list[StandIn]:
        """`count` is the number of results, for an op where that varies."""
        given = [Argument(name, self._argument(name, value)) for name, value in arguments.items() if value is not None]
        if given and given[0].keyword == PRIMITIVES[op].variadic and isinstance(operands := given[0].value, tuple):
            given[:1] = (Argument(None, operand) for operand in operands)
        results = tuple(self._fresh(op + "_" * which) for which in range(count or PRIMITIVES[op].results))
        statement = Statement(results, (Call(Word(op), tuple(given)),), declared)
        self._scope.run(statement)
        self._statements.append(statement)
        return list(map(self.stand_in, results))

    def function(self, results: Sequence[torch.Tensor]) -> Function:
        """Dims become names, so that other sizes find the same kernels."""
        returns, name = tuple(map(self.name_of, results)), FunctionName(self.name)
        return _with_named_dims(
            Function(name, tuple(self._parameters), tuple(self._statements), returns, self._scope.module)
        )

    def finish(self, results: Sequence[torch.Tensor]) -> Compiled:
        compiled = Compiled(self.function(results))
        return _compiled.setdefault(compiled.text, compiled)

    def _fresh(self, wanted: str) -> ValueName:
        stem = re.sub(r"\W", "_", wanted)
        return ValueName(f"{stem}.{len(self._scope.values)}" if stem in self._scope.values else stem)

    def _argument(self, name: str, value: Any) -> Item | tuple[Item, ...]:
        if isinstance(value, list | tuple | range):
            return tuple(self._item(name, item) for item in value)
        return self._item(name, value)

    def _item(self, name: str, value: Any) -> Item:
        if isinstance(value, torch.Tensor):
            if self.takes_gradients and not torch.is_grad_enabled():
                with torch.enable_grad():
                    (value,) = self.record("detach", {"x": value})
            return self.name_of(value)
        if isinstance(value, Function):
            self._scope.module.functions[value.name.text] = value
            return value.name
        if isinstance(value, str | bool):
            return Word(value) if isinstance(value, str) else value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        raise Error(f"{name} cannot be a {type(value).__name__}")


def _with_named_dims(function: Function) -> Function:
    """Equal sizes share a name. 0 and 1 decide emptiness and broadcasting, so they stay numbers."""
    names: dict[int, str] = {}

    def named(parameter: Parameter) -> Parameter:
        declared = parameter.type
        if declared.dtype is None or declared.dtype.is_nibble or (declared.layout and declared.layout.blocks):
            return parameter
        dims = (
            names.setdefault(n, f"D{len(names)}") if isinstance(n, int) and n > 1 else n for n in declared.dims or ()
        )
        return replace(parameter, type=replace(declared, dims=tuple(dims)))

    def with_named_shape(call: Call) -> Call:
        def renamed(argument: Argument) -> Argument:
            if argument.keyword != "shape" or not isinstance(argument.value, tuple):
                return argument
            shape = [Word(names[n]) if isinstance(n, int) and n in names else n for n in argument.value]
            others = [n for n in shape if isinstance(n, int) and n != 1]
            if call.op.text == "reshape" and others and all(isinstance(n, Word) or n > 0 for n in shape):  # type: ignore[operator]
                shape[shape.index(others[0])] = -1
            return replace(argument, value=tuple(shape))

        return replace(call, arguments=tuple(map(renamed, call.arguments)))

    parameters = tuple(map(named, function.parameters))
    statements = (replace(s, calls=tuple(map(with_named_shape, s.calls))) for s in function.statements)
    return replace(function, parameters=parameters, statements=tuple(statements))

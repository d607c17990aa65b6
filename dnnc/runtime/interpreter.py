"""Runs generated kernels on CPU tensors, in Triton's interpreter, in a process that also compiles.

Triton's own switch, TRITON_INTERPRET, is for the whole process and for good. This patches the language for one
launch instead, and mends the places where the interpreter's numbers differ from a GPU's. It uses private names,
which is why Triton's version is capped.
"""

from __future__ import annotations

import contextlib
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from dnnc.lowering.kernel import ThreadLayout
from dnnc.runtime.threads import Cluster, Threads
from dnnc.triton_kernels import threads

LANGUAGE_LOCK = threading.RLock()
"""Held while Triton's language is patched, and while anything compiles."""

_PATIENCE_SECONDS = 120
_Handle, _Builder = interpreter.TensorHandle, interpreter.InterpreterBuilder
_STORED_AS_BITS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{"tanh": np.tanh, "sin": np.sin, "cos": np.cos, "pow": np.power},
    **{"rint": np.rint, "log1p": np.log1p, "expm1": np.expm1},
}
_INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    **{"ex2.approx.ftz.f32": np.exp2, "lg2.approx.ftz.f32": np.log2},
    **{"rcp.approx.ftz.f32": np.reciprocal, "tanh.approx.f32": np.tanh},
    "mov.b64": np.copy,
    "cvt.rn.bf16x2.f32": lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32),
}
_stock_dot, _stock_binary, _stock_atomic = _Builder.create_dot, _Builder.binary_op, _Builder.create_atomic_rmw


def run(
    function: JITFunction,
    blocks: int,
    types_: Sequence[str],
    arguments: Sequence[int],
    at_once: bool,
    layout: ThreadLayout | None,
) -> None:
    """Blocks run one after another, in order, unless they must all run `at_once`. Pointers are host addresses."""
    size = layout.cluster if layout else 1
    at_once |= size > 1
    with LANGUAGE_LOCK, _patched() as scope:
        values = [_argument(tl.str_to_ty(name, None), value) for name, value in zip(types_, arguments, strict=True)]
        program, current, failed = _rewritten(function.fn), threading.local(), threading.Event()

        def program_id(_: Any, axis: int) -> Any:
            return _Handle(np.array([current.block], np.int32), tl.int32)

        def pause() -> None:
            # A block that waits lets the others run, and gives up if one of them has.
            if at_once and failed.wait(1e-4):
                raise CancelledError

        def atomic(*operands: Any) -> Any:
            pause()
            return _stock_atomic(*operands)

        def wait_until(condition: Callable[[], bool]) -> None:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not condition():
                pause()
                assert time.monotonic() < deadline, "a block waits for what never comes"

        def call(jitted: JITFunction, *args: Any, **kwargs: Any) -> Any:
            if jitted.__module__ != threads.__name__:
                return _rewritten(jitted.fn)(*args, **kwargs)
            return _call_twin(getattr(current.threads, jitted.__name__), args)

        def run_block(block: int) -> None:
            current.block, current.threads = block, layout and Threads(clusters[block // size], block % size)
            try:
                with np.errstate(all="ignore"):
                    program(*values)
            except CancelledError:
                pass
            except BaseException:
                failed.set()
                raise

        clusters = [Cluster(size, layout.shared_bytes, wait_until) for _ in range(blocks // size)] if layout else []
        scope.set_attr(_Builder, "create_get_program_id", program_id)
        interpreter.interpreter_builder.set_grid_dim(blocks, 1, 1)
        scope.set_attr(_Builder, "create_atomic_rmw", atomic)
        scope.set_attr(JITFunction, "__call__", call)
        with ThreadPoolExecutor(blocks) as pool:
            list((pool.map if at_once else map)(run_block, range(blocks)))


def _call_twin(twin: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """A result has the dtype that an argument names, if one of its size does, and else its array's."""

    def array(x: Any) -> Any:
        return x.handle.data if isinstance(x, tl.tensor) else list(map(array, x)) if isinstance(x, tuple) else x

    def tensor(data: Any) -> Any:
        own = tl.str_to_ty(f"{data.dtype.kind.replace('f', 'fp')}{8 * data.itemsize}", None)
        dtype = own if own.is_floating() else next((x for x in arguments if isinstance(x, tl.dtype)), own)
        handle = _Handle(data.view(interpreter._get_np_dtype(dtype)), dtype)
        return tl.tensor(handle, dtype if data.size == 1 else tl.block_type(dtype, list(data.shape)))

    result = twin(*map(array, arguments))
    if isinstance(result, list):
        return tuple(map(tensor, result)) if len(result) > 1 else tensor(result[0])
    return None if result is None else tensor(result)


def _argument(dtype: Any, value: int) -> Any:
    return tl.tensor(_Handle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _patched() -> Iterator[Any]:
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        for name, count in {"arange": 2, "full": 3, "zeros": 2}.items():
            scope.set_attr(gl, name, lambda *args, name=name, count=count: getattr(tl, name)(*args[:count]))
        scope.set_attr(
            interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)
        )
        scope.set_attr(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves)
        scope.set_attr(tl, "inline_asm_elementwise", _instruction)
        for name, method in _BUILDER_METHODS.items():
            scope.set_attr(_Builder, name, method)
        for name, function in _LIBDEVICE.items():
            scope.set_attr(libdevice, name, _elementwise(function))
        yield scope
    finally:
        scope.restore()


def _numbers(handle: Any) -> Any:
    stored = _STORED_AS_BITS.get(handle.dtype.scalar.name)
    return handle.data.view(stored).astype(np.float32) if stored else handle.data


def _cast(_: Any, source: Any, dtype: Any, rounding: Any = None) -> Any:
    numbers, scalar = _numbers(source), dtype.scalar
    if scalar.is_fp8():
        largest = float(ml_dtypes.finfo(_STORED_AS_BITS[scalar.name]).max)
        numbers = numbers.clip(-largest, largest)
    raw = interpreter._get_np_dtype(scalar)
    return _Handle(numbers.astype(_STORED_AS_BITS.get(scalar.name, raw)).view(raw), scalar)


def _dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    a, b = (_Handle(_numbers(x), tl.float32) if x.dtype.scalar.name in _STORED_AS_BITS else x for x in (a, b))
    return _stock_dot(builder, a, b, *rest)


def _binary(builder: Any, a: Any, b: Any, op: Any) -> Any:
    """The stock comparison keeps its operands' dtype, and a scalar one is then broadcast as that."""
    result = _stock_binary(builder, a, b, op)
    return _Handle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return _Handle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


_BUILDER_METHODS: dict[str, Callable[..., Any]] = {
    "cast_impl": _cast,
    "create_fp_to_fp": _cast,
    "create_dot": _dot,
    "create_fma": _fma,
    "binary_op": _binary,
    "create_maxnumf": lambda builder, a, b: builder.binary_op(a, b, np.fmax),
    "create_minnumf": lambda builder, a, b: builder.binary_op(a, b, np.fmin),
    # A scalar is an array of one element here, so joining two would give a matrix.
    "create_join": lambda _, a, b: _Handle(
        np.stack([a.data, b.data], -1).reshape(_joined_shape(a.data.shape)), a.dtype.scalar
    ),
}


def _joined_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (2,) if shape == (1,) else (*shape, 2)


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: Any, *others: Any) -> Any:
        result = function(*(tl.cast(operand, x.dtype).handle.data for operand in (x, *others)))
        shaped = max((x, *others), key=lambda operand: len(operand.shape))
        return tl.tensor(_Handle(result.astype(x.handle.data.dtype), x.dtype), shaped.type)

    return call


def _instruction(text: Any, constraints: str, operands: Sequence[Any], *_: Any, **__: Any) -> Any:
    name, *words = str(getattr(text, "value", text)).split()
    if "mul.rn.f32" in words:  # the one block of instructions only skips products by 1
        return operands[0] * operands[1]
    if name == "griddepcontrol.wait;":
        return None
    function = _INSTRUCTIONS[name]

    def flushed(x: Any) -> Any:
        return np.where(abs(x) < np.finfo(np.float32).tiny, 0, x) if "approx" in name else x

    return _elementwise(lambda x: flushed(function(flushed(x))))(*operands)


def _reduce_by_halves(reduction: Any, tensors: Sequence[Any]) -> list[Any]:
    """The stock fallback calls the combiner once for every element."""
    (tensor,), axis = reduction.unravel(tensors, reduction.axis)
    data = tensor.handle.data
    while data.shape[axis] > 1:
        halves = (reduction.to_tensor(half, tensor.dtype) for half in np.split(data, 2, axis))
        data = reduction.combine_fn.fn(*halves).handle.data
    return [reduction.to_tensor(data if reduction.keep_dims else data.squeeze(axis), tensor.dtype)]

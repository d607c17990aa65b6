"""dnnc compiles graphs of DNN primitives to fused Triton kernels."""

import importlib
from types import ModuleType

from dnnc import benchdnn, nn, ops
from dnnc.api.compiled import Compiled, compile
from dnnc.api.loading import parse
from dnnc.api.recording import Typed
from dnnc.errors import Error
from dnnc.frontends.files import load
from dnnc.frontends.jit import jit
from dnnc.ir.program import Function, Module
from dnnc.runtime.devices import interpret
from dnnc.tuning.session import tune

__all__ = [
    "Compiled",
    "Error",
    "Function",
    "Module",
    "Typed",
    "benchdnn",
    "compile",
    "interpret",
    "jit",
    "load",
    "nn",
    "ops",
    "parse",
    "tune",
]


def __getattr__(name: str) -> ModuleType:
    """`dnnc.onnx` is imported at its first use, since it needs an optional package."""
    if name != "onnx":
        raise AttributeError(f"module 'dnnc' has no attribute {name!r}")
    return importlib.import_module("dnnc.onnx")

"""dnnc compiles graphs of DNN primitives to fused Triton kernels."""

import importlib
from types import ModuleType

from dnnc import nn, ops
from dnnc.api.compiled import Compiled, compile
from dnnc.api.loading import parse
from dnnc.api.recording import Typed
from dnnc.errors import Error
from dnnc.frontends import gradient as _gradient  # noqa: F401  # registers the op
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
    """Two front ends are imported at their first use: few programs need them, and ONNX's package is optional."""
    if name not in ("benchdnn", "onnx"):
        raise AttributeError(f"module 'dnnc' has no attribute {name!r}")
    return importlib.import_module(f"dnnc.{name}")

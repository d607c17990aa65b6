"""dnnc compiles graphs of DNN primitives to fused Triton kernels."""

from dnnc import benchdnn, nn, ops
from dnnc.api.compiled import Compiled, compile
from dnnc.api.loading import load, parse
from dnnc.api.recording import Typed
from dnnc.errors import Error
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

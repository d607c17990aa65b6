"""ONNX's ops as dnnc's. Each rule gives ONNX's answer where the definitions differ."""

from dnnc.frontends.onnx.rules import (  # noqa: F401
    attention,
    control,
    einsum,
    elementwise,
    lookups,
    norms,
    numbers,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    scatters,
    shapes,
    slices,
    spectra,
    windows,
)
from dnnc.frontends.onnx.rules.table import RULES

__all__ = ["RULES"]

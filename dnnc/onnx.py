"""dnnc behind the `onnx.backend` interface. This needs the `onnx` extra."""

from dnnc.frontends.onnx.backend import Backend

__all__ = ["Backend"]

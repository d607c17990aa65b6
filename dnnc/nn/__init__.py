"""PyTorch modules that run on dnnc's kernels."""

from dnnc.nn.recurrent import Recurrent

__all__ = ["Recurrent"]

"""PyTorch modules that run on dnnc's kernels."""

from dnnc.nn.layers import GRU, LSTM, RNN, convert
from dnnc.nn.recurrent import Recurrent

__all__ = ["GRU", "LSTM", "RNN", "Recurrent", "convert"]

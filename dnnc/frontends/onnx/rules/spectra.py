"""`STFT`, as a product of the frames with a matrix of waves. That is in f64, since its sums are long and cancel."""

from __future__ import annotations

import math

from dnnc.frontends.onnx.constants import integers
from dnnc.frontends.onnx.rules.moves import counting, take, unsqueezed
from dnnc.frontends.onnx.rules.products import matmul
from dnnc.frontends.onnx.rules.table import rule_for
from dnnc.frontends.onnx.values import Value
from dnnc.ir.dtypes import F64


@rule_for("STFT")
def _stft(x: Value, step: Value, window: Value | None = None, length: Value | None = None, onesided: int = 1) -> Value:
    """The last dim holds a real part, and maybe an imaginary one."""
    (batch, samples, parts), (stride,) = x.shape, integers(step)
    taps = integers(length)[0] if length else int(window.shape[0] if window else samples)
    count, bins = (samples - taps) // stride + 1, taps // 2 + 1 if onesided else taps
    frames = take(x, 1, counting(x.builder, count, 1) * stride + counting(x.builder, taps)).to(F64)
    time, its_part, frequency, own_part = map(counting, [x.builder] * 4, (taps, parts, bins, 2), (3, 2, 1, 0))
    waves = (((time * frequency).to(F64) / -taps + (its_part - own_part) / 4) * (2 * math.pi)).op("cos")
    rows = (frames * unsqueezed(window, 1) if window else frames).reshape(batch, count, taps * parts)
    return matmul(rows, waves.reshape(taps * parts, bins * 2)).reshape(batch, count, bins, 2)

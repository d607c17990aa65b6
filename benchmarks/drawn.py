"""Programs of one fused kernel each, at seeded sizes. One of each kind covers the schedules."""

import itertools
import math
import random

import dnnc

LSTM_CELL = """func @cell(%x: {t}[N, {G}], %h: {t}[N, {H}], %c: f32[N, {H}], %r: {t}[{H}, {G}]) {{
  %g = matmul(%h, %r) |> add(%x) : f32
  %i = slice(%g, axis = 1, start = 0, stop = {H}) |> logistic()
  %f = slice(%g, axis = 1, start = {H}, stop = {H2}) |> logistic()
  %n = slice(%g, axis = 1, start = {H2}, stop = {H3}) |> tanh() |> mul(%i)
  %o = slice(%g, axis = 1, start = {H3}, stop = {G}) |> logistic()
  %c1 = mul(%f, %c) |> add(%n)
  %h1 = tanh(%c1) |> mul(%o) : {t}
  return %h1, %c1
}}
"""
AFFINE_CELL = """func @cell(%a: {t}[N, {H}], %b: {t}[N, {H}], %h: f32[N, {H}]) {{
  %keep = logistic(%a) : f32
  %next = mul(%h, %keep) |> add(%b)
  %y = reorder(%next) : {t}
  return %next, %y
}}
"""


class Draw(random.Random):
    def size(self, least, most, multiple=1):
        """Evenly on a logarithmic scale."""
        return max(round(math.exp(self.uniform(math.log(least), math.log(most))) / multiple), 1) * multiple

    def rows(self, width):
        """For some 4 to 64 million elements."""
        return max(self.size(4e6, 64e6) // width, 1)

    def dtype(self):
        return self.choice(["f16", "bf16", "f32"])


def elementwise(draw):
    t, width = draw.dtype(), draw.size(100, 8000)
    shape = [draw.rows(width), width]
    return f"%x: {t}{shape}, %bias: {t}[{width}], %z: {t}{shape}", "%y = add(%x, %bias) |> gelu_erf() |> mul(%z)"


def reorder(draw):
    channels, side = draw.size(16, 512, 8), draw.size(14, 100)
    shape = [draw.rows(channels * side**2), channels, side, side]
    return f"%x: {draw.dtype()}{shape}", "%y = reorder(%x) : f16{nhwc}"


def lrn(draw):
    channels, side, layout = draw.size(32, 256, 8), draw.size(13, 64), draw.choice(["nchw", "nhwc"])
    shape = [draw.rows(channels * side**2), channels, side, side]
    body = f"%z = relu(%x)  %y = lrn(%z, size = {draw.choice([3, 5, 7])}, alpha = 1e-4, beta = 0.75, k = 2)"
    return f"%x: {draw.dtype()}{shape}{{{layout}}}", body


def softmax(least, most):
    def rows(draw):
        width = draw.size(least, most)
        return f"%x: {draw.dtype()}[{draw.rows(width)}, {width}]", "%y = softmax(%x, axis = 1)"

    return rows


def column_sum(draw):
    width = draw.size(64, 8000, 8)
    return f"%x: {draw.dtype()}[{draw.rows(width)}, {width}]", "%y = reduce(%x, kind = sum, axes = [0])"


def matmul(draw):
    t, rows, depth, columns = (
        draw.choice(["f16", "bf16"]),
        draw.size(16, 8000),
        *(draw.size(500, 6000, 64) for _ in "kn"),
    )
    parameters = f"%x: {t}[{rows}, {depth}], %w: {t}[{depth}, {columns}]{{ba}}, %bias: {t}[{columns}]"
    return parameters, "%y = matmul(%x, %w) |> add(%bias) |> relu()"


def lstm(draw):
    t, steps, batch, h = draw.choice(["f16", "bf16"]), draw.size(50, 200), draw.size(4, 200), draw.size(100, 900, 8)
    parameters = (
        f"%x: {t}[{steps}, {batch}, {4 * h}], %h: {t}[{batch}, {h}], %c: f32[{batch}, {h}], %r: {t}[{h}, {4 * h}]"
    )
    cell = LSTM_CELL.format(t=t, H=h, H2=2 * h, H3=3 * h, G=4 * h)
    return parameters, "%y = scan(@cell, inputs = [%x], state = [%h, %c], weights = [%r])", cell


def affine_scan(draw):
    t, batch, h = draw.dtype(), draw.size(1, 8), draw.size(256, 2048, 64)
    sequence = f"{t}[{draw.rows(batch * h * 2)}, {batch}, {h}]"
    parameters = f"%a: {sequence}, %b: {sequence}, %h: f32[{batch}, {h}]"
    return parameters, "%y = scan(@cell, inputs = [%a, %b], state = [%h])", AFFINE_CELL.format(t=t, H=h)


def attention(draw):
    length = draw.size(300, 2000)
    shape = f"{draw.choice(['f16', 'bf16'])}[{draw.size(1, 4)}, 16, {length}, {draw.choice([64, 128])}]"
    return (
        f"%q: {shape}, %k: {shape}, %v: {shape}",
        f"%y = attention(%q, %k, %v, causal = {draw.choice(['true', 'false'])})",
    )


KINDS = {
    "elementwise": elementwise,
    "reorder": reorder,
    "lrn": lrn,
    "softmax of short rows": softmax(5, 100),
    "softmax": softmax(200, 8000),
    "softmax of long rows": softmax(30000, 1000000),
    "column sum": column_sum,
    "matmul": matmul,
    "LSTM cell": lstm,
    "affine scan": affine_scan,
    "attention": attention,
}


def programs(seed):
    """Without end: a title, and the module."""
    draw = Draw(seed)
    for name, kind in itertools.cycle(KINDS.items()):
        parameters, body, *cells = kind(draw)
        module = dnnc.parse(f"{''.join(cells)}func @main({parameters}) {{\n  {body}\n  return %y\n}}")
        first, *others = (parameter.type for parameter in module.entry.parameters)
        dims = [*first.dims, others[0].dims[1]] if kind is matmul else first.dims
        yield f"{name}, {first.dtype} {'x'.join(map(str, dims))}", module

"""Every form of every schedule, each with a small program that can take it. `B` is the outermost dim of `%x`."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from support import kernels_for, program

import dnnc
from dnnc.ir import expr
from dnnc.lowering.schedules.patch_cost import Patch
from dnnc.lowering.schedules.phased import Phased
from dnnc.runtime import stages

BATCH = 3
AVERAGE = """func @cell(%x: f32[N, 6], %h: f32[N, 6]) {
  %share = logistic(%x)  %next = sub(%x, %h) |> mul(%share) |> add(%h)
  return %next
}
"""
ELMAN = """func @cell(%x: f16[N, H], %h: f16[N, H], %w: f16[H, H]) {
  %next = matmul(%h, %w) |> mul(0.1) |> add(%x) |> tanh()
  return %next
}
"""


class Form(NamedTuple):
    schedule: str
    text: str
    is_it: Callable = lambda config: True

    def compiled(self):
        return dnnc.compile(dnnc.parse(self.text)["f"])

    def forced(self, choose):
        """Gives the configs of this form that get taken. A short lag leaves few blocks idle, so the waits are real."""
        taken = []

        def pick(legal):
            own = [x for x in legal if x.schedule == self.schedule and self.is_it(x)]
            taken.extend(replace(x, lag=min(x.lag, 2)) for x in own[:1])
            return taken[-1] if own else legal[0]

        choose(pick, with_cuts=True)
        return taken


def assert_planned_wide(monkeypatch, function, batch):
    """Grids are legal, and a kernel with a buffer of 2^31 elements has all that its indices are made of in 64 bits."""
    launches, lower, sizes = [], stages.lower, {expr.Symbol("B"): batch}
    monkeypatch.setattr(stages, "lower", lambda *given: launches.extend(made := lower(*given)) or made)
    kernels_for(function, 90, B=batch)
    assert all(0 < expr.evaluate(launch.nest.blocks, sizes) < 2**31 for launch in launches)
    large = [x.kernel for x in launches if any(expr.evaluate(y.span, sizes) >= 2**31 for y in x.nest.buffers)]
    assert large
    for kernel in large:
        narrow = re.sub(r"tl\.cast\((\w+|[\w.]+\([^()]*\)), tl\.int64\)|for \w+ in", "", kernel.source)
        sources = {"arange", "program_id", "take_ticket", *re.findall(r"for (\w+) in", kernel.source)}
        assert sources.isdisjoint(re.findall(r"\w+", narrow.partition("def ")[2]))
        assert "i32" not in kernel.types
        assert kernel.compile().asm["cubin"]


def _of(x, body, results="%y", **others):
    return program(", ".join(f"%{name}: {tensor}" for name, tensor in {"x": x, **others}.items()), body, results)


def _softmax(x, axis):
    return _of(x, f"%y = softmax(%x, axis = {axis})")


def _product(dtype, rows, depth, columns):
    tensors = {"w": f"{dtype}[{depth}, {columns}]", "old": f"{dtype}[B, {rows}, {columns}]"}
    return _of(f"{dtype}[B, {rows}, {depth}]", "%y = matmul(%x, %w, fpmath = tf32) |> accumulate(%old)", **tensors)


def _attention(queries, keys, depth, causal="false"):
    q, k = (f"f16[B, 1, {length}, {depth}]" for length in (queries, keys))
    return _of(q, f"%y = attention(%x, %k, %v, causal = {causal})", k=k, v=k)


def _scan(batch, width):
    body = "%y, %last = scan(@cell, inputs = [%x], state = [%h], weights = [%w])"
    tensors = {"h": f"f16[{batch}, {width}]", "w": f"f16[{width}, {width}]"}
    return ELMAN + _of(f"f16[B, {batch}, {width}]", body, "%y, %last", **tensors)


def _is_unrolled(config):
    return any(n > 1 for n in config.unroll)


def reducing(length, kind):
    def is_it(x):
        if isinstance(x, Phased):
            return kind == ("phased and lagged" if x.lag else "phased")
        is_whole = x.lanes[1] * x.unroll[0] >= length
        return kind == ("lagged" if x.lag else "split" if x.pieces > 1 else "resident" if is_whole else "looped")

    return is_it


def _resident(route, **settings):
    def is_it(x):
        own = "cluster" if x.cluster > 1 else "relay" if x.pieces > 1 else "block"
        found = {"is_split": x.split > 1, "warpgroups": x.warpgroups}
        return x.cluster and x.pieces <= 4 and own == route and found == dict.fromkeys(found, False) | settings

    return is_it


_LRN = _of("f16[B, 9, 11]", "%y = lrn(%x, size = 5, alpha = 0.1, beta = 0.75, k = 2)")
_DEPTHWISE = "%z = conv(%x, %w, padding = [{}], groups = 4) "
_TAPS = _of(
    "f16[B, 4, 9, 8]",
    _DEPTHWISE.format(1) + "%y = gradient([%z], [%d], [%w])",
    w="f16[4, 1, 3, 3]",
    d="f16[B, 4, 9, 8]",
)
_CONV = _of("f16[B, 16, 5, 7]", "%y = conv(%x, %w, padding = [1]) |> relu()", w="f16[16, 16, 3, 3]")
_COLUMNS = _of("f16[B, 96, 5, 9]{nhwc}", "%y = group_norm(%x, groups = 4)")
_ROWS = _of(
    "f16[B, 2, 3, 1100]",
    """%sums = reduce(%x, kind = sum, axes = [3]) : f32
    %mean = reduce(%sums, kind = mean, axes = [2])  %y = sub(%x, %mean)""",
    "%y, %sums",
)
_BOTH_WAYS = "%y = softmax(%x, axis = 2)  %sums = reduce(%x, kind = sum, axes = [0, 1]) : f32"
_LOOKUP_GRADIENT = "%at = div(%i, 24) %z = gather(%w, %at, axis = 1) %y = gradient([%z], [%x], [%w])"

FORMS = {
    "pointwise": Form("pointwise", _of("f16[B, 37, 9]", "%y = relu(%x) |> max(%z)", z="f16[B, 37, 9]")),
    "pointwise tiled": Form(
        "pointwise", _of("f16[B, 45, 45]", "%y = transpose(%x, order = [0, 2, 1]) : {abc}"), lambda x: len(x.lanes) == 3
    ),
    "pointwise unrolled": Form("pointwise", _of("f16[B, 3, 64]{nwc}", "%y = reorder(%x) : {ncw}"), _is_unrolled),
    "gather": Form("pointwise", _of("f16[B, 150]", "%y = gather(%x, %i, axis = 1)", i="u8[B, 150]")),
    "scatter": Form(
        "pointwise", _of("f16[B, 11, 5]", _LOOKUP_GRADIENT + " : f16", w="f16[B, 11, 5]", i="u8[B, 11, 1]")
    ),
    "window": Form("window", _LRN, lambda x: not _is_unrolled(x)),
    "window sliding": Form("window", _LRN, _is_unrolled),
    "window patch": Form(
        "window",
        _of("f16[B, 8, 7, 9]{nhwc}", "%y = pool(%x, kind = max, kernel = 3, padding = 1)"),
        lambda x: isinstance(x, Patch) and len([n for n in x.unroll if n > 1]) > 1,
    ),
    "window looped": Form(
        "window",
        _of("f16[B, 4, 5, 8]{nhwc}", _DEPTHWISE.format(2) + "%y = reorder(%z)", w="f16[4, 1, 5, 5]"),
        lambda x: isinstance(x, Patch) and x.looped,
    ),
    "taps": Form("taps", _TAPS, lambda x: x.pieces == 1),
    "taps split": Form("taps", _TAPS, lambda x: x.pieces > 1),
    "row resident": Form("row", _softmax("f16[B, 2, 1031]", 2), reducing(1031, "resident")),
    **{
        f"row {kind}": Form("row", _softmax("f16[B, 8203]", 1), reducing(8203, kind))
        for kind in ("looped", "split", "lagged")
    },
    **{f"row {kind}": Form("row", _ROWS, reducing(0, kind)) for kind in ("phased", "phased and lagged")},
    "staged": Form("staged", _softmax("f16[B, 50, 49]", 2)),
    "column resident": Form("column", _softmax("f16[B, 9, 45]", 1), reducing(9, "resident")),
    **{
        f"column {kind}": Form("column", _softmax("f16[B, 2100, 7]", 1), reducing(2100, kind))
        for kind in ("looped", "split")
    },
    **{f"column {kind}": Form("column", _COLUMNS, reducing(0, kind)) for kind in ("phased", "phased and lagged")},
    "crossed": Form("crossed", _of("f16[B, 11, 33]", _BOTH_WAYS, "%y, %sums")),
    "contraction": Form(
        "contraction", _product("f16", 23, 70, 70), lambda x: not (x.is_transposed or x.reads_early or x.pieces > 1)
    ),
    "contraction transposed": Form("contraction", _product("f16", 23, 70, 70), lambda x: x.is_transposed),
    "contraction reading early": Form("contraction", _product("f16", 23, 70, 70), lambda x: x.reads_early),
    "contraction split": Form("contraction", _product("f16", 3, 1030, 21), lambda x: x.pieces > 1),
    "contraction packed": Form("contraction", _product("f32", 23, 70, 70), lambda x: x.packed),
    "contraction of nibbles": Form(
        "contraction",
        _of("f16[B, 3, 64]", "%z = dequantize(%w, %s) : f16 %y = matmul(%x, %z)", w="u4[64, 22]", s="f16[2, 22]"),
    ),
    "convolution": Form("contraction", _CONV),
    "convolution relaid": Form("relaid", _CONV),
    "convolution cut": Form("cut", _CONV),
    "blend": Form("blend", _attention(37, 37, 16, "true"), lambda x: x.pieces == 1 and not x.registers),
    "blend capped": Form("blend", _attention(70, 70, 64, "true"), lambda x: x.registers),
    "blend split": Form("blend", _attention(3, 600, 16), lambda x: x.pieces > 1),
    "recurrence tiled": Form("recurrence", _scan(3, 37), lambda x: (x.cluster, x.pieces, x.stages) == (0, 1, 0)),
    "recurrence tiled team": Form("recurrence", _scan(3, 37), lambda x: (x.cluster, x.pieces, x.stages) == (0, 2, 0)),
    "recurrence streamed": Form("recurrence", _scan(3, 70), lambda x: not x.cluster and x.stages and x.pieces == 2),
    **{
        f"recurrence {route}": Form("recurrence", _scan(3, 37), _resident(route))
        for route in ("block", "cluster", "relay")
    },
    **{
        f"recurrence {route} split": Form("recurrence", _scan(3, 37), _resident(route, is_split=True))
        for route in ("cluster", "relay")
    },
    "recurrence warpgroups": Form("recurrence", _scan(9, 136), _resident("cluster", warpgroups=True)),
    "parallel scan": Form(
        "parallel_scan",
        AVERAGE
        + _of(
            "f32[B, 100, 2, 6]",
            "%xs = reshape(%x, shape = [-1, 2, 6]) %ys = scan(@cell, inputs = [%xs], state = [%h])"
            " %y = reshape(%ys, shape = [B, 100, 2, 6])",
            h="f32[2, 6]",
        ),
        lambda x: x.lanes[0] * x.unroll[0] <= 128,
    ),
}

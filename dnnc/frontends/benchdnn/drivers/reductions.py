"""softmax and reduction."""

from __future__ import annotations

import math

from dnnc.errors import Error
from dnnc.frontends.benchdnn.attributes import Attributes
from dnnc.frontends.benchdnn.sizes import shapes
from dnnc.frontends.benchdnn.writer import Writer, op
from dnnc.ir.views import normalize_axis

_SOFTMAXES = {
    **dict.fromkeys(["softmax", "accurate"], ("softmax", None)),
    **dict.fromkeys(["logsoftmax", "log"], ("log_softmax", None)),
    **dict.fromkeys(["inf_as_zero", "accurate_inf_as_zero"], ("softmax", True)),
}
_KINDS = (
    *("sum", "mean", "mul", "min", "max"),
    *("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum"),
)


def softmax(w: Writer) -> None:
    (dims,), (name, inf_as_zero) = shapes(w, 1), w.choice("alg", _SOFTMAXES, "softmax", "softmax_")
    dims[0] = w.integer("mb") or dims[0]
    axis, free = normalize_axis(w.integer("axis", 1), len(dims)), _describe(w, len(dims))
    if w.direction().is_forward:
        attributes, src = Attributes(w, "src dst"), w.input("src", dims)
        chain = attributes.scaled(op(name, src, axis, inf_as_zero=inf_as_zero), dims)
        attributes.finish(chain, dims, free, w.in_place(src))
        return
    share = 2 / max(dims[axis], 1)
    dst = w.input("dst", dims, free, (0.0, share) if name == "softmax" else (math.log(share) - 4, math.log(share)))
    diff_dst = w.input("diff_dst", dims, free)
    w.output("diff_src", op(f"{name}_backward", dst, diff_dst, axis), dims, over=w.in_place(diff_dst))


def reduction(w: Writer) -> None:
    (src, dst), kind = shapes(w, 2), w.choice("alg", dict(zip(_KINDS, _KINDS, strict=True)), "sum", "reduction_")
    if len(src) != len(dst) or any(size not in (1, whole) for size, whole in zip(dst, src, strict=True)):
        raise Error(f"{src} does not reduce to {dst}")
    free, axes = _describe(w, len(src)), [dim for dim, size in enumerate(dst) if size != src[dim]]
    norm = {"p": w.real("p", 1), "eps": w.real("eps")}
    value = w.input("src", src, span=(0.95, 1.05) if kind == "mul" else None)
    Attributes(w).finish(op("reduce", value, kind, axes, **(norm if kind.startswith("norm") else {})), dst, free)


def _describe(w: Writer, rank: int) -> str:
    """Gives the source's tag."""
    w.describe("src dst", [w.text("sdt", "f32"), w.text("ddt", "f32")], [w.text("stag", "abx"), w.text("dtag", "any")])
    return w.tag("src", rank)

"""pool, lrn and resampling."""

from __future__ import annotations

from collections.abc import Callable

import torch

from dnnc.frontends.benchdnn.attributes import Attributes
from dnnc.frontends.benchdnn.problem import Invalid
from dnnc.frontends.benchdnn.sizes import Dims, Settings
from dnnc.frontends.benchdnn.writer import Writer, op
from dnnc.ir.dtypes import DTYPES

_POOLS = {
    "max": "max",
    **dict.fromkeys(["avg_np", "avg_exclude_padding"], "avg_exclude_padding"),
    **dict.fromkeys(["avg_p", "avg_include_padding"], "avg_include_padding"),
}
_REGIONS = {
    **dict.fromkeys(["across", "across_channels"], "across_channels"),
    **dict.fromkeys(["within", "within_channel"], "within_channel"),
}


def pool(w: Writer) -> None:
    sizes, kind = Settings(w, "ic", "iokspd"), w.choice("alg", _POOLS, "max", "pooling_")
    windows, floor = sizes.windows(), ""
    w.describe("src dst", w.each("dt", "f32", 2), [w.text("tag", "abx"), "any"])
    if windows.has_an_empty_one and kind == "avg_exclude_padding":
        raise Invalid("a window that lies wholly in the padding has no mean without it")
    if windows.has_an_empty_one and kind == "max" and w.is_float("src") and w.direction().is_forward:
        floor = f" |> {op('max', torch.finfo(DTYPES[w.dtype('src')].storage).min)}"  # where dnnc has -inf

    def chain(src: str) -> str:
        return op("pool", src, kind, windows.kernel, **windows.arguments) + floor

    _either_way(w, sizes, windows.inputs, windows.outputs, chain, is_linear=kind != "max")


def resampling(w: Writer) -> None:
    sizes = Settings(w, "ic", "io")
    kind, outputs = w.choice("alg", {x: x for x in ("nearest", "linear")}, "nearest", "resampling_"), sizes.spatial("o")
    w.describe("src dst", [w.text("sdt", "f32"), w.text("ddt", "f32")], [w.text("tag", "abx"), "any"])
    _either_way(w, sizes, sizes.spatial("i"), outputs, lambda src: op("resample", src, outputs, kind), is_linear=True)


def _either_way(
    w: Writer, sizes: Settings, inputs: Dims, outputs: Dims, chain: Callable[[str], str], is_linear: bool
) -> None:
    src, dst = ([sizes.batch, sizes.get("ic"), *spatial] for spatial in (inputs, outputs))
    free = w.tag("src", len(src), w.tag("dst", len(dst)))
    if w.direction().is_forward:
        Attributes(w).finish(chain(w.input("src", src, free)), dst, free)
        return
    value = w.stand_in("src", src, w.dtype("src")) if is_linear else w.input("src", src, free)
    (diff_src,) = w.gradients({w.let("dst", chain(value)): w.input("diff_dst", dst, free)}, [value])
    w.output("diff_src", diff_src, src, free)


def lrn(w: Writer) -> None:
    sizes, region = Settings(w, "ic ls alpha beta k", "i"), w.choice("alg", _REGIONS, "across", "lrn_")
    w.describe("data", [w.text("dt", "f32")], [w.text("tag", "abx")])
    dims, is_forward = [sizes.batch, sizes.get("ic"), *sizes.spatial("i")], w.direction().is_forward
    operands, size = [w.input(name, dims) for name in ("src", "diff_dst")[: 2 - is_forward]], sizes.get("ls", 5)
    if is_flat := len(dims) == 2:
        operands = [w.let(f"{x[1:]}_row", op("reshape", x, [*dims, 1])) for x in operands]
        size = size if region == "across_channels" else 1
    constants = sizes.real("alpha", 1 / 8192), sizes.real("beta", 0.75), sizes.real("k", 1)
    chain = op("lrn" if is_forward else "lrn_backward", *operands, size, *constants, region)
    w.output("dst" if is_forward else "diff_src", chain + f" |> {op('reshape', dims)}" * is_flat, dims)

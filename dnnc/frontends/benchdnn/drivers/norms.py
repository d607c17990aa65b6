"""bnorm, gnorm and lnorm. As in oneDNN, the backward pass is given the statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from dnnc.errors import Error
from dnnc.frontends.benchdnn.attributes import Attributes
from dnnc.frontends.benchdnn.options import Direction
from dnnc.frontends.benchdnn.sizes import Dims, Settings, shapes
from dnnc.frontends.benchdnn.writer import Writer, op

_EPS = 1 / 16
"""benchdnn's."""


def bnorm(w: Writer) -> None:
    sizes = Settings(w, "ic eps", "i")
    dims = [sizes.batch, sizes.get("ic"), *sizes.spatial("i")]
    w.describe("data", [w.text("dt", "f32")], [w.text("tag", "abx")])
    each = [1, dims[1], *[1] * (len(dims) - 2)]
    norm = _Norm(w, w.letters("flags", "GCHRA"), sizes.real("eps", _EPS), dims, dims, each, each, dims[1:2])
    norm.write(lambda src, **rest: op("batch_norm", src, **rest), scaled="")


def gnorm(w: Writer) -> None:
    sizes = Settings(w, "ic g eps", "i")
    (batch, channels, *spatial), groups = [sizes.batch, sizes.get("ic"), *sizes.spatial("i")], sizes.get("g", 1)
    if not groups or channels % groups:
        raise Error(f"g{groups} must divide ic{channels}")
    _describe(w)
    split, ones = [batch, groups, channels // groups, *spatial], [1] * len(spatial)
    shared = [batch, groups, 1, *ones], [1, *split[1:3], *ones], [batch, groups]
    norm = _Norm(w, w.letters("flags", "GCH"), sizes.real("eps", _EPS), [batch, channels, *spatial], split, *shared)
    norm.write(lambda src, **rest: op("group_norm", src, groups, **rest), scaled="src dst")


def lnorm(w: Writer) -> None:
    (dims,) = shapes(w, 1)
    _describe(w)
    w.describe("stats", ["f32"], [w.text("stat_tag", "any")])
    w.describe("scale shift", [w.text("ss_dt", "f32")] * 2)
    each = [*[1] * (len(dims) - 1), dims[-1]]
    norm = _Norm(w, w.letters("flags", "GCHM"), _EPS, dims, dims, [*dims[:-1], 1], each, dims[:-1])
    norm.write(lambda src, **rest: op("layer_norm", src, **rest), scaled="src dst")


def _describe(w: Writer) -> None:
    w.describe("src dst", w.each("dt", "f32", 2), w.each("tag", "abx", 2, rest="any"))


@dataclass(frozen=True)
class _Norm:
    """The flags: G, given statistics; C, a scale; H, a shift; M, no mean; R, a ReLU; A, an addend and a ReLU."""

    w: Writer
    flags: str
    eps: float
    dims: Dims
    split: Dims
    """A shape of the source that the next two broadcast against."""
    of_statistics: Dims
    of_channels: Dims
    statistics: Dims
    """As they are stored."""

    @property
    def direction(self) -> Direction:
        return self.w.direction("D DW")

    @property
    def free(self) -> str:
        return self.w.tag("src", len(self.dims))

    @property
    def channels(self) -> Dims:
        return [math.prod(self.of_channels)]

    def write(self, primitive: Callable[..., str], scaled: str) -> None:
        """`scaled` names the arguments that may have scales."""
        w = self.w
        for name in ("mean", "variance"):
            w.assume(name, "f32", w.memory("stats").tag if w.has("stats") else "any")
        for name in ("scale", "shift"):
            w.assume(name, "f32")
        w.assume("src1", w.dtype("src"), self.free)
        if self.direction.is_forward:
            self._forward(primitive, Attributes(w, scaled))
        else:
            self._backward()

    def _forward(self, primitive: Callable[..., str], attributes: Attributes) -> None:
        w, found = self.w, {}
        src, scale, shift = w.input("src", self.dims), self._parameter("scale", "C"), self._parameter("shift", "H")
        if "G" in self.flags:
            chain = [self._normalized(src)[0]]
            chain += [op(how, self._spread(x, self.of_channels)) for how, x in (("mul", scale), ("add", shift)) if x]
            chain += [op("reshape", self.dims)] * (self.split != self.dims)
        elif "M" in self.flags:
            chain = [op("rms_norm", src, scale=scale, eps=self.eps), *([op("add", shift)] if shift else [])]
            found = {"variance": f"square({src}) |> {op('reduce', 'mean', [-1], keep_dims=False)}"}
        else:
            normal = w.let("normal found_mean found_variance", primitive(src, scale=scale, shift=shift, eps=self.eps))
            chain, found = [op("reorder", normal)], {x: op("reorder", f"%found_{x}") for x in ("mean", "variance")}
        chain += [op("add", w.input("src1", self.dims))] if "A" in self.flags else []
        chain += [op("relu")] * self._is_rectified
        attributes.finish(attributes.scaled(" |> ".join(chain), self.dims), self.dims, self.free, w.in_place(src))
        if not self.direction.has("I"):
            for name, statistic in found.items():
                w.output(name, statistic, self.statistics)

    def _backward(self) -> None:
        w = self.w
        chain, inverse = self._normalized(w.input("src", self.dims))
        normal, scale = w.let("normal", chain), self._parameter("scale", "C")
        passed = diff_dst = w.input("diff_dst", self.dims, self.free)
        if self._is_rectified:
            is_live = w.let("is_live", op("gt", w.input("dst", self.dims, self.free), 0), "bool")
            passed = w.let("passed", op("select", diff_dst, 0, is_live))
        dy = self._spread(passed, self.split)
        weighted = w.let("weighted", op("mul", dy, self._spread(scale, self.of_channels))) if scale else dy
        chain = op("reorder", weighted)
        if "G" not in self.flags:
            mean = op("reduce", "mean", self._ones(self.of_statistics))
            along = w.let("along", f"mul({weighted}, {normal}) |> {mean} |> mul({normal})")
            chain += f" |> sub({along})" + (
                "" if "M" in self.flags else f" |> sub({w.let('level', f'{chain} |> {mean}')})"
            )
        chain += f" |> mul({inverse}) |> {op('reshape', self.dims)}"
        w.output("diff_src", chain, self.dims, self.free, w.in_place(diff_dst))
        if "A" in self.flags:
            w.output("diff_src1", op("reorder", passed), self.dims)
        total = f"{op('reduce', 'sum', self._ones(self.of_channels))} |> {op('reshape', self.channels)}"
        for name, flag, terms in ("scale", "C", op("mul", dy, normal)), ("shift", "H", op("reorder", dy)):
            if flag in self.flags and self.direction.has("W"):
                w.output(f"diff_{name}", f"{terms} |> {total}", self.channels)

    @property
    def _is_rectified(self) -> bool:
        return "R" in self.flags or "A" in self.flags

    def _normalized(self, src: str) -> tuple[str, str]:
        """By given statistics: a chain, and the inverse of the deviation."""
        w, chain = self.w, op("reshape", src, self.split)
        if "M" not in self.flags:
            chain += f" |> sub({self._spread(w.input('mean', self.statistics), self.of_statistics)})"
        variance = self._spread(w.input("variance", self.statistics, span=(0.5, 2.0)), self.of_statistics)
        inverse = w.let("inverse", f"add({variance}, {self.eps}) |> pow(beta = -0.5)")
        return f"{chain} |> mul({inverse})", inverse

    def _parameter(self, name: str, flag: str) -> str | None:
        return self.w.input(name, self.channels) if flag in self.flags else None

    def _spread(self, value: str, dims: Dims) -> str:
        return self.w.let(f"each_{value[1:]}", op("reshape", value, dims))

    @staticmethod
    def _ones(dims: Dims) -> list[int]:
        return [dim for dim, size in enumerate(dims) if size == 1]

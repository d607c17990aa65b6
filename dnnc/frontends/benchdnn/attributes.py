"""Scales, zero points, post-ops and math modes, which the drivers share."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from dnnc.errors import Error, unknown
from dnnc.frontends.benchdnn import algorithms
from dnnc.frontends.benchdnn.options import integer, real
from dnnc.frontends.benchdnn.sizes import Dims, masked, parse_dims
from dnnc.frontends.benchdnn.writer import Writer, op

_POLICIES = {
    **{"common": 0, "host_scalar": 0, "per_tensor": -1, "per_oc": 2, "per_ocic": 3},
    **{"per_dim_0": 1, "per_dim_1": 2, "per_dim_01": 3, "per_dim_2": 4, "per_dim_3": 8},
}
_MATH_MODES = {"strict": None, "f32": None, "tf32": "tf32", "bf16": "bf16", "f16": "f16", "any": "bf16"}
_KINDS = {"scales": ("scale", "f32", (0.25, 1.0)), "zero-points": ("zero_point", "s32", (0.0, 4.0))}

Policies = Mapping[str, int]
"""The masks that a driver gives to names such as `per_oc`, where they are not the usual ones."""


def mask_of(policy: str, special: Policies | None = None) -> int:
    known = {**_POLICIES, **(special or {})}
    if re.fullmatch(r"[0-9]{1,9}", policy):
        return int(policy)
    if policy.lower() not in known:
        raise Error(f"dnnc cannot honour this policy: {unknown('policy', policy, known).message}")
    return known[policy.lower()]


def math_mode(w: Writer) -> tuple[str | None, bool]:
    """What f32 factors may be rounded to, and whether integers may be too."""
    mode, to_integers = (x.lower() for x in w.each("attr-fpmath", "strict", 2, rest="false"))
    if mode not in _MATH_MODES:
        raise unknown("--attr-fpmath", mode, _MATH_MODES)
    return _MATH_MODES[mode], to_integers in ("true", "1")


def read_permissions(w: Writer) -> None:
    """dnnc meets these as it is: it owns its scratch, sums in 32 bits or more, and repeats its results."""
    math_mode(w)
    w.choice("attr-scratchpad", dict.fromkeys(["library", "user"]), "library")
    w.choice("attr-acc-mode", dict.fromkeys(["strict", "relaxed", "any"]), "strict")
    w.flag("attr-deterministic")
    if any(not x.endswith(":environment") for x in w.text("attr-rounding-mode", ":environment").split("+")):
        raise Error(f"dnnc cannot honour --attr-rounding-mode={w.text('attr-rounding-mode')}: it rounds to nearest")


@dataclass(frozen=True)
class Parameter:
    """A scale or a zero point."""

    value: str
    dims: Dims


class Attributes:
    """Of a forward primitive, whose `arguments` may have scales and, with `zero_points`, those too."""

    def __init__(self, w: Writer, arguments: str = "", zero_points: bool = False) -> None:
        self._w, self._entries = w, dict[tuple[str, str], list[str]]()
        for kind in list(_KINDS)[: bool(arguments) + zero_points]:
            for entry in filter(None, w.text(f"attr-{kind}").split("+")):
                argument, *fields = entry.split(":")
                argument = "src" if argument == "src0" else argument
                if argument not in arguments.split() or not fields:
                    raise Error(f"dnnc cannot honour {entry} in --attr-{kind}; it takes ARG:POLICY for {arguments}")
                self._entries[kind, argument] = [
                    field for at, field in enumerate(fields) if not at or field != "host_scalar"
                ]

    def has(self, argument: str) -> bool:
        return any((kind, argument) in self._entries for kind in _KINDS)

    def pair(self, argument: str, dims: Dims, special: Policies | None = None) -> tuple[Parameter | None, ...]:
        """The scale and the zero point, as parameters of the function."""
        return tuple(self._declare(kind, argument, dims, special) for kind in _KINDS)

    def dequantized(self, argument: str, value: str, dims: Dims) -> str:
        if not self.has(argument):
            return value
        return self._w.let(f"real_{argument}", op("dequantize", value, *self.operands(*self.pair(argument, dims))))

    def scaled(self, chain: str, dims: Dims) -> str:
        """Softmax and the norms apply their source's scale to their result."""
        scale, _ = self.pair("src", dims)
        return f"{chain} |> {op('mul', scale.value)}" if scale else chain

    @staticmethod
    def operands(scale: Parameter | None, zero_point: Parameter | None) -> list[str]:
        return [scale.value if scale else "1", *([zero_point.value] if zero_point else [])]

    def finish(
        self, chain: str, dims: Dims, free: str, over: str | None = None, special: Policies | None = None
    ) -> None:
        """The post-ops, then the result's scale and zero point."""
        w, (scale, zero_point) = self._w, self.pair("dst", dims, special)
        for place, entry in enumerate(filter(None, w.text("attr-post-ops").split("+"))):
            name, *fields = entry.split(":")
            if name.lower() != "sum":
                chain += f" |> {self._post_op(f'post_op_{place}', name, fields, dims, free)}"
                continue
            factor, offset, dtype = _with_defaults(name, fields, "1", "0", w.dtype("dst"))
            if not w.has("old_dst"):
                w.assume("old_dst", dtype, w.memory("dst").tag, w.memory("dst").strides)
                w.on_the_host += ["old_dst"] * ("dst" in w.on_the_host)
                w.input("old_dst", dims, free)
            old, over = "%old_dst", over or ("%old_dst" if dtype == w.dtype("dst") else None)
            if zero_point and w.problem.driver == "reorder":
                old = w.let(f"centred_{place}", op("sub", old, zero_point.value))
            chain += f" |> {op('accumulate', old, real(factor, name), integer(offset, name))}"
        chain += f" |> {op('quantize', *self.operands(scale, zero_point))}" if scale or zero_point else ""
        w.output("dst", chain, dims, free, over)

    def _post_op(self, operand: str, name: str, fields: list[str], dims: Dims, free: str) -> str:
        w, algorithm = self._w, algorithms.short_name(name)
        if algorithm in algorithms.ELTWISE:
            alpha, beta, factor = (real(x, name) for x in _with_defaults(name, fields, "0", "0", "1"))
            return algorithms.eltwise_call(algorithm, alpha, beta) + f" |> {op('mul', factor)}" * (factor != 1)
        if algorithm == "prelu":
            fields, free = ["f32", *fields], "axb"
        elif algorithm not in algorithms.BINARY or algorithm == "select":
            raise Error(f"dnnc cannot honour the post-op {name!r}")
        dtype, policy, tag, strides = _with_defaults(name, fields, "", "common", "any", "")
        is_over_rows = w.problem.driver == "lnorm" and algorithm != "prelu"
        shape = masked(dims, mask_of(policy, {"per_oc": 1 << len(dims) - 1} if is_over_rows else None))
        w.assume(operand, dtype, tag, strides)
        return op(algorithm, w.input(operand, shape, w.tag("dst", len(dims), free) if shape == list(dims) else "abx"))

    def _declare(self, kind: str, argument: str, dims: Dims, special: Policies | None) -> Parameter | None:
        if (kind, argument) not in self._entries:
            return None
        (policy, *fields), (suffix, default, span) = self._entries[kind, argument], _KINDS[kind]
        name, mask = f"{argument}_{suffix}", mask_of(policy, special)
        value = fields.pop(0) if fields and not mask and not fields[0][:1].isalpha() else None
        dtype, groups = _with_defaults(f"--attr-{kind}", fields, default, "1x1")
        if value is not None:
            return Parameter(self._w.constant(name, real(value, name), dtype), [])
        shape = masked(dims, mask) if mask else []
        for dim, group in zip(range(len(shape))[::-1], parse_dims(groups)[::-1], strict=False):
            if group != 1 and mask >> dim & 1:
                if not group or shape[dim] % group:
                    raise Error(f"groups of {group} in --attr-{kind} do not divide {argument}'s {int(shape[dim])}")
                shape[dim] //= group
        self._w.assume(name, dtype)
        return Parameter(self._w.input(name, shape, span=span), shape)


def _with_defaults(what: str, fields: list[str], *defaults: str) -> list[str]:
    if len(fields) > len(defaults):
        raise Error(f"dnnc cannot honour {':'.join(fields[len(defaults) :])!r} in {what}")
    return [*fields, *defaults[len(fields) :]]

"""Descriptors of sizes: `2x3x4:1x3x4`, or `mb2ic3ih5kh3`. Either may end in a name, as in `_n"conv1"`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from dnnc.errors import Error, unknown
from dnnc.frontends.benchdnn.options import Options, integer, real

Dims = Sequence[int]

_SETTING = re.compile(r"([a-z]+)(-?[0-9.]+(?:e[-+]?[0-9]+)?)_*")
_REALS = ("alpha", "beta", "k", "eps")


class Runtime(int):
    """A size that stays an argument of the kernels. It is printed as its dim's name."""

    name: str

    def __repr__(self) -> str:
        return self.name


def at_runtime(dims: Dims, mask: int, names: Sequence[str]) -> list[int]:
    """A dim of 1 stays a number, so that it broadcasts."""
    sizes = [Runtime(size) if mask >> dim & 1 and size != 1 else size for dim, size in enumerate(dims)]
    for size, name in zip(sizes, names, strict=True):
        if isinstance(size, Runtime):
            size.name = name
    return sizes


def masked(dims: Dims, mask: int) -> list[int]:
    """1 for each dim whose bit is clear."""
    return [size if mask >> dim & 1 else 1 for dim, size in enumerate(dims)]


def parse_dims(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18}){0,11}", text):
        raise Error(f"expected 1 to 12 dims, as in 2x16x3, not {text!r}")
    return [int(size) for size in text.split("x")]


def shapes(options: Options, least: int, most: int | None = None) -> list[list[int]]:
    texts = _without_name(options.problem.descriptor).split(":")
    if not least <= len(texts) <= (most or least):
        raise Error(f"--{options.problem.driver} needs {least} shape(s), joined by ':', and has {len(texts)}")
    return list(map(parse_dims, texts))


def _without_name(descriptor: str) -> str:
    return descriptor.partition("n")[0].strip("_")


@dataclass(frozen=True)
class Windows:
    """Each has an entry for each spatial dim."""

    inputs: Dims
    outputs: Dims
    kernel: Dims
    stride: Dims
    padding: Dims
    padding_after: Dims
    dilation: Dims

    @property
    def arguments(self) -> dict[str, Dims]:
        return {name: getattr(self, name) for name in ("stride", "padding", "padding_after", "dilation")}

    @property
    def has_an_empty_one(self) -> bool:
        """Whether some window lies wholly in the padding."""
        dims = zip(self.kernel, self.dilation, self.padding, self.padding_after, strict=True)
        return any((k - 1) * d < max(before, after) for k, d, before, after in dims)


class Settings:
    """A descriptor of named sizes. `spatial` has the letters that d, h or w may follow."""

    def __init__(self, options: Options, names: str, spatial: str = "") -> None:
        known = ["mb", *names.split(), *(letter + axis for letter in spatial for axis in "dhw")]
        text = _without_name(options.problem.descriptor)
        if not re.fullmatch(f"(?>{_SETTING.pattern})+", text):
            raise Error(f"expected sizes by name, as in mb2{known[1]}16, not {options.problem.descriptor!r}")
        self._values = dict(_SETTING.findall(text))
        for name, value in self._values.items():
            if name not in known:
                raise unknown("size", name, known)
            if name not in _REALS and integer(value, name) < 0 and name[0] != "p":
                raise Error(f"{name} cannot be negative")
        self.batch = options.integer("mb") or self.get("mb", 2)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, default: int | None = None) -> int:
        if name in self or default is not None:
            return int(self._values.get(name, default or 0))
        raise Error(f"the descriptor lacks {name}")

    def real(self, name: str, default: float) -> float:
        return real(self._values[name], name) if name in self else default

    def spatial(self, letter: str, default: int | None = None) -> list[int]:
        return [self.get(letter + axis, default) for axis in self._axes()]

    def windows(self, is_transposed: bool = False) -> Windows:
        """Of the result's size and the padding, either follows from the other."""
        if not (axes := self._axes()):
            raise Error("the descriptor lacks a spatial size, such as ih")
        dims = []
        for axis in axes:
            size, kernel, stride = self.get(f"i{axis}"), self.get(f"k{axis}"), self.get(f"s{axis}", 1)
            dilation, before = self.get(f"d{axis}", 0) + 1, self.get(f"p{axis}", 0)
            span = (kernel - 1) * dilation + 1
            if not stride:
                raise Error(f"s{axis} cannot be 0")
            natural = (
                (size - 1) * stride + span - 2 * before if is_transposed else (size + 2 * before - span) // stride + 1
            )
            if (result := self.get(f"o{axis}", 0) or natural) < 1:
                raise Error(f"these sizes leave no o{axis}")
            few, many = (size, result) if is_transposed else (result, size)
            total = (few - 1) * stride + span - many
            if f"o{axis}" in self:
                before = self.get(f"p{axis}", int(total / 2))
            dims.append((size, result, kernel, stride, before, total - before, dilation))
        return Windows(*map(list, zip(*dims, strict=True)))

    def _axes(self) -> str:
        """Whose sizes each spatial dim has. `d` alone makes a cube, and `h` alone a square."""
        given = "".join(axis for axis in "dhw" if self.get(f"i{axis}", 0))
        if given in ("dh", "dw"):
            raise Error("with id, give both of ih and iw, or neither")
        for axis in sorted({"d", "h", "w"} - set(given)):
            if stray := [x + axis for x in "ok" if self.get(x + axis, 0)]:
                raise Error(f"the descriptor has {stray[0]}, but lacks i{axis}")
        return {"d": "ddd", "h": "hh"}.get(given, given)

"""conv, deconv, ip and matmul."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dnnc.errors import Error
from dnnc.frontends.benchdnn.attributes import Attributes, Policies, math_mode
from dnnc.frontends.benchdnn.options import Direction, integer
from dnnc.frontends.benchdnn.sizes import Dims, Settings, at_runtime, masked, shapes
from dnnc.frontends.benchdnn.writer import Writer, op


def conv(w: Writer) -> None:
    sizes, driver = Settings(w, "ic oc g", "iokspd"), w.problem.driver
    windows, groups, inputs, outputs = (
        sizes.windows(driver == "deconv"),
        sizes.get("g", 1),
        sizes.get("ic"),
        sizes.get("oc"),
    )
    w.choice("alg", dict.fromkeys(["direct", "auto"]), "direct", f"{driver}olution_")
    if not groups or inputs % groups or outputs % groups:
        raise Error(f"g{groups} must divide ic{inputs} and oc{outputs}")
    weights = [outputs, inputs // groups, *windows.kernel]

    def multiply(src: str, wei: str, fpmath: str | None) -> str:
        return op(driver, src, wei, **windows.arguments, groups=groups, fpmath=fpmath)

    src, dst = [sizes.batch, inputs, *windows.inputs], [sizes.batch, outputs, *windows.outputs]
    _layer(w, _Product(src, weights, dst, multiply, "axb", groups if "g" in sizes else None))


def ip(w: Writer) -> None:
    sizes = Settings(w, "ic oc", "i")
    each, outputs = [sizes.get("ic"), *sizes.spatial("i")], sizes.get("oc")

    def multiply(src: str, wei: str, fpmath: str | None) -> str:
        return op("inner_product", src, wei, fpmath=fpmath)

    _layer(w, _Product([sizes.batch, *each], [outputs, *each], [sizes.batch, outputs], multiply, "abx"))


def matmul(w: Writer) -> None:
    src, wei, *stated = shapes(w, 2, 3)
    if len(src) != len(wei) or len(src) < 2 or src[-1] != wei[-2]:
        raise Error(f"cannot multiply {src} by {wei}: they need as many dims, and the same depth")
    _describe(w, w.text("bia-dt", "undef"))
    rank = len(src)
    left, right = (integer(x or "0", "a mask") for x in w.each("runtime_dims_masks", "0", 2, rest="0"))
    # A dim that either factor has at run time is one name in both.
    stack, depth = (left | right) & (1 << rank - 2) - 1, (left >> rank - 1 | right >> rank - 2) & 1
    names = [f"B{dim}" for dim in range(rank - 2)]
    src = at_runtime(src, left | stack | depth << rank - 1, [*names, "M", "K"])
    wei = at_runtime(wei, right | stack | depth << rank - 2, [*names, "K", "N"])
    dst = [*(b if a == 1 else a for a, b in zip(src[:-2], wei, strict=False)), src[-2], wei[-1]]
    if stated and stated[0] != dst:
        raise Error(f"the result's shape is {list(map(int, dst))}, not {stated[0]}")

    def multiply(src: str, wei: str, fpmath: str | None) -> str:
        return op("matmul", src, wei, fpmath=fpmath)

    last = 1 << rank - 1
    policies = {"per_oc": last, "per_dim_1": last, "per_ocic": last | last >> 1}
    product = _Product(src, wei, dst, multiply, "abx")
    _forward(w, product, masked(dst, w.integer("bia_mask", 2)), policies, policies)


@dataclass(frozen=True)
class _Product:
    src: Dims
    wei: Dims
    dst: Dims
    multiply: Callable[[str, str, str | None], str]
    free: str
    """The layout that suits the kernels."""
    groups: int | None = None
    """If the weights are stored with a dim for them."""

    @property
    def stored(self) -> tuple[Dims, str]:
        """The weights' dims, and the layout that suits them."""
        if self.groups is None:
            return self.wei, self.free
        return [self.groups, self.wei[0] // self.groups, *self.wei[1:]], "abxc"

    def chain(self, w: Writer, src: str, wei: str, dtype: str | None) -> str:
        """`dtype` is that of `wei`, unless it was dequantized."""
        mode, covers_integers = math_mode(w)
        wei = wei if self.groups is None else w.let("filters", op("reshape", wei, self.wei), dtype)
        return self.multiply(src, wei, mode if covers_integers or w.is_float("src") else None)


def _describe(w: Writer, bias: str) -> None:
    tags = [w.text(name, "any") for name in ("stag", "wtag", "dtag")]
    w.describe("src wei dst", w.each("dt", "f32", 3), tags, w.each("strides", "", 3, rest=""))
    w.describe("bia", [bias])


def _layer(w: Writer, product: _Product) -> None:
    direction = w.direction("D W WB", "FWD_D" if "bia-dt" in w.problem.options else "FWD_B")
    _describe(w, w.text("bia-dt", "f32" if direction.has("B") else "undef"))
    if direction.is_forward:
        _forward(w, product, product.dst[1:2], None, {"per_oc": 1 if product.groups is None else 3})
    else:
        _backward(w, product, direction)


def _forward(w: Writer, product: _Product, bias: Dims, of_data: Policies | None, of_weights: Policies) -> None:
    attributes, afterwards, factors = Attributes(w, "src wei dst", zero_points=True), [], []
    are_codes = not w.is_float("src") and not w.is_float("wei") and (attributes.has("src") or attributes.has("wei"))
    operands = ("src", product.src, product.free, of_data, -1), ("wei", *product.stored, of_weights, -2)
    for name, dims, free, policies, depth in operands:
        value, (scale, zero_point) = w.input(name, dims, free), attributes.pair(name, dims, policies)
        if scale and not zero_point and not are_codes and _commutes(w, scale.dims, dims, depth):
            afterwards.append(op("mul", scale.value))
        elif scale or zero_point or are_codes:
            # Only a product of two `dequantize` results, with tensors for scales, sums the stored integers.
            unit = [] if scale else [w.constant(f"{name}_scale", 1.0)]
            given = [x.value for x in (scale, zero_point) if x]
            value = w.let(f"real_{name}", op("dequantize", value, *unit, *given))
        factors.append(value)
    chain = [product.chain(w, factors[0], factors[1], w.dtype("wei") if factors[1] == "%wei" else None), *afterwards]
    if w.has("bia"):
        value, spread = w.input("bia", bias), [*bias, *[1] * (len(product.dst) - 2)]
        is_aligned = len(bias) == len(product.dst) or len(product.dst) == 2
        chain.append(op("add", value if is_aligned else w.let("bias", op("reshape", value, spread), w.dtype("bia"))))
    attributes.finish(" |> ".join(chain), product.dst, product.free, special=of_data)


def _commutes(w: Writer, scale: Dims, factor: Dims, depth: int) -> bool:
    """Whether a factor's scale may be applied to the product, which leaves the factor in its narrow type."""
    is_ungrouped = all(own in (1, size) for own, size in zip(scale, factor, strict=False))
    return not scale or (w.problem.driver == "matmul" and is_ungrouped and scale[depth] == 1)


def _backward(w: Writer, product: _Product, direction: Direction) -> None:
    """A stand-in has the other factor's dtype, since that decides what the products are computed in."""
    (weights, order), of_data, of_weights = product.stored, direction.has("D"), direction.has("W")
    src = w.input("src", product.src, product.free) if of_weights else w.stand_in("src", product.src, w.dtype("wei"))
    dtype = w.dtype("wei" if of_data else "src")
    wei = w.input("wei", weights, order) if of_data else w.stand_in("wei", weights, dtype)
    diff_dst, dst = w.input("diff_dst", product.dst, product.free), w.let("dst", product.chain(w, src, wei, dtype))
    diff_src, diff_wei = w.gradients({dst: diff_dst}, [src, wei])
    if of_data:
        w.output("diff_src", diff_src, product.src, product.free)
    if of_weights:
        w.output("diff_wei", diff_wei, weights, order)
    if of_weights and w.has("bia"):
        others = [0, *range(2, len(product.dst))]
        w.output("diff_bia", op("reduce", diff_dst, "sum", others, keep_dims=False), product.dst[1:2])

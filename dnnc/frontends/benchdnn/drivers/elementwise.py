"""eltwise, binary and prelu."""

from __future__ import annotations

from dnnc.errors import Error
from dnnc.frontends.benchdnn import algorithms
from dnnc.frontends.benchdnn.attributes import Attributes
from dnnc.frontends.benchdnn.problem import Invalid
from dnnc.frontends.benchdnn.sizes import Dims, shapes
from dnnc.frontends.benchdnn.writer import Writer, op

_POSITIVE = ("log", "pow", "sqrt", "sqrt_dst")


def eltwise(w: Writer) -> None:
    (dims,), algorithm = shapes(w, 1), algorithms.require(w.text("alg", "relu"), algorithms.ELTWISE)
    w.describe("data", [w.text("dt", "f32")], [w.text("tag", "abx")])
    alpha, beta, span = w.real("alpha"), w.real("beta"), (0.25, 4.0) if algorithm in _POSITIVE else None
    if w.direction().is_forward:
        src = w.input("src", dims, span=span)
        Attributes(w).finish(algorithms.eltwise_call(algorithm, alpha, beta, src), dims, "abx", w.in_place(src))
        return
    data = w.input("dst" if algorithm in algorithms.FROM_THE_RESULT else "src", dims, span=span)
    diff_dst = w.input("diff_dst", dims)
    if algorithm in algorithms.FROM_THE_RESULT or algorithm == "clip_v2":
        chain = _from_the_result(w, algorithm.removesuffix("_dst"), data, diff_dst, alpha, beta)
    else:
        (chain,) = w.gradients({w.let("dst", algorithms.eltwise_call(algorithm, alpha, beta, data)): diff_dst}, [data])
    w.output("diff_src", chain, dims, over=w.in_place(diff_dst))


def _from_the_result(w: Writer, algorithm: str, y: str, dy: str, alpha: float, beta: float) -> str:
    if algorithm in ("elu", "relu"):
        if alpha < 0:
            raise Invalid(f"with a negative alpha, {algorithm}'s result does not determine its slope")
        below = w.let("below", op("add", y, alpha)) if algorithm == "elu" else alpha
        return f"{op('select', 1, below, w.let('is_positive', op('gt', y, 0), 'bool'))} |> mul({dy})"
    if algorithm == "clip_v2":
        return op("select", dy, 0, w.let("inside", f"gt({y}, {alpha}) |> min({w.let('under', op('lt', y, beta))})"))
    return {
        "exp": f"mul({y}, {dy})",
        "logistic": f"sub(1, {y}) |> mul({y}) |> mul({dy})",
        "sqrt": f"div({dy}, {y}) |> mul(0.5)",
        "tanh": f"square({y}) |> linear(-1, 1) |> mul({dy})",
    }[algorithm]


def binary(w: Writer) -> None:
    algorithm = algorithms.require(w.text("alg", "add"), algorithms.BINARY)
    given, count = shapes(w, 2, 3 if algorithm == "select" else 2), 3 if algorithm == "select" else 2
    dims = _aligned([*given, given[0]][:count])
    dtypes, tags = (
        w.each("sdt", "f32:f32", count, rest="s8" if count == 3 else None),
        w.each("stag", "abx", count, "abx" if count == 3 else None),
    )
    w.describe(" ".join(names := [f"src{at}" for at in range(count)]), dtypes, tags)
    w.describe("dst", [w.text("ddt", "f32")], [w.text("dtag", "any")])
    dst = [next((size for size in sizes if size != 1), 1) for sizes in zip(*dims, strict=True)]
    free, attributes = w.tag("src0", len(dst)), Attributes(w, "src src1")
    sources = [w.input(name, own, free if own == dst else "abx") for name, own in zip(names, dims, strict=True)]
    operands = map(attributes.dequantized, ["src", *names[1:]], sources, dims)
    attributes.finish(op(algorithm, *operands), dst, free, w.in_place(sources[0]))


def prelu(w: Writer) -> None:
    dims, slopes = _aligned(shapes(w, 2))
    if any(own not in (1, size) for own, size in zip(slopes, dims, strict=True)):
        raise Error(f"the weights {slopes} do not broadcast to {dims}")
    w.describe("data wei", w.each("sdt", "f32", 2), w.each("stag", "abx:any", 2, rest="any"))
    free = w.tag("src", len(dims))
    src, wei = w.input("src", dims), w.input("wei", slopes, free)
    if w.direction("DW").is_forward:
        w.output("dst", op("prelu", src, wei), dims)
        return
    diff_src, diff_wei = w.gradients({w.let("dst", op("prelu", src, wei)): w.input("diff_dst", dims)}, [src, wei])
    w.output("diff_src", diff_src, dims)
    w.output("diff_wei", diff_wei, slopes, free)


def _aligned(given: list[list[int]]) -> list[Dims]:
    """Unlike NumPy, benchdnn adds the missing dims at the end."""
    return [dims + [1] * (max(map(len, given)) - len(dims)) for dims in given]

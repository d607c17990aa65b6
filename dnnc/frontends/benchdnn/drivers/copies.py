"""reorder, concat, sum and shuffle."""

from __future__ import annotations

from dnnc.errors import Error
from dnnc.frontends.benchdnn.attributes import Attributes
from dnnc.frontends.benchdnn.options import integer, real
from dnnc.frontends.benchdnn.sizes import at_runtime, shapes
from dnnc.frontends.benchdnn.writer import Writer, op
from dnnc.ir.views import normalize_axis

_MOST_SOURCES = 1024
_COMPENSATIONS = {"s8s8_comp": -128, "zp_comp": -1}


def reorder(w: Writer) -> None:
    (dims,) = shapes(w, 1)
    dims = at_runtime(dims, w.integer("runtime-dim-mask"), [f"D{dim}" for dim in range(len(dims))])
    dtypes, tags = [w.text(x, "f32") for x in ("sdt", "ddt")], [w.text(x, "abx") for x in ("stag", "dtag")]
    w.describe("src dst", dtypes, tags, w.each("strides", "", 2, rest=""))
    w.on_the_host += w.choice("cross-engine", {"none": [], "cpu2gpu": ["src"], "gpu2cpu": ["dst"]}, "none")
    attributes = Attributes(w, "src dst", zero_points=True)
    attributes.finish(op("reorder", attributes.dequantized("src", w.input("src", dims), dims)), dims, "abx")
    # oneDNN appends these sums to int8 weights. Here each is a result of its own.
    for flag in filter(None, w.text("oflag").split("+")):
        name, _, mask = flag.partition(":")
        if name not in _COMPENSATIONS:
            raise Error(f"dnnc cannot honour {flag} in --oflag; it knows {' and '.join(_COMPENSATIONS)}")
        axes = [dim for dim in range(len(dims)) if not integer(mask, f"{name}'s mask") >> dim & 1]
        w.assume(name, "s32")
        chain = f"{op('reduce', '%dst', 'sum', axes, keep_dims=False)} |> {op('mul', _COMPENSATIONS[name])}"
        w.output(name, chain, [size for dim, size in enumerate(dims) if dim not in axes])


def concat(w: Writer) -> None:
    parts = shapes(w, 1, _MOST_SOURCES)
    names, axis = _sources(w, len(parts)), normalize_axis(w.integer("axis", 1), len(parts[0]))
    attributes = Attributes(w, " ".join(f"m{name}" for name in names))
    values = [attributes.dequantized(f"m{x}", w.input(x, dims), dims) for x, dims in zip(names, parts, strict=True)]
    dst = [*parts[0][:axis], sum(sum(dims[axis : axis + 1]) for dims in parts), *parts[0][axis + 1 :]]
    w.output("dst", op("concat", *values, axis=axis), dst, w.tag("src0", len(dst)))


def sum_(w: Writer) -> None:
    (dims,), logged = shapes(w, 1), len(w.problem.memories)
    names = _sources(w, logged - 1 if logged else w.text("sdt", "f32:f32").count(":") + 1, "f32:f32")
    scales = [real(scale, "--scales") for scale in w.each("scales", "1", len(names))]
    values = [w.input(name, dims) for name in names]
    w.output("dst", op("sum", *values, scales=scales), dims, w.tag("src0", len(dims)), w.in_place("src0"))


def _sources(w: Writer, count: int, dtypes: str = "f32") -> list[str]:
    names = [f"src{at}" for at in range(count)]
    if not w.problem.memories:
        w.describe(" ".join(names), w.each("sdt", dtypes, count), w.each("stag", "abx", count))
        w.describe("dst", [w.text("ddt", "f32")], [w.text("dtag", "undef")])
    return names


def shuffle(w: Writer) -> None:
    (dims,) = shapes(w, 1)
    axis, group = normalize_axis(w.integer("axis", 1), len(dims)), w.integer("group", 1)
    if group < 1 or dims[axis] % group:
        raise Error(f"--group={group} must divide the axis's {dims[axis]} elements")
    w.describe("data", [w.text("dt", "f32")], [w.text("tag", "abx")])
    if w.direction().is_forward:
        w.output("dst", op("shuffle", w.input("src", dims), axis, group), dims)
    else:
        w.output("diff_src", op("shuffle", w.input("diff_dst", dims), axis, dims[axis] // group or 1), dims)

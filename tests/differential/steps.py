"""Steps without products. Each takes a draft and a value, and adds the statements that make a new value of it."""

import math
from typing import get_args

from differential.programs import Unfit, options

from dnnc.primitives.reduction import Kind

UNARY = (
    *("tanh()", "relu()", "relu(alpha = 0.1)", "abs()", "logistic()", "gelu_erf()", "gelu_tanh()", "swish()"),
    *("square()", "mul(0.5)", "mul(1)", "add(0)", "sub(0)", "sub(1)", "div(3)", "div(4)", "sin()", "cos()", "erf()"),
    *("clip(alpha = -0.7, beta = 1.3)", "elu()", "hardsigmoid()", "hardswish()", "linear(alpha = 3, beta = -0.3)"),
    *("mish()", "soft_relu(alpha = 2)", "mul(0.3) |> exp()", "mul(0.3) |> expm1()", "abs() |> add(0.1) |> log()"),
    *("abs() |> log1p()", "abs() |> add(0.1) |> sqrt()", "abs() |> add(0.1) |> pow(beta = 1.7)", "pow(beta = 3)"),
    *("mul(4) |> round()", "floor()", "ceil()", "sign()", "detach()", "save()"),
)
BINARY = ("add", "add", "mul", "mul", "sub", "div", "min", "max", "prelu", "accumulate", "sum")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def companion(draft, x):
    """An earlier value or a new parameter that broadcasts to `x`."""
    fitting = [
        value
        for value in draft.values
        if len(value.shape) == len(x.shape) and all(a in (1, b) for a, b in zip(value.shape, x.shape, strict=True))
    ]
    return draft.pick(fitting) if fitting and draft.sometimes(2) else draft.parameter(draft.broadcasting_to(x.shape))


def post_ops(draft):
    return f" |> {draft.pick(UNARY)}" if draft.sometimes(3) else ""


def axis_of(draft, x):
    if not x.shape:
        raise Unfit
    return len(x.shape) - 1 - draft.pick(range(len(x.shape)))


def along(x, axis, size):
    return [size if dim == axis else extent for dim, extent in enumerate(x.shape)]


def unary(draft, x):
    return draft.statement(f"reorder({x}) |> {draft.pick(UNARY)}{post_ops(draft)}")


def binary(draft, x):
    a, b = draft.shuffled([x, companion(draft, x)])
    if draft.sometimes(6):
        condition = draft.statement(f"{draft.pick(COMPARISONS)}({a}, {b})", draft.pick(["bool", "u8", "f32"]))
        return draft.statement(f"select({x}, {draft.pick([0, -1.5, companion(draft, x)])}, {condition})")
    chained = f" |> {draft.pick(['add', 'sub', 'mul'])}({companion(draft, x)})" if draft.sometimes(3) else ""
    op = draft.pick(BINARY)
    return draft.statement(f"{op}({a}, {b}){chained}", None if a.dtype.is_float or op == "div" else "")


def reduce(draft, x):
    first, kind = axis_of(draft, x), draft.pick(["sum", "mean", "max", *get_args(Kind)])
    axes = [dim for dim in range(len(x.shape)) if dim == first or draft.sometimes(3)]
    if kind == "mul" and math.prod(x.shape[dim] for dim in axes) > 19:
        raise Unfit
    p, eps = (draft.pick([2, 1, 2.5]), draft.pick([0, 0.5])) if kind.startswith("norm") else (None, None)
    keeps = len(axes) == len(x.shape) or not draft.sometimes(4)
    calls = f"reduce({x}{options(kind=kind, axes=axes, p=p, eps=eps, keep_dims=keeps)})"
    y = draft.statement(calls, "" if kind.startswith("arg") else None if x.dtype.is_float else "s32")
    return draft.statement(f"{draft.pick(['sub', 'mul'])}({x}, {y})") if keeps and draft.sometimes(3) else y


def softmax(draft, x):
    op = draft.pick(["softmax", "softmax", "log_softmax", "softmax_backward", "log_softmax_backward"])
    operands = f"{x}, {companion(draft, x)}" if op.endswith("backward") else x
    inf_as_zero = draft.sometimes(2) if op == "softmax" else None
    return draft.statement(f"{op}({operands}{options(axis=axis_of(draft, x), inf_as_zero=inf_as_zero)})")


def lrn(draft, x):
    x, region = draft.with_rank(x, 3, 5), draft.pick(["across_channels", "across_channels", "within_channel"])
    reach = range(2 if region == "within_channel" and len(x.shape) > 3 else 4)
    given = options(size=3, alpha=0.5, beta=draft.pick([0.75, 1, 0.6]), k=1, region=region)
    op = f"lrn_backward({x}, {draft.parameter(x.shape)}" if draft.sometimes(4) else f"lrn({x}"
    return draft.statement(f"{op}{given}, window = {[draft.pick(reach), draft.pick(reach)]})")


def view(draft, x):
    axis, rank = axis_of(draft, x), len(x.shape)
    match draft.pick(["transpose", "slice", "pad", "reshape", "merge", "broadcast", "shuffle"]):
        case "transpose":
            calls = f"transpose({x}, order = {draft.shuffled(range(rank))})"
        case "slice":
            start, stop = draft.pick(range(min(x.shape[axis], 9))), draft.pick([None, -1, -3])
            calls = f"slice({x}{options(axis=axis, start=start, stop=stop, step=draft.pick([1, 2, 3]))})"
        case "pad":
            before, after = ([draft.pick(range(4)) * (dim == axis) for dim in range(rank)] for _ in range(2))
            calls = f"pad({x}{options(before=before, after=after, value=draft.pick([0, 1]))})"
        case "reshape":
            calls = f"reshape({x}, shape = {draft.spelt(draft.shuffled(x.shape))})"
        case "merge":
            calls = f"reshape({x}, shape = {draft.spelt([*x.shape[:axis], -1, *x.shape[axis + 2 :]])})"
        case "broadcast":
            calls = f"broadcast({x}, shape = {draft.spelt([3] * (rank < 5) + [max(n, 2) for n in x.shape])})"
        case _:
            size = draft.pick([n for n in (2, 3, 4, 7, 1) if x.shape[axis] % n == 0])
            calls = f"shuffle({x}, axis = {axis}, group_size = {size})"
    return draft.statement(calls, "")


def geometry(draft, x):
    """A kernel, and the options of its sliding."""
    count = len(x.shape) - 2
    kernel = [draft.pick([3, 1, 2, 3, 5][: 6 - count]) for _ in range(count)]
    stride, dilation = ([draft.pick(choices) for _ in kernel] for choices in ([1, 1, 2, 3], [1, 1, 1, 2]))
    before = [draft.pick([size // 2, size // 2, 0, size - 1]) for size in kernel]
    after = [draft.pick(range(size)) for size in kernel] if draft.sometimes(3) else None
    return kernel, options(stride=stride, padding=before, padding_after=after, dilation=dilation)


def pool(draft, x):
    x, kind = draft.with_rank(x, 3, 5), draft.pick(["max", "max", "avg_include_padding", "avg_exclude_padding"])
    kernel, sliding = geometry(draft, x)
    return draft.statement(f"pool({x}, kind = {kind}, kernel = {kernel}{sliding})", draft.pick(["", None]))


def resample(draft, x):
    x = draft.with_rank(x, 3, 5)
    size = [max(round(n * draft.pick([2, 0.4, 1, 1.3])), 1) for n in x.shape[2:]]
    return draft.statement(f"resample({x}, size = {size}, kind = {draft.pick(['nearest', 'linear'])})")


def norm(draft, x):
    x, op = draft.with_rank(x, 2, 5), draft.pick(["layer_norm", "rms_norm", "batch_norm", "group_norm"])
    width = x.shape[-1:] if op in ("layer_norm", "rms_norm") else x.shape[1:2]
    given = {"scale": None if draft.sometimes(4) else draft.parameter(width), "eps": draft.pick([0.1, 1e-5])}
    if op != "rms_norm" and draft.sometimes(2):
        given["shift"] = draft.parameter(width)
    if op == "group_norm":
        given["groups"] = draft.pick([n for n in range(1, 9) if x.shape[1] % n == 0])
    if op == "batch_norm" and draft.sometimes(5):
        given |= {"mean": draft.parameter(width), "variance": draft.parameter(width, kind=(0.5, 2.0))}
    return draft.statement(f"{op}({x}{options(**given)}){post_ops(draft)}", results=1 if op == "rms_norm" else 3)


def concat(draft, x):
    axis = axis_of(draft, x)
    other = x if draft.sometimes(4) else draft.parameter(along(x, axis, draft.pick([1, 3, 12])))
    return draft.statement("concat({}, {}, axis = {})".format(*draft.shuffled([x, other]), axis))


def gather(draft, x):
    axis = axis_of(draft, x)
    shape = along(x._replace(shape=[1 if draft.sometimes(2) else n for n in x.shape]), axis, draft.pick([1, 3, 12]))
    index = draft.parameter(shape, draft.pick(["s32", "s64"]), (-1, x.shape[axis]))
    return draft.statement(f"gather({x}, {index}, axis = {axis})", "")


def quantization(draft, shape, dtype, varies_along=()):
    """A scale and maybe a zero point: one for all, or for each position or group along one of these dims."""
    dims = []
    if varies_along and draft.sometimes(2):
        axis = draft.pick(varies_along)
        size = shape[axis] // draft.pick([n for n in (1, 2, 16) if shape[axis] % n == 0])
        dims = [size if dim == axis % len(shape) else 1 for dim in range(len(shape))]
    scale = draft.parameter(dims, kind=(0.1, 0.3) if dtype in ("s4", "u4") else (0.01, 0.03))
    has_zero_point = dtype[0] != "f" and draft.sometimes(2)
    return f"{scale}" + (
        f", {draft.parameter(dims, draft.pick([dtype[0] + '8', 's32']), (0, 7))}" if has_zero_point else ""
    )


def quantize(draft, x):
    dtype = draft.pick(["s8", "u8", "s32", "f8_e4m3", "f8_e5m2"])
    given = quantization(draft, x.shape, dtype, range(len(x.shape)))
    codes = draft.statement(f"quantize({x}, {given})", dtype)
    return codes if draft.sometimes(3) else draft.statement(f"dequantize({codes}, {given})")


def draw_at_random(draft, x):
    seed, stream = draft.parameter([], "s64"), draft.pick([0, 5])
    if draft.sometimes(3):
        return draft.statement(f"random({seed}, like = {x}, stream = {stream}) |> mul({x})")
    return draft.statement(f"dropout({x}, {seed}, p = 0.3, stream = {stream})")


def add_positions(draft, x):
    positions = f"iota(shape = {draft.spelt(x.shape)}, axis = {axis_of(draft, x)})"
    return draft.statement(f"{positions} |> mul(0.01) |> add({x})")


SHAPE_KEEPING = (unary, binary, unary, binary, softmax, lrn, norm, quantize, draw_at_random)

"""Steps with products: matmul, convolutions and attention."""

import math

from differential.programs import Unfit, options
from differential.steps import SHAPE_KEEPING, companion, geometry, post_ops, quantization


def fpmath(draft):
    return draft.pick([None, None, None, "tf32", "tf32", "bf16", "f16"])


def factor(draft, shape, dtype, spread=1):
    """Mostly a parameter; else an earlier value, or one that a kernel would have to compute on the way."""
    if (earlier := [x for x in draft.values if x.shape == shape and x.dtype.is_float]) and draft.sometimes(3):
        return draft.pick(earlier)
    x = draft.parameter(shape, dtype, spread)
    y = draft.pick(SHAPE_KEEPING)(draft, x) if draft.sometimes(4) else x
    return y if y.shape == shape and y.dtype.is_float else x


def factors(draft, x, shape, depth):
    """`x`, and weights of that shape: floats, stored integers, or either or both of them dequantized."""
    kind = draft.pick(["floats"] * 4 + ["weights", "both", "integers"])
    if kind == "floats":
        dtype = str(x.dtype) if x.dtype.is_float and not draft.sometimes(5) else None
        return x, factor(draft, shape, dtype, round(depth**-0.5, 3))
    dtype = draft.pick(["s8", "u8", *["s4", "u4"] * (shape[-1] % 2 == 0), *["f8_e4m3"] * (kind == "weights")])
    w = draft.parameter(shape, dtype)
    if kind != "integers":
        w = draft.statement(f"dequantize({w}, {quantization(draft, shape, dtype, range(len(shape)))})")
    if kind != "weights":
        dtype = draft.pick(["s8", "u8"])
        given = quantization(draft, x.shape, dtype, [0])
        x = draft.statement(f"quantize({x}, {given})", dtype)
        x = draft.statement(f"dequantize({x}, {given})") if kind == "both" else x
    return x, w


def with_epilogue(draft, calls, w):
    y = draft.statement(calls + (post_ops(draft) if w.dtype.is_float else " |> mul(0.0001)"))
    return draft.statement(f"add({y}, {companion(draft, y)}){post_ops(draft)}") if draft.sometimes(3) else y


def matmul(draft, x):
    x, width = draft.with_rank(x, 2, 5), draft.size(max(2 * draft.most_elements / math.prod(x.shape[:-1]), 1))
    if draft.sometimes(8):
        x, w = factors(draft, x, [draft.size(19), *x.shape[1:]], math.prod(x.shape[1:]))
        return with_epilogue(draft, f"inner_product({x}, {w}{options(fpmath=fpmath(draft))})", w)
    stack = draft.broadcasting_to(x.shape[:-2]) if draft.sometimes(2) else []
    width = min(width, max(4 * draft.most_elements // math.prod([*stack, x.shape[-1]]), 1))
    x, w = factors(draft, x, [*stack, x.shape[-1], width], x.shape[-1])
    y = with_epilogue(draft, f"matmul({x}, {w}{options(fpmath=fpmath(draft))})", w)
    if w.dtype.is_float and draft.sometimes(6):
        return draft.statement(f"matmul({x}, {draft.parameter(w.shape, str(w.dtype), 0.2)}) |> swish() |> mul({y})")
    return y


def conv(draft, x):
    x = draft.with_rank(x, 3, 5)
    channels, (kernel, sliding) = x.shape[1], geometry(draft, x)
    groups = draft.pick([n for n in (1, 1, 2, channels, channels) if channels % n == 0])
    outputs = groups * draft.pick([1, 1, 1, 2] if groups == channels > 1 else [2, 1, 3, 8, 20, 64])
    x, w = factors(draft, x, [outputs, channels // groups, *kernel], math.prod(kernel) * channels // groups)
    op = draft.pick(["conv", "conv", "deconv"])
    return with_epilogue(draft, f"{op}({x}, {w}{sliding}{options(groups=groups, fpmath=fpmath(draft))})", w)


def attention(draft, x):
    q = draft.with_rank(x, 4, 4)
    batch, heads, length, depth = q.shape
    if depth > 130 or not q.dtype.is_float or batch * heads * length > draft.most_elements / 30:
        raise Unfit
    groups = draft.pick([n for n in (heads, 1, 2) if heads % n == 0])
    most = min(4 * draft.most_elements / (batch * heads * max(depth, length / 2)), draft.most_elements / 16)
    keys = length if draft.sometimes(3) else draft.size(max(most, 1))
    width = draft.size(64) if draft.sometimes(3) else depth
    k, v = (factor(draft, [batch, groups, keys, size], str(q.dtype)) for size in (depth, width))
    scores = [batch, heads, length, keys]
    mask = draft.parameter(draft.broadcasting_to(scores), kind=draft.pick([1, "mask"])) if draft.sometimes(2) else None
    if groups in (1, heads) and draft.sometimes(2):
        return written_out(draft, q, k, v, mask, scores)
    scale = draft.pick([None, None, 0.3, -0.2])
    given = options(mask=mask, scale=scale, causal=draft.sometimes(2), inf_as_zero=draft.sometimes(2))
    return draft.statement(f"attention({q}, {k}, {v}{given}{options(fpmath=fpmath(draft))}){post_ops(draft)}")


def written_out(draft, q, k, v, mask, shape):
    turned = draft.statement(f"transpose({k}, order = [0, 1, 3, 2])", "")
    scores = draft.statement(f"matmul({q}, {turned}) |> mul(0.2)" + f" |> add({mask})" * bool(mask), "f32")
    if draft.sometimes(2):
        rows, columns = (draft.statement(f"iota(shape = {shape[2:]}, axis = {axis})", "") for axis in (0, 1))
        comparison, shift = draft.pick(["ge", "gt", "le", "lt"]), draft.pick([0, 1, 5, -3, 40])
        seen = draft.statement(f"add({rows}, {shift}) |> {comparison}({columns})", "bool")
        scores = draft.statement("select({}, {}, {})".format(*draft.shuffled([scores, "-inf"]), seen), "f32")
    weights = draft.statement(f"softmax({scores}, axis = -1, inf_as_zero = true)", str(v.dtype))
    if draft.sometimes(4):
        weights = draft.statement(f"dropout({weights}, {draft.parameter([], 's64')}, p = 0.25)", "")
    return draft.statement(f"matmul({weights}, {v})")

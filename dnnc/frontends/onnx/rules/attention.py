"""`Attention`"""

from __future__ import annotations

import functools
import math
import operator

from dnnc.frontends.onnx.rules.moves import counting, joined, moved, per_channel
from dnnc.frontends.onnx.rules.table import rule_for
from dnnc.frontends.onnx.values import Value, broadcastable, wide
from dnnc.ir.dtypes import BOOL, F16
from dnnc.ir.expr import Size, is_nonnegative


def _by_head(x: Value, heads: int) -> Value:
    return x if x.rank == 4 else moved(x.reshape(*x.shape[:2], heads, x.shape[2] // heads), 2, 1)


def _as_bias(mask: Value, keys: Size, is_padded: bool) -> Value:
    """A mask may stop short of the last keys, which are then hidden."""
    bias = mask.select(0.0, -math.inf) if mask.dtype is BOOL else mask
    missing, zeros = keys - mask.shape[-1], [0] * (mask.rank - 1)
    if missing == 0 or not (is_padded or is_nonnegative(missing)):
        return bias.with_extent(-1, keys)
    return bias.op("pad", before=[*zeros, 0], after=[*zeros, missing], value=-math.inf, expect=(*mask.shape[:-1], keys))


@rule_for("Attention")
def _attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    outputs: int,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softcap: float = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
) -> list[Value] | None:
    """The primitive has no scores to cap or to put out. Its softmax is in f32 or better."""
    if softcap or outputs > 3:
        return None
    queries, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    if past_k and past_v:
        k, v = joined([past_k, k], 2), joined([past_v, v], 2)
    batch, heads, length, _ = queries.shape
    k = k.with_extent(0, batch).with_extent(3, queries.shape[3])
    v = v.with_extent(0, batch).with_extent(1, k.shape[1]).with_extent(2, k.shape[2])
    ends = lengths and per_channel(lengths, 4, 0)
    key, query = counting(q.builder, k.shape[2]), counting(q.builder, length, 1)
    ahead = key - query - (past_k.shape[2] if past_k else ends - length if ends else 0)
    is_plainly_causal = bool(is_causal) and not (past_k or ends)
    conditions = [
        *([key < ends] if ends else []),
        *([ahead < 1] if is_causal and not is_plainly_causal else []),
        *([ahead > -1 - left_window_size] if left_window_size >= 0 else []),
        *([ahead < 1 + right_window_size] if right_window_size >= 0 else []),
    ]
    bias = mask and _as_bias(mask, k.shape[2], bool(lengths))
    if conditions:
        bias = functools.reduce(operator.and_, conditions).select(bias or 0.0, -math.inf)
    bias = bias and broadcastable([q.builder.full(0, wide(q), (batch, heads, length, k.shape[2])), bias])[1]
    options = {"mask": bias, "scale": scale, "causal": is_plainly_causal, "inf_as_zero": bias is not None}
    # Weights that are rounded to f16 for tensor cores are beyond the tolerance of ONNX's tests.
    values = v.wide() if v.dtype is F16 else v
    y = queries.op("attention", k, values, **options, expect=(batch, heads, length, v.shape[3]))
    return [y if q.rank == 4 else moved(y, 1, 2).reshape(batch, length, heads * v.shape[3]), k, v]

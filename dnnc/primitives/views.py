"""Views: index arithmetic inside the kernel that reads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dnnc.errors import Error
from dnnc.ir import views
from dnnc.ir.expr import Size, exact_quotient, is_nonnegative, product
from dnnc.ir.graph import Node
from dnnc.ir.maps import with_sources
from dnnc.primitives.registry import primitive


@primitive
def reshape(x: Node, shape: Sequence[Size]) -> Node:
    """The same elements, row-major, in another shape. One dim may be -1."""
    if shape.count(-1) > 1 or not all(n == -1 or is_nonnegative(n) for n in shape):
        raise Error(f"a shape has dims from 0 up and at most one -1, not {list(shape)}")
    # Named dims that both sides have cancel. The call decides about any that are left.
    have, want = (Counter(n for n in side if n != -1) for side in (x.shape, shape))
    shared = Counter({n: count for n, count in (have & want).items() if n != 0})
    count, known = product((have - shared).elements()), product((want - shared).elements())
    inferred = 1 if -1 not in shape or known == 0 else exact_quotient(count, known) or int(count) // int(known)
    if (-1 in shape and known == 0) or (known * inferred != count and int(known * inferred) != int(count)):
        raise Error(f"cannot reshape {list(x.shape)} to {list(shape)}")
    return views.reshape(x, tuple(inferred if n == -1 else n for n in shape))


@primitive
def transpose(x: Node, order: Sequence[int]) -> Node:
    """Dim `i` of the result is dim `order[i]` of `x`."""
    dims = [views.normalize_axis(axis, x.rank) for axis in order]
    if sorted(dims) != list(range(x.rank)):
        raise Error(f"order {list(order)} must name each of the {x.rank} dims once")
    return views.permute(x, dims)


@primitive
def slice_(x: Node, axis: int, start: Size = 0, stop: Size | None = None, step: int = 1) -> Node:
    """Python's `start:stop:step` along `axis`. The step is positive."""
    axis = views.normalize_axis(axis, x.rank)
    if step < 1:
        raise Error(f"step must be at least 1, not {step}")
    if (start, step) == (0, 1) and stop in (None, x.shape[axis]):
        return x
    kept = range(int(x.shape[axis]))[int(start) : None if stop is None else int(stop) : step]
    return views.strided(x, axis, kept.start, len(kept), step)


@primitive
def broadcast(x: Node, shape: Sequence[Size]) -> Node:
    """`x` repeated along new leading dims, and along its dims of size 1."""
    fits = len(shape) >= x.rank and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
    if not fits or not all(map(is_nonnegative, shape)):
        raise Error(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    return views.expand(x, tuple(shape))


@primitive
def pad(x: Node, before: Sequence[Size], after: Sequence[Size], value: float = 0) -> Node:
    """`x` with `value` around it. `before` and `after` have an entry for each dim."""
    if len(before) != x.rank or len(after) != x.rank or not all(map(is_nonnegative, [*before, *after])):
        raise Error(f"before and after each need {x.rank} entries from 0 up, not {list(before)} and {list(after)}")
    shape = tuple(a + n + b for a, n, b in zip(before, x.shape, after, strict=True))
    return with_sources(views.padded(x, before, shape, value), x)


@primitive
def iota(shape: Sequence[Size], axis: int) -> Node:
    """0, 1, 2, ... along `axis`, in s32."""
    dims = views.checked_shape(shape)
    return views.positions(dims, views.normalize_axis(axis, len(dims)))

"""Normalisation. Statistics are f32, or f64 for f64, and variances are biased."""

from __future__ import annotations

from collections.abc import Iterable

from dnnc.errors import Error
from dnnc.ir.expr import Shape, product
from dnnc.ir.graph import Custom, Node
from dnnc.ir.maps import apply, size_as_node, to_float
from dnnc.ir.reductions import reduce, reduce_state
from dnnc.ir.views import expand, reshape
from dnnc.primitives.registry import primitive


@primitive
def batch_norm(
    x: Node,
    scale: Node | None = None,
    shift: Node | None = None,
    mean: Node | None = None,
    variance: Node | None = None,
    eps: float = 1e-5,
) -> tuple[Node, Node, Node]:
    """`y, mean, variance`, for each channel of `x[N, C, ...]`. The statistics are computed unless both are given."""
    channels = _channels(x)
    x, each = to_float(x), (1, *channels, *[1] * (x.rank - 2))
    scale, shift, mean, variance = _shaped(channels, each, scale=scale, shift=shift, mean=mean, variance=variance)
    if mean is None and variance is None:
        mean, variance = _statistics(x, [0, *range(2, x.rank)])
    elif mean is None or variance is None:
        raise Error("batch_norm takes both of mean and variance, or neither")
    gain = _affine(_inverse_root(variance, eps), scale, None)
    return _affine(x - mean, gain, shift), reshape(to_float(mean), channels), reshape(to_float(variance), channels)


@primitive
def layer_norm(
    x: Node, scale: Node | None = None, shift: Node | None = None, eps: float = 1e-5
) -> tuple[Node, Node, Node]:
    """`y, mean, variance`, over the last dim, which the statistics lack."""
    x, width = to_float(x), _width(x)
    scale, shift = _shaped(width, width, scale=scale, shift=shift)
    mean, variance = _statistics(x, [x.rank - 1])
    y = _affine((x - mean) * _inverse_root(variance, eps), scale, shift)
    return y, reshape(mean, x.shape[:-1]), reshape(variance, x.shape[:-1])


@primitive
def rms_norm(x: Node, scale: Node | None = None, eps: float = 1e-5) -> Node:
    """`x / sqrt(mean(x * x) + eps) * scale`, over the last dim."""
    x, width = to_float(x), _width(x)
    (scale,) = _shaped(width, width, scale=scale)
    return _affine(x * _inverse_root(reduce("add", x * x, [x.rank - 1]) / size_as_node(width[0]), eps), scale, None)


@primitive
def group_norm(
    x: Node, groups: int, scale: Node | None = None, shift: Node | None = None, eps: float = 1e-5
) -> tuple[Node, Node, Node]:
    """`y, mean, variance`, for each sample and group of `x[N, C, ...]`. `scale` and `shift` are `[C]`."""
    (channels,) = map(int, _channels(x))
    if groups < 1 or channels % groups:
        raise Error(f"{channels} channels cannot be cut into {groups} groups")
    split = reshape(to_float(x), (x.shape[0], groups, channels // groups, *x.shape[2:]))
    each = (*split.shape[:3], *[1] * (x.rank - 2))
    scale, shift = _shaped((channels,), each[1:], scale=scale, shift=shift)
    mean, variance = _statistics(split, range(2, split.rank))
    # The gradient then takes all of its large sums over the same dims, and so in one pass.
    gain, centre = expand(_affine(_inverse_root(variance, eps), scale, None), each), expand(mean, each)
    y = _affine(split - centre, gain, shift and expand(shift, each))
    return reshape(y, x.shape), reshape(mean, split.shape[:2]), reshape(variance, split.shape[:2])


def _channels(x: Node) -> Shape:
    if x.rank < 2:
        raise Error(f"x must be [N, C, ...], not {list(x.shape)}")
    return x.shape[1:2]


def _width(x: Node) -> Shape:
    if not x.rank:
        raise Error("a scalar has no last dim to normalise")
    return x.shape[-1:]


def _shaped(expected: Shape, shape: Shape, **given: Node | None) -> list[Node | None]:
    for name, x in given.items():
        if x and x.shape != expected:
            raise Error(f"{name} must have the shape {list(expected)}, not {list(x.shape)}")
    return [x and reshape(x, shape) for x in given.values()]


def _statistics(x: Node, axes: Iterable[int]) -> tuple[Node, Node]:
    axes = tuple(axes)
    mean, squares, _ = reduce_state("moments", x, axes)
    # Given the mean as an operand, the gradient reads the saved one.
    squares = Custom(x.dtype, mean.shape, (squares, x, mean), lambda g, _, x, mean: (x - mean) * (2 * g))
    return mean, squares / size_as_node(product(x.shape[axis] for axis in axes))


def _inverse_root(variance: Node, eps: float) -> Node:
    def root(x: Node) -> Node:
        return 1 / apply("sqrt", x)

    def gradient(g: Node, _: Node, x: Node) -> Node:
        """Without further divisions, which every thread of a row would repeat."""
        return g * (y := root(x)) * y * y * -0.5

    padded = to_float(variance) + eps
    return Custom(padded.dtype, padded.shape, (root(padded), padded), gradient)


def _affine(x: Node, scale: Node | None, shift: Node | None) -> Node:
    scaled = x * scale if scale else x
    return scaled + shift if shift else scaled

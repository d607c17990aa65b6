import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, assert_matches, assert_same, check, compiled, randn, tensor

import dnnc
from dnnc import ops

SHAPES = pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 3, 5), [13]),
        ((2, 3, 13), [3]),
        ((2, 1, 1, 6), [4, 1]),
        ((2, 3, 4, 5), [8, 10]),
        ((1, 2, 3, 4, 5), [5, 4, 3]),
        ((0, 2, 3), [5]),
    ],
)


@SHAPES
def test_linear(shape, size):
    mode = ["linear", "bilinear", "trilinear"][len(size) - 1]
    assert_matches(
        lambda x: ops.resample(x, size, "linear"), lambda x: F.interpolate(x, size, mode=mode), randn(*shape)
    )


@SHAPES
def test_nearest(shape, size):
    def theirs(x):
        for dim, n in enumerate(size, 2):
            x = x.index_select(dim, (2 * torch.arange(n, device=x.device) + 1) * x.shape[dim] // (2 * n))
        return x

    assert_matches(lambda x: ops.resample(x, size, "nearest"), theirs, randn(*shape))


def test_values_that_are_not_finite_reach_only_their_neighbours():
    y = ops.resample(tensor([[[INF, 0, 4, NAN]]]), [8], "linear")
    assert_same(y, [[[INF, INF, INF, 1, 3, NAN, NAN, NAN]]])


def test_nearest_copies_integers_exactly():
    assert_same(ops.resample(tensor([[[2**60 + 1]]], torch.long), [2], "nearest"), [[[2**60 + 1] * 2]])


@pytest.mark.parametrize("kind", ["nearest", "linear"])
@pytest.mark.parametrize("x", ["f16[N, 8, 3, 4]{nhwc}", "u8[N, 3, 3, 4]", "f64[N, 9, 3, 4]{nChw8c}"])
def test_types_and_layouts(kind, x):
    check(compiled(f"%x: {x}", f"%y = resample(%x, size = [6, 8], kind = {kind})"), N=2)


@pytest.mark.parametrize(("size", "message"), [([4], "each with a size"), ([4, 0], "at least 1")])
def test_mistakes(size, message):
    with pytest.raises(dnnc.Error, match=message):
        ops.resample(randn(1, 2, 3, 3), size, "linear")

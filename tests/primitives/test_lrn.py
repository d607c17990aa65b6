import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, randn, tensor

from dnnc import ops


@pytest.mark.parametrize(
    ("shape", "size"), [((2, 9, 5), 5), ((2, 3, 4, 3), 7), ((1, 16, 2, 2, 3), 4), ((2, 50, 3), 41)]
)
@pytest.mark.parametrize("k", [2.0, 0.0])
def test_across_channels(shape, size, k):
    def ours(x):
        return ops.lrn(x, size, 0.3, 0.75, k, window=[size // 2, (size - 1) // 2])

    assert_matches(ours, lambda x: F.local_response_norm(x, size, 0.3, 0.75, k), randn(*shape))


@pytest.mark.parametrize("size", [3, 7])
def test_within_channel(size):
    def theirs(x):
        return x * (1 + 0.5 * F.avg_pool2d(x * x, size, 1, size // 2)) ** -0.6

    assert_matches(lambda x: ops.lrn(x, size, 0.5, 0.6, 1, "within_channel"), theirs, randn(2, 3, 9, 8))


@pytest.mark.parametrize("options", [{}, {"window": [0, 2]}, {"region": "within_channel"}])
def test_the_backward_op_is_the_gradient(options):
    x, dy = randn(2, 8, 5, 4).requires_grad_(), randn(2, 8, 5, 4)
    (expected,) = torch.autograd.grad(ops.lrn(x, 3, 0.4, 0.75, 1, **options), x, dy)
    torch.testing.assert_close(ops.lrn_backward(x.detach(), dy, 3, 0.4, 0.75, 1, **options), expected)


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (None, [1 / 2, 2 / 5, 3 / 10, 4 / 17]),
        ([1, 0], [1 / 2, 2 / 6, 3 / 14, 4 / 26]),
        ([0, 1], [1 / 6, 2 / 14, 3 / 26, 4 / 17]),
    ],
)
def test_even_windows(window, expected):
    got = ops.lrn(tensor([1, 2, 3, 4]).view(1, 4, 1), size=2, alpha=2, beta=1, k=1, window=window)
    torch.testing.assert_close(got.flatten(), tensor(expected))

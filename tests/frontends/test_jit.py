import pickle

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_matches, assert_same, randn, tensor

import dnnc


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * 0.125 + y).softmax(-1),
        lambda x, y: F.log_softmax(x - 2 * y, 1),
        lambda x, y: torch.add(x, y, alpha=3) / (2 - y.sigmoid()) + 1 / (y * y + 1),
        lambda x, y: F.gelu(x) + F.gelu(y, approximate="tanh") * F.silu(x) - F.mish(-x),
        lambda x, y: F.elu(x, 0.5) + F.selu(y) + F.celu(x, 2.0) + F.softplus(y, 2) + F.leaky_relu(x, 0.2) + F.relu6(y),
        lambda x, y: F.hardswish(x) * F.hardsigmoid(y) + x.clamp(-1, 0.5) + y.clamp(min=0) + torch.maximum(x, y),
        lambda x, y: torch.where((x > 0) & ~(y < -1) | (x == y), x, 0.5).masked_fill(y >= 1, -3) + y,
        lambda x, y: (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt() * y,
        lambda x, y: x.sum() + x.amax((0, 2)).prod() + x.logsumexp(1).min() + y.norm() + y.abs().pow(1.5).mean(),
        lambda x, y: F.linear(x, x[0], y[:4]).relu() @ x + (x @ y).sum(),
        lambda x, y: x.std(1) + sum(torch.var_mean(x, 1, correction=0)) * y + (x > 1).any(1) + (y < 9).all(),
        lambda x, y: F.glu(x) * F.threshold(y, 0.1, 2)[:3] + torch.addcmul(x, x, y).lerp(y, 0.3).unbind(0)[1][:, 3:],
        lambda x, y: 2**x + y.abs().log2() + x.trunc() + x.nan_to_num() + x.isnan() + F.mse_loss(x[0, 0], y),
        lambda x, y: (x * y).add_(1).relu_() + torch.arange(1, 13, 2, device=x.device) + y[0].softmax(0),
        lambda x, y: F.local_response_norm(x * y, 3, alpha=0.5) + F.local_response_norm(x[None], 2, 0.3, 0.6, 2)[0],
        lambda x, y: F.avg_pool2d(x * y, 2) + F.avg_pool2d(x, (3, 2), (1, 2), divisor_override=4),
        lambda x, y: x.repeat(2, 1, 2, 1) + y[:2].repeat(8, 3),
        lambda x, y: F.logsigmoid(x) + y.abs().log1p() * x.expm1() + torch.logaddexp(x, y) + (x * x + 1).log10(),
        lambda x, y: x.sinh() + y.cosh() * x.exp2() + (x / 8).tan() + y.sigmoid() ** x,
        lambda x, y: torch.stack([x.roll((1, -2), (0, 2)), x.roll(5)], 1) + torch.empty_like(y).copy_(y),
        lambda x, y: x.gather(1, x.argmin(1, keepdim=True)) + x.scatter(-1, x.argmax(-1, keepdim=True), x[..., :1]) * y,
        lambda x, y: F.group_norm(x, 2, y[:4], y[2:]) + F.rms_norm(x, [6], y, 1e-3) + F.one_hot(x.argmax(-1), 6),
        lambda x, y: x.max(1).values * y + x.argmin(1),
        lambda x, y: x.transpose(0, 2).reshape(6, -1).t().unsqueeze(0).expand(2, -1, -1) * y,
        lambda x, y: x.permute(2, 0, 1).flatten(1)[1:, ::2].contiguous() + y[-1],
        lambda x, y: (
            F.pad(x.chunk(2, -1)[0] * x.split(3, -1)[1], (1, 2)) + y * torch.ones_like(y) + x.new_full((6,), 2)
        ),
        lambda x, y: (x * 3).int() + y.detach() * y + x * torch.tensor(0.5, device=x.device) + F.normalize(x, dim=2),
    ],
)
def test_against_pytorch(function):
    assert_matches(dnnc.jit(function), function, randn(3, 4, 6), randn(6))


def test_torch_and_ops_mix_in_one_kernel():
    @dnnc.jit
    def probs(scores, mask, step):
        p = (scores.float() * 0.125 + mask).softmax(-1)
        return dnnc.ops.quantize(p, step, dtype=torch.uint8)

    scores, mask = randn(2, 5, 16, dtype=torch.half), randn(2, 1, 16, dtype=torch.half)
    assert_same(probs(scores, mask, tensor(2**-8)), ((scores.float() * 0.125 + mask).softmax(-1) * 256).round())
    assert len(probs.kernels) == 1


def test_pytorchs_dtypes_and_roundings():
    def function(x):
        return x * 0.3 + 1, x > 0.1, (x * 9).int().sum(), x == 0.1

    x = torch.cat([randn(99), tensor([0.1])]).half()
    torch.testing.assert_close(dnnc.jit(function)(x), function(x), rtol=0, atol=0)


def test_constants_structures_and_aliases():
    @dnnc.jit
    def function(pair, *, scale=1):
        return {"sum": pair[0] + pair[1] * scale, "first": [pair[0]]}

    x, y = tensor([1]), tensor([10])
    assert function((x, x))["sum"].item() == 2
    assert function((x, y))["sum"].item() == 11
    assert function((x, y), scale=2) == {"sum": tensor([21]), "first": [x]}


def test_other_sizes_find_the_same_kernel():
    function, sources = dnnc.jit(lambda x: x.view(x.shape[0], 2, -1).sum(1).relu()), set()
    for rows in (3, 5, 9):
        x = randn(rows, 8)
        torch.testing.assert_close(function(x), x.view(rows, 2, 4).sum(1).relu())
        sources.add(function.kernels[0].source)
    assert len(sources) == 1


def test_a_modules_weights_are_read_at_each_call():
    class Scale(torch.nn.Module):
        def __init__(self, value):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.full([2], value, device=DEVICE))

        @dnnc.jit
        def forward(self, x):
            return x * (self.weight + 1)

    first, second, x = Scale(1.0), Scale(2.0), tensor([1, 2])
    assert (first(x).tolist(), second(x).tolist()) == ([2, 4], [3, 6])
    first(x).sum().backward()
    first.weight.data -= first.weight.grad
    assert first(x).tolist() == [1, 0]


def test_no_grad_inside():
    def function(x):
        with torch.no_grad():
            frozen = x * 2
            square = dnnc.ops.square(x) if x.dtype == torch.float else x.square()
        return x * frozen * square

    assert_matches(dnnc.jit(function), function, randn(4))


def test_out_and_nesting():
    inner, x = dnnc.jit(lambda x: x + 1), tensor([1, 2])
    assert dnnc.jit(lambda x: inner(x) * 2)(x, out=x) is x
    assert x.tolist() == [4, 6]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "use torch.where"),
        (lambda x: x.cumsum(0), "cannot compile aten.cumsum"),
        (lambda x: x.repeat(2), "a count for each"),
        (lambda x: x.scatter(1, x.long(), 0), "one index along dim 1"),
        (lambda x: torch.gru(x[:, None], x[:1, None], [x, x], False, 1, 0, False, False, False), "one step only"),
        (lambda x: x.add_(1), "in place"),
        (lambda x: (x * 2)[0].add_(1), "in place"),
        (lambda x: Rounded.apply(x), "autograd.Function"),
        (lambda x: x.tolist(), "cannot read"),
        (lambda x: x + x.T, "broadcast"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "only true division"),
        (lambda x: dnnc.ops.softmax(x, axis=5), "out of range"),
    ],
)
def test_mistakes_point_at_the_users_line(function, message):
    with pytest.raises(dnnc.Error, match=rf"(?s)test_jit.py:\d+:\d+: .*{message}.*\n.*(lambda x: |x.round)"):
        dnnc.jit(function)(randn(2, 3))


@pytest.mark.parametrize(
    "function", [lambda x: x.max(0).values, lambda x: x.clamp_min(0), lambda x: x.clamp_max(6), F.relu6, torch.relu]
)
def test_gradients_at_ties_and_bounds(function):
    assert_matches(dnnc.jit(function), function, tensor([0, 6, 6, 3]))


def test_gradients_where_a_slope_is_infinite():
    deviation = lambda x: x.std(1)  # noqa: E731
    assert_matches(dnnc.jit(deviation), deviation, tensor([[2, 2], [1, 4]]))
    x, y = tensor([0, 0, 0, 2]).requires_grad_(), tensor([0, -1, 0.5, 3])
    ours, theirs = (f(x, y) for f in (dnnc.jit(torch.xlogy), torch.xlogy))
    torch.testing.assert_close(*((z, torch.autograd.grad(z.sum(), x)) for z in (ours, theirs)))


def test_tensor_exponents_at_zero_and_below():
    assert_matches(dnnc.jit(torch.pow), torch.pow, tensor([0, 0, 3]), tensor([0, 2, 0]))
    assert_same(dnnc.jit(torch.pow)(tensor([-2]), tensor([2, 3])), [4, -8])


def test_integers_stay_exact_and_constants_truncate():
    def function(x):
        return (
            F.pad(x, (1, 0)),
            x.masked_fill(x < 0, 2.7),
            torch.full_like(x, 2.7),
            (x.clamp(max=101)) ** 5,
            x**2 * 999 % -7,
        )

    x = tensor([2**24 + 1, -1], torch.long)
    torch.testing.assert_close(dnnc.jit(function)(x), function(x))


def test_a_module_is_traced_again_when_it_changes():
    class Switch(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if self.training else 1)

    module, x = Switch(3, 3, device=DEVICE), randn(2, 3)
    jitted = dnnc.jit(module)
    for change in (module.eval, lambda: module.load_state_dict(Switch(3, 3, device=DEVICE).state_dict(), assign=True)):
        jitted(x)
        change()
        torch.testing.assert_close(jitted(x), module(x))


def test_contiguous_and_pickling():
    assert dnnc.jit(lambda x: x.contiguous())(randn(3, 4).T).is_contiguous()
    assert pickle.loads(pickle.dumps(dnnc.jit(torch.relu)))(tensor([-1])).item() == 0


def test_inference_mode():
    def function(x, w):
        return (
            F.linear(x, w).softmax(-1).flatten().to(torch.half),
            torch.max(x, w),
            x.contiguous().square() * torch.tensor(2),
        )

    with torch.inference_mode():
        x, w = randn(3, 3), randn(3, 3)
        torch.testing.assert_close(dnnc.jit(function)(x, w), function(x, w))

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, assert_matches, assert_same, randn, tensor

from dnnc import ops

UNARY = [
    *(
        (name, {}, getattr(torch, name))
        for name in ["abs", "exp", "tanh", "sin", "cos", "floor", "ceil", "round", "sign", "erf", "square", "relu"]
    ),
    *((name, {}, getattr(F, name)) for name in ["elu", "mish", "hardsigmoid", "hardswish"]),
    ("clip", {"alpha": -1, "beta": 2}, lambda x: x.clamp(-1, 2)),
    ("gelu_erf", {}, F.gelu),
    ("gelu_tanh", {}, lambda x: F.gelu(x, approximate="tanh")),
    ("linear", {"alpha": 2, "beta": -3}, lambda x: 2 * x - 3),
    ("logistic", {}, torch.sigmoid),
    ("relu", {"alpha": 0.1}, lambda x: F.leaky_relu(x, 0.1)),
    ("soft_relu", {"alpha": 2}, lambda x: F.softplus(x, 2, threshold=100)),
    ("swish", {}, F.silu),
    ("pow", {"alpha": 2, "beta": 3}, lambda x: 2 * x**3),
    ("pow", {"beta": 5}, lambda x: x**5),
]


@pytest.mark.parametrize(("name", "options", "theirs"), UNARY)
def test_against_pytorch(name, options, theirs):
    assert_matches(lambda x: getattr(ops, name)(x, **options), theirs, randn(7, 33) * 3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(ops.log, torch.log), (ops.sqrt, torch.sqrt), (lambda x: ops.pow(x, beta=-1.3), lambda x: x**-1.3)],
)
def test_on_positive_values(ours, theirs):
    assert_matches(ours, theirs, randn(100).exp())


@pytest.mark.parametrize(("name", "options", "theirs"), UNARY)
def test_in_f64(name, options, theirs):
    x = randn(50, dtype=torch.float64) / 3
    torch.testing.assert_close(getattr(ops, name)(x, **options).cpu(), theirs(x.cpu()), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(("name", "options", "_"), [case for case in UNARY if case[0] != "sign"])
def test_nan_stays(name, options, _):
    assert getattr(ops, name)(tensor([NAN]), **options).isnan().all()


def test_infinities_and_subnormals():
    assert_same(ops.relu(tensor([-INF, INF, 1e-42])), tensor([0, INF, 1e-42]))
    assert_same(ops.floor(tensor([-1e-42])), [-1])
    torch.testing.assert_close(ops.log(tensor([1e-42])), tensor([1e-42]).log())


def test_wide_integers_stay_exact():
    x = tensor([2**31 - 1, -(2**31), 2**24 + 1], torch.int32)
    assert_same(ops.relu(x), [2**31 - 1, 0, 2**24 + 1])
    assert_same(ops.abs(x), [2**31 - 1, 2**31 - 1, 2**24 + 1])


def test_detach_stops_the_gradient():
    assert not ops.detach(randn(3).requires_grad_()).requires_grad


def test_gelu_is_accurate_over_all_of_f32():
    x = torch.cat([torch.linspace(-15, 15, 3001), 10.0 ** torch.arange(-30, 39), -(10.0 ** torch.arange(-30, 39))])
    errors = (ops.gelu_erf(tensor(x.tolist())).cpu() - F.gelu(x.double())) / x.abs().clamp(1e-30, None)
    assert errors.abs().max() < 3e-7
    assert_same(ops.gelu_erf(tensor([INF, -20, -1e30])), [INF, 0, 0])

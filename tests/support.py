"""Helpers for the tests. They run on the GPU if there is one, and else in the interpreter."""

from pathlib import Path

import torch

import dnnc
from dnnc.api.reference import errors_against_float64
from dnnc.cli.options import Problem, empty
from dnnc.lowering.target import Target
from dnnc.runtime.devices import default_device
from dnnc.runtime.executable import Executable
from dnnc.tuning import session

DEVICE = default_device()
ROOT = Path(__file__).parents[1]
INF, NAN = float("inf"), float("nan")


def program(parameters, body, results="%y"):
    return f"func @f({parameters}) {{\n  {body}\n  return {results}\n}}\n"


def compiled(parameters, body, results="%y"):
    return dnnc.compile(dnnc.parse(program(parameters, body, results)))


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def inputs_for(function, seed=0, **dims):
    return Problem(Path(), function, dims).random_inputs(DEVICE, seed)


def kernels_for(function, capability, shared_bytes=Target.shared_bytes, **dims):
    """Those that such a GPU would get. Nothing is allocated or run."""
    tensors = [empty(x, torch.device("meta")) for x in Problem(Path(), function, dims).stored_inputs()]
    graph, sizes = function.specialize(tensors, dims)
    target = Target(capability=capability, shared_bytes=shared_bytes)
    return [launch.kernel for launch in Executable(graph).plan(tensors, (), sizes, target, session.chooser).launches]


def check(function, *tensors, **dims):
    """Calls it, on random inputs unless some are given, and compares with float64."""
    tensors = tensors or inputs_for(function, **dims)
    results = function(*tensors)
    errors = errors_against_float64(function, tensors, results)
    assert max(errors) <= 1, (
        f"errors {errors} under {[str(k.config) for k in function.kernels]} in\n{function.function}"
    )
    return results


def assert_same(got, expected):
    """Exactly, with NaN equal to itself."""
    expected = torch.as_tensor(expected, dtype=torch.float64 if got.is_floating_point() else got.dtype).cpu()
    torch.testing.assert_close(got.cpu().to(expected.dtype), expected, rtol=0, atol=0, equal_nan=True)


def assert_matches(ours, theirs, *tensors, rtol=2e-5, atol=2e-6):
    """Compares a function with PyTorch's in float64: the result, and the gradients of the float inputs."""
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in tensors]
    doubles = [x.double().requires_grad_() if x.is_floating_point() else x for x in tensors]
    got, expected = ours(*leaves), theirs(*doubles)
    torch.testing.assert_close(got.double(), expected.double(), rtol=rtol, atol=atol, equal_nan=True)
    if expected.requires_grad:
        cotangent = torch.randn_like(got)
        found = torch.autograd.grad(got, [x for x in leaves if x.requires_grad], cotangent)
        wanted = torch.autograd.grad(expected, [x for x in doubles if x.requires_grad], cotangent.double())
        torch.testing.assert_close([x.double() for x in found], list(wanted), rtol=5 * rtol, atol=5 * atol)

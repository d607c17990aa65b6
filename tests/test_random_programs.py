"""Random programs under random legal configs, against the float64 evaluator. `--programs N` tries more."""

import random

import torch
from random_programs import RandomProgram
from support import check, inputs_for

import dnnc
from dnnc.api.arguments import bind_dims
from dnnc.runtime.evaluator import evaluate


def with_gaps(tensor):
    """The same values, off alignment, and with NaN in between."""
    wide = tensor.new_full([size + 1 for size in tensor.shape], float("nan"))
    return wide[(slice(1, None),) * tensor.dim()].copy_(tensor)


def test_random_program(program_seed, choose):
    rng = random.Random(program_seed)
    generated = RandomProgram(rng, smooth=program_seed % 2 == 0)
    module = dnnc.parse(generated.text)
    assert dnnc.parse(str(module)) == module
    choose(lambda legal: rng.choice(legal[: rng.choice([1, 10, len(legal)])]), with_cuts=True)
    function = dnnc.compile(module)
    tensors = [with_gaps(x) if rng.random() < 0.2 else x for x in inputs_for(function, program_seed, **generated.dims)]
    check(function, *tensors)
    if generated.smooth:
        check_gradients(function, tensors)


def check_gradients(function, tensors):
    leaves, doubles = [x.requires_grad_() for x in tensors], [x.detach().double().requires_grad_() for x in tensors]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    graph, sizes = function.specialize(tensors, bind_dims(function.parameters, tensors))
    pairs = [(a, b) for a, b in zip(results, evaluate(graph, doubles, sizes), strict=True) if b.requires_grad]
    cotangents = [torch.randn_like(ours) for ours, _ in pairs]
    if pairs:
        got = torch.autograd.grad([a for a, _ in pairs], leaves, cotangents)
        expected = torch.autograd.grad(
            [b for _, b in pairs], doubles, [c.double() for c in cotangents], materialize_grads=True
        )
        for a, b in zip(got, expected, strict=True):
            defined = ~b.isnan()  # a norm has no derivative at 0: float64 autograd gives NaN, and dnnc a subgradient
            assert a.isfinite().all(), function.function
            assert (a - b)[defined].norm() <= 1e-3 * b[defined].norm() + 1e-4, function.function

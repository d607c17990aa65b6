import torch
from support import compiled, randn

from dnnc.passes.differentiate import Derivative
from dnnc.passes.expand import expand


def handed_over(parameters, body):
    """The names of what the backward pass reads of the forward one's."""
    derivative = Derivative(expand(compiled(parameters, body).function, {}), [0])
    nodes = [*derivative.forward.inputs, *(output.node for output in derivative.forward.outputs)]
    return {nodes[at].name for at in derivative.saved}


def test_a_saved_value_is_read_only_if_it_is_needed():
    body = "%a = add(%x, 1) %s = save(%a) %b = sin(%s) %t = save(%b) %y = mul(%t, 2)"
    assert handed_over("%x: f32[4]", body) == {"s"}


def test_a_relu_between_saved_values_needs_only_its_result():
    body = "%a = add(%x, 1) %s = save(%a) %wide = reorder(%s) : f32 %b = relu(%wide) : bf16 %t = save(%b) %y = sin(%t)"
    assert handed_over("%x: bf16[4]", body) == {"t"}


def test_its_gradient_is_rounded_to_its_dtype():
    function = compiled("%x: f32[64], %w: f32[64]", "%h = reorder(%x) : bf16 %s = save(%h) %y = mul(%s, %w) : f32")
    x, w = randn(64).requires_grad_(), randn(64)
    assert torch.equal(torch.autograd.grad(function(x, w).sum(), x)[0], w.bfloat16().float())

"""The fusions that oneDNN's graph API has patterns for."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compiled, inputs_for


def assert_one_kernel(function, theirs, **dims):
    """A convolution may first pack its factors."""
    tensors = inputs_for(function, **dims)
    got, expected = check(function, *tensors), theirs(*(x.double() for x in tensors))
    for ours, exact in zip(*((x,) if isinstance(x, torch.Tensor) else x for x in (got, expected)), strict=True):
        rtol, atol = (torch.finfo(ours.dtype).eps, 4e-3) if ours.is_floating_point() else (0, 1)
        torch.testing.assert_close(ours.double(), exact, rtol=rtol, atol=atol)
    assert len([kernel for kernel in function.kernels if not kernel.name.endswith("_pack")]) == 1


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(("kernel", "groups"), [(1, 1), (3, 1), (3, 16)])
def test_convolution_with_bias_residual_and_activation(layout, kernel, groups):
    function = compiled(
        f"%x: f16[N, 16, 6, 6]{{{layout}}}, %w: f16[16, {16 // groups}, {kernel}, {kernel}], %bias: f16[16, 1, 1], "
        f"%skip: f16[N, 16, 6, 6]{{{layout}}}",
        f"%y = conv(%x, %w, padding = {kernel // 2}, groups = {groups}) |> add(%bias) |> add(%skip) |> swish()",
    )
    assert_one_kernel(
        function, lambda x, w, bias, skip: F.silu(F.conv2d(x, w, None, 1, kernel // 2, 1, groups) + bias + skip), N=2
    )


def test_both_products_of_a_gated_mlp():
    function = compiled(
        "%x: bf16[N, 32], %w_gate: bf16[32, 96], %w_up: bf16[32, 96]",
        "%gate = matmul(%x, %w_gate) |> swish() : f32  %y = matmul(%x, %w_up) |> mul(%gate)",
    )
    assert_one_kernel(function, lambda x, w_gate, w_up: F.silu(x @ w_gate) * (x @ w_up), N=20)


@pytest.mark.parametrize("width", [64, 4096])
def test_residual_norm_and_quantization_of_each_token(width):
    function = compiled(
        f"%x: bf16[N, {width}], %skip: bf16[N, {width}], %gain: bf16[{width}]",
        """%sum = add(%x, %skip)
        %normal = rms_norm(%sum, scale = %gain) : f32
        %step = abs(%normal) |> reduce(kind = max, axes = [1]) |> div(448)
        %codes = quantize(%normal, %step) : f8_e4m3""",
        "%codes, %step, %sum",
    )

    def theirs(x, skip, gain):
        normal = F.rms_norm(total := (x + skip).bfloat16().double(), [width], gain, 1e-5)
        step = normal.abs().amax(1, keepdim=True) / 448
        return normal / step, step, total

    assert_one_kernel(function, theirs, N=5)


@pytest.mark.parametrize(
    ("statement", "compute"),
    [
        ("add(%a, %b) |> relu()", lambda a, b: (a + b).relu()),
        ("matmul(%a, %b) |> gelu_erf()", lambda a, b: F.gelu(a @ b)),
        ("conv(%a, %b, padding = 4)", lambda a, b: F.conv2d(a, b, padding=4)),
        ("add(%a, %b) |> pool(kind = max, kernel = 2, stride = 2)", lambda a, b: F.max_pool2d(a + b, 2)),
        ("mul(%a, %b) |> softmax(axis = 3) |> mul(8)", lambda a, b: (a * b).softmax(3) * 8),
    ],
)
def test_dequantize_compute_quantize(statement, compute):
    function = compiled(
        "%x: u8[2, 2, 8, 8], %w: s8[2, 2, 8, 8]",
        f"%a = dequantize(%x, 0.02, 120) %b = dequantize(%w, 0.01) %y = {statement} |> quantize(0.1, 60) : u8",
    )
    assert_one_kernel(function, lambda x, w: (compute((x - 120) * 0.02, w * 0.01) / 0.1 + 60).clamp(0, 255))

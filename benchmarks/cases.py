"""The streaming cases: each as a dnnc program, and as PyTorch code that gives the same result in the same types."""

from collections.abc import Callable
from dataclasses import dataclass

import cudnn_lrn
import torch
import torch.nn.functional as F

import dnnc
from dnnc.runtime.checking import random_values

LRN = {"size": 5, "alpha": 1e-4, "beta": 0.75, "k": 2.0}
LRN_TEXT = ", ".join(f"{name} = {value}" for name, value in LRN.items())
CHANNELS_LAST = torch.channels_last


@dataclass(frozen=True)
class Case:
    name: str
    parameters: str
    body: str
    pytorch: Callable[..., torch.Tensor]
    cudnn: Callable[..., torch.Tensor] | None = None
    prepare: Callable[..., tuple[torch.Tensor, ...]] = lambda *tensors: tensors

    def module(self):
        return dnnc.parse(f"func @case({self.parameters}) {{\n  {self.body}\n  return %y\n}}")

    def inputs(self, seed=0):
        generator, tensors = torch.Generator("cuda").manual_seed(seed), []
        for parameter in self.module().entry.parameters:
            declared = parameter.type
            order = declared.layout.order if declared.layout else range(len(declared.dims))
            tensor = torch.empty_permuted(declared.dims, list(order), dtype=declared.dtype.storage, device="cuda")
            tensors.append(tensor.copy_(random_values(declared.dtype, declared.dims, generator)))
        return self.prepare(*tensors)


def softmax(dtype, shape, axis=-1, op="softmax"):
    name = f"{op} {dtype} {'x'.join(map(str, shape))}{'' if axis == -1 else f', axis {axis}'}"
    return Case(name, f"%x: {dtype}{shape}", f"%y = {op}(%x, axis = {axis})", lambda x: getattr(x, op)(axis))


def torch_lrn(x):
    return F.local_response_norm(x, **LRN)


def torch_lrn_backward(x, dy):
    """Written out, as dnnc's is: autograd would also read what the forward pass saved."""

    def window_sum(values):
        padded = F.pad(values, (0, 0, 0, 0, 2, 2))
        return sum(padded[:, start : start + x.shape[1]] for start in range(LRN["size"]))

    scale, beta = LRN["alpha"] / LRN["size"], LRN["beta"]
    base = LRN["k"] + scale * window_sum(x * x)
    return dy * base**-beta - 2 * scale * beta * x * window_sum(dy * x * base ** (-beta - 1))


def lrn(dtype, shape, layout, backward=False):
    name = f"lrn{' backward' * backward} {dtype} {'x'.join(map(str, shape))} {layout}"
    tensor = f"{dtype}{shape}{{{layout}}}"

    def spread(x, *others):
        return x * 20, *others

    if backward:
        body = f"%y = lrn_backward(%x, %dy, {LRN_TEXT})"
        return Case(name, f"%x: {tensor}, %dy: {tensor}", body, torch_lrn_backward, cudnn_lrn.Backward(**LRN), spread)
    return Case(name, f"%x: {tensor}", f"%y = lrn(%x, {LRN_TEXT})", torch_lrn, cudnn_lrn.Forward(**LRN), spread)


def reduction(name, tensor, arguments, pytorch):
    return Case(name, f"%x: {tensor}", f"%y = reduce(%x, {arguments}, keep_dims = false)", pytorch)


def to_blocked(x):
    n, c, h, w = x.shape
    return x.view(n, c // 16, 16, h, w).permute(0, 1, 3, 4, 2).to(torch.bfloat16, memory_format=torch.contiguous_format)


def quantize(x, step, low, high, dtype, **layout):
    return (x / step).round().clamp(low, high).to(dtype, **layout)


CASES = [
    softmax("f16", [65536, 1024]),
    softmax("f16", [1048576, 49]),
    softmax("bf16", [4096, 50257], op="log_softmax"),
    softmax("bf16", [2048, 131072]),
    softmax("f32", [8, 4194304]),
    softmax("f16", [16, 21, 512, 512], axis=1),
    Case(
        "scale, mask, softmax, quantize f16 to u8 64x12x384x384",
        "%x: f16[64, 12, 384, 384], %mask: f16[64, 1, 1, 384], %step: f32[]",
        "%z = mul(%x, 0.125) |> add(%mask) : f32  %y = softmax(%z, axis = -1) |> quantize(%step) : u8",
        lambda x, mask, step: quantize((x.float() * 0.125 + mask).softmax(-1), step, 0, 255, torch.uint8),
        prepare=lambda x, mask, step: (x, mask, step.fill_(1e-4)),
    ),
    Case(
        "softmax backward f16 65536x1024",
        "%p: f16[65536, 1024], %dp: f16[65536, 1024]",
        "%y = softmax_backward(%p, %dp, axis = -1)",
        lambda p, dp: torch.ops.aten._softmax_backward_data(dp, p, -1, p.dtype),
        prepare=lambda x, dp: (x.softmax(-1), dp),
    ),
    lrn("f32", [256, 96, 55, 55], "nchw"),
    lrn("f16", [256, 96, 55, 55], "nchw"),
    lrn("f16", [128, 192, 56, 56], "nhwc"),
    lrn("f32", [256, 96, 55, 55], "nchw", backward=True),
    lrn("f16", [256, 96, 55, 55], "nchw", backward=True),
    lrn("f16", [128, 192, 56, 56], "nhwc", backward=True),
    reduction("sum f16 8192x16384, all", "f16[8192, 16384]", "kind = sum, axes = [0, 1]", lambda x: x.sum()),
    reduction("sum f16 131072x1000, axis 0", "f16[131072, 1000]", "kind = sum, axes = [0]", lambda x: x.sum(0)),
    reduction(
        "mean f16 256x2048x14x14, hw", "f16[256, 2048, 14, 14]", "kind = mean, axes = [2, 3]", lambda x: x.mean((2, 3))
    ),
    reduction(
        "max s8 256x256x56x56, nhw", "s8[256, 256, 56, 56]", "kind = max, axes = [0, 2, 3]", lambda x: x.amax((0, 2, 3))
    ),
    reduction(
        "3-norm f32 16777216x5, axis 1",
        "f32[16777216, 5]",
        "kind = norm_lp_sum, p = 3, axes = [1]",
        lambda x: torch.linalg.vector_norm(x, 3, 1),
    ),
    Case(
        "reorder f32 nchw to s8 nhwc, per channel, 128x256x56x56",
        "%x: f32[128, 256, 56, 56], %step: f32[1, 256, 1, 1]",
        "%y = quantize(%x, %step) : s8{nhwc}",
        lambda x, step: quantize(x, step, -128, 127, torch.int8, memory_format=CHANNELS_LAST),
        prepare=lambda x, step: (x, step.abs() / 64 + 0.01),
    ),
    Case(
        "reorder u8 nhwc to f16 nchw, zero point and scale, 512x3x224x224",
        "%x: u8[512, 3, 224, 224]{nhwc}, %scale: f32[], %zero: s32[]",
        "%y = dequantize(%x, %scale, %zero) : f16{nchw}",
        lambda x, scale, zero: ((x.int() - zero) * scale).to(torch.half, memory_format=torch.contiguous_format),
    ),
    Case(
        "reorder f32 nchw to bf16 nChw16c, 128x256x56x56",
        "%x: f32[128, 256, 56, 56]",
        "%y = reorder(%x) : bf16{nChw16c}",
        to_blocked,
    ),
    Case("transpose f16 8191x8193", "%x: f16[8191, 8193]", "%y = reorder(%x) : {ba}", lambda x: x.t().contiguous().t()),
]

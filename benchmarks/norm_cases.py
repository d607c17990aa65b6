"""Norms of real networks, each over 100 MB: a name, its inputs, and dnnc's and PyTorch's function of them."""

import torch
import torch.nn.functional as F

from dnnc import ops

EPS = 1e-5


def inputs(shape, width, dtype, count=2, layout=torch.contiguous_format):
    """`x`, then a scale and perhaps a shift."""

    def make():
        x = torch.randn(shape, dtype=dtype, device="cuda").contiguous(memory_format=layout)
        return x, *(torch.randn(width, dtype=dtype, device="cuda") for _ in range(count))

    return make


def layer_norm(name, shape, dtype):
    return (
        name,
        inputs(shape, shape[-1], dtype),
        lambda x, scale, shift: ops.layer_norm(x, scale, shift, eps=EPS)[0],
        lambda x, scale, shift: F.layer_norm(x, shape[-1:], scale, shift, EPS),
    )


def rms_norm(name, shape, dtype):
    return (
        name,
        inputs(shape, shape[-1], dtype, count=1),
        lambda x, scale: ops.rms_norm(x, scale, eps=EPS),
        lambda x, scale: F.rms_norm(x, shape[-1:], scale, EPS),
    )


def batch_norm(name, shape, dtype, layout):
    """With f32 parameters, as under autocast. PyTorch gives cuDNN no others."""

    def make():
        x, *parameters = inputs(shape, shape[1], dtype, layout=layout)()
        return x, *(parameter.float() for parameter in parameters)

    return (
        name,
        make,
        lambda x, scale, shift: ops.batch_norm(x, scale, shift, eps=EPS)[0],
        lambda x, scale, shift: F.batch_norm(x, None, None, scale, shift, training=True, eps=EPS),
    )


def group_norm(name, shape, dtype, layout):
    return (
        name,
        inputs(shape, shape[1], dtype, layout=layout),
        lambda x, scale, shift: ops.group_norm(x, 32, scale, shift, eps=EPS)[0],
        lambda x, scale, shift: F.group_norm(x, 32, scale, shift, EPS),
    )


NCHW, NHWC = torch.contiguous_format, torch.channels_last
CASES = [
    layer_norm("layer_norm f16 128x512x1024 (BERT-large)", (128, 512, 1024), torch.half),
    rms_norm("rms_norm bf16 4x4096x4096 (Llama 3 8B)", (4, 4096, 4096), torch.bfloat16),
    batch_norm("batch_norm f16 128x256x56x56 nhwc (ResNet-50)", (128, 256, 56, 56), torch.half, NHWC),
    batch_norm("batch_norm f32 128x512x28x28 nchw (ResNet-50)", (128, 512, 28, 28), torch.float, NCHW),
    group_norm("group_norm f16 48x320x64x64 nhwc (Stable Diffusion)", (48, 320, 64, 64), torch.half, NHWC),
    group_norm("group_norm bf16 8x512x128x128 nchw (its decoder)", (8, 512, 128, 128), torch.bfloat16, NCHW),
]

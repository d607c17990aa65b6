"""Pooling, resampling and depthwise convolution in real networks: a name, the inputs, dnnc's way and PyTorch's."""

from functools import partial

import torch
import torch.nn.functional as F

from dnnc import ops

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def case(title, dtype, layout, shapes, ours, theirs):
    def make():
        tensors = (torch.randn(shape, dtype=DTYPES[dtype], device="cuda") for shape in shapes)
        return tuple(x.contiguous(memory_format=LAYOUTS[layout]) for x in tensors)

    return f"{title} {dtype} {'x'.join(map(str, shapes[0]))} {layout}", make, ours, theirs


def pool(network, kind, size, stride, padding, dtype, layout, shape):
    own, pytorch = ("max", F.max_pool2d) if kind == "max" else ("avg_include_padding", F.avg_pool2d)
    ours = partial(ops.pool, kind=own, kernel=[size, size], stride=[stride], padding=[padding])
    theirs = partial(pytorch, kernel_size=size, stride=stride, padding=padding)
    return case(f"{network}: {kind} pool {size}x{size}/{stride}", dtype, layout, [shape], ours, theirs)


def upsample(network, kind, dtype, layout, shape):
    size = [2 * extent for extent in shape[2:]]
    ours = partial(ops.resample, size=size, kind=kind)
    theirs = partial(F.interpolate, size=size, mode="bilinear" if kind == "linear" else kind)
    return case(f"{network}: {kind} upsampling x2", dtype, layout, [shape], ours, theirs)


def depthwise(network, size, stride, dtype, layout, shape):
    settings = {"stride": [stride] * 2, "padding": [size // 2] * 2, "groups": shape[1]}
    ours, theirs = partial(ops.conv, **settings), partial(F.conv2d, **settings)
    shapes = [shape, [shape[1], 1, size, size]]
    return case(f"{network}: depthwise {size}x{size}/{stride}", dtype, layout, shapes, ours, theirs)


CASES = [
    pool("ResNet-50", "max", 3, 2, 1, "f16", "nhwc", [128, 64, 112, 112]),
    pool("DenseNet-121", "avg", 2, 2, 0, "f32", "nchw", [128, 128, 56, 56]),
    pool("Inception-v3", "avg", 3, 1, 1, "f16", "nchw", [128, 288, 35, 35]),
    upsample("U-Net", "linear", "f16", "nchw", [32, 128, 64, 64]),
    upsample("FPN", "nearest", "bf16", "nhwc", [16, 256, 50, 84]),
    depthwise("MobileNetV2", 3, 1, "f16", "nhwc", [128, 144, 56, 56]),
    depthwise("MobileNetV2", 3, 2, "f16", "nchw", [64, 96, 112, 112]),
    depthwise("EfficientNet-B0", 5, 2, "f32", "nchw", [128, 144, 56, 56]),
    depthwise("ConvNeXt-T", 7, 1, "bf16", "nhwc", [128, 96, 56, 56]),
]

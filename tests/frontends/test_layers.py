"""PyTorch's layers under `dnnc.jit`."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, INF, NAN, assert_matches, assert_same, randn, tensor
from torch import nn

import dnnc

attend = F.scaled_dot_product_attention


def assert_jits(function, *tensors):
    assert_matches(dnnc.jit(function), function, *tensors, atol=1e-5)


def assert_jits_as_on_the_cpu(function, *tensors):
    """On a GPU, PyTorch 2.11 fails in some of these gradients."""
    assert_matches(dnnc.jit(function), lambda *xs: function(*(x.cpu() for x in xs)).to(DEVICE), *tensors, atol=1e-5)


def integers(bound, *shape):
    return torch.randint(bound, shape, device=DEVICE)


@pytest.mark.parametrize(
    ("function", "x", "w", "outputs"),
    [
        (partial(F.conv1d, stride=2, padding=2, dilation=2), (3, 9), (4, 3, 3), 4),
        (partial(F.conv2d, stride=(2, 1), padding=(1, 0), groups=2), (2, 4, 6, 5), (6, 2, 3, 2), 6),
        (partial(F.conv2d, padding="same", groups=3), (2, 3, 5, 5), (3, 1, 3, 3), 3),
        (partial(F.conv3d, padding=1), (1, 2, 3, 2, 4), (3, 2, 2, 3, 1), 3),
        (partial(F.conv_transpose1d, stride=3, output_padding=2), (2, 3, 4), (3, 2, 2), 2),
        (
            partial(F.conv_transpose2d, stride=2, padding=1, output_padding=(1, 0), groups=2),
            (2, 4, 3, 3),
            (4, 3, 3, 3),
            6,
        ),
        (partial(F.conv_transpose3d, dilation=2), (2, 2, 2, 3), (2, 1, 2, 1, 2), 1),
    ],
)
def test_convolutions(function, x, w, outputs):
    assert_jits(function, randn(*x), randn(*w), randn(outputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool1d(x[0], 3, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x.round(), (2, 3), 2, (1, 0), (2, 1), ceil_mode=True),
        lambda x: F.max_pool3d(x, 2),
        lambda x: F.avg_pool1d(x[0, 0], 3, 2, 1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 4, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool3d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
        lambda x: F.adaptive_avg_pool1d(x[0], 3),
        lambda x: F.adaptive_avg_pool2d(x.to(memory_format=torch.channels_last), 1),
        lambda x: F.adaptive_avg_pool3d(x, (None, 9, 4)),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, (3, 13)),
        lambda x: F.interpolate(x[0], scale_factor=1.7, mode="nearest-exact"),
        lambda x: F.interpolate(x[None], (2, 10, 5), mode="nearest-exact"),
        lambda x: F.interpolate(x[0], scale_factor=1.5, mode="linear"),
        lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear", recompute_scale_factor=True),
        lambda x: F.interpolate(x[None], (5, 4, 8), mode="trilinear"),
        lambda x: F.interpolate(x[:1, :1], (4, 9), mode="bicubic"),
        lambda x: F.interpolate(x, (2, 4), mode="area"),
        lambda x: F.channel_shuffle(x, 2) + F.pixel_shuffle(x, 2).view(x.shape),
        lambda x: torch.cat([x, x[..., :0], x.new_zeros(0), (x > 0)[..., :3]], -1),
        lambda x: F.layer_norm(x, [7, 8], x[0, 0], x[1, 1]) + F.layer_norm(x, [8], eps=0.5),
        lambda x: F.rms_norm(x, [7, 8], x[0, 0]) + F.group_norm(x, 2, x[0, :, 0, 0]),
        lambda x: F.batch_norm(x, None, None, x[0, :, 0, 0], training=True) + F.instance_norm(x, bias=x[1, :, 0, 0]),
    ],
)
def test_images(function):
    assert_jits_as_on_the_cpu(function, randn(2, 4, 7, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.gather(2, i[:, :2, None].expand(-1, -1, 3)),
        lambda x, i: x.take_along_dim(i[:, None], 2) + x[0, 0, 0].gather(0, i[0, 0] * 0),
        lambda x, i: x.index_select(-2, i[0]) + x.index_select(0, i[0, 0] % 3)[:, :1],
        lambda x, i: x[:, -1 - i].sum(-1) + x[i % 3, :, i - 4].sum(-1),
        lambda x, i: x[:, i, i[0] - 9] + x[i[0] % 3, i][None, ..., 0],
        lambda x, i: F.embedding(i, x[0]) + F.embedding(i, x[1], padding_idx=2),
        lambda x, i: F.cross_entropy(x[..., 0], i[:, 0]) + F.nll_loss(x[0, 0], i[0, 0]),
        lambda x, i: F.cross_entropy(x, i, x[0, :, 0].detach().abs(), ignore_index=1),
        lambda x, i: F.cross_entropy(x, i, reduction="none") + F.nll_loss(x, i, reduction="sum", ignore_index=0),
        lambda x, i: F.cross_entropy(x, i, label_smoothing=0.1, ignore_index=3) + F.cross_entropy(x, x.softmax(1)),
    ],
)
def test_lookups(function):
    assert_jits_as_on_the_cpu(function, randn(3, 4, 10), integers(4, 3, 10))


def test_a_loss_is_summed_in_f32_and_ignores_what_it_is_told_to():
    loss = dnnc.jit(F.nll_loss)
    assert_same(loss(tensor([[-30000, 0]] * 3 + [[NAN, -INF]], torch.half), tensor([0, 0, 0, -100], torch.long)), 30000)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True),
        lambda q, k, v: attend(q, k[:, :1], v[:1, :1], q[0, 0, :, :7], scale=0.3),
        lambda q, k, v: attend(q, k, v, (q[:, :1, :, :7] > 0) & (q[:, :1, :, :1] > 0), enable_gqa=True),
        lambda q, k, v: attend(q[0, 0], k[0, 0], v[0, 0]) + attend(q[:, 0], k[:, 0], v[:, 0]),
        lambda q, k, v: attend(q.unflatten(1, (2, 2)), k[:, :, None], v[:, :, None], k[:, :1, None, None, :, 0]),
    ],
)
def test_attention(function):
    assert_jits(function, randn(2, 4, 5, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 4))


def small_network():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.InstanceNorm2d(4, affine=True, track_running_stats=True), nn.Upsample(scale_factor=2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("make", "shape"),
    [(small_network, (2, 3, 6, 6)), (lambda: nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), (2, 5, 16))],
)
def test_models(make, shape, mode):
    model, x = make().to(DEVICE), randn(*shape)
    model(x * 2 + 1)  # moves the running statistics
    exact = copy.deepcopy(model.eval()).double()
    with mode():
        assert_matches(dnnc.jit(model), exact, x)


def test_a_convolution_and_what_follows_are_one_kernel_in_pytorchs_layout():
    layers = nn.Sequential(*small_network()[:3]).to(DEVICE).eval()
    x, jitted = randn(2, 3, 5, 5).to(memory_format=torch.channels_last), dnnc.jit(layers)
    with torch.no_grad():
        assert jitted(x).is_contiguous(memory_format=torch.channels_last)
    assert len(jitted.kernels) == 1
    assert dnnc.jit(lambda x: layers(x).contiguous())(x).is_contiguous()


def test_export_reaches_whole_ops():
    class Jitted(nn.Sequential):
        @dnnc.jit
        def forward(self, x):
            return super().forward(x)

    model, x = Jitted(*small_network()).to(DEVICE).eval(), randn(2, 3, 6, 6)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_autocast_reaches_whole_ops():
    def function(x):
        return attend(x, x, x), F.layer_norm(F.conv2d(x, x), [1])

    x = randn(2, 2, 4, 8)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(dnnc.jit(function)(x), function(x), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (nn.BatchNorm2d(2, device=DEVICE), "needs eval"),
        (nn.InstanceNorm2d(2, track_running_stats=True, device=DEVICE), "needs eval"),
        (lambda x: F.interpolate(x, 9, mode="bilinear", align_corners=True), "align_corners"),
        (lambda x: F.interpolate(x, scale_factor=1.3, mode="bilinear"), "whole sizes"),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), "cannot compile aten.max_pool2d_with_indices"),
        (lambda x: F.avg_pool2d(x, 7), "too small"),
        (lambda x: x[x > 0], "index"),
        (lambda x: F.conv2d(x, x[:, :1]), "channels"),
        (lambda x: F.embedding(x.long(), x[0, 0], sparse=True), "sparse"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(dnnc.Error, match=message):
        dnnc.jit(function)(randn(2, 2, 4, 4))

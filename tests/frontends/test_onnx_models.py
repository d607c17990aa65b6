"""Narrow models, exported from PyTorch, against onnxruntime."""

import runpy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from frontends.onnx_support import assert_like_onnxruntime
from support import ROOT
from torch import nn

nets = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/onnx_models.py"))


class Encoder(nn.Module):
    """Its shapes come from `Shape` nodes, and its heads are merged with the batch."""

    def __init__(self):
        super().__init__()
        self.places, self.qkv, self.norm = nn.Parameter(torch.randn(9, 8)), nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, x):
        batch, time, _ = x.shape
        x = x + self.places[:time]
        q, k, v = (
            y.view(batch, time, 2, 4).transpose(1, 2).reshape(batch * 2, time, 4) for y in self.qkv(x).chunk(3, -1)
        )
        is_ahead = torch.arange(time)[None] > torch.arange(time)[:, None]
        scores = (q @ k.transpose(1, 2) / time**0.5).masked_fill(is_ahead.expand(batch * 2, -1, -1), -torch.inf)
        y = self.norm(x + (scores.softmax(-1) @ v).view(batch, 2, time, 4).transpose(1, 2).flatten(2))
        return F.gelu(y[:, -1] + y[:, 1:].mean(1) + y[:, :4].cumsum(1)[:, -1])


class UNet(nn.Module):
    """Its images' sizes go through formulas."""

    def __init__(self):
        super().__init__()
        self.down, self.up, self.last = nn.Conv2d(2, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 2, 2), nn.Conv2d(8, 2, 3)

    def forward(self, x):
        y = self.down(x).relu()
        coarse = F.interpolate(
            F.max_pool2d(y, 2, ceil_mode=True), size=x.shape[2:], mode="bilinear", align_corners=True
        )
        z = self.last(torch.cat([x, self.up(y), coarse], 1))
        z = F.interpolate(z, scale_factor=2.0)
        return z.view(z.shape[0], 2, z.shape[2] * z.shape[3]).softmax(-1)


class Decoder(nn.Module):
    """A step with a cache of keys and values, and rotary positions."""

    def __init__(self):
        super().__init__()
        self.embedding, self.qkv = nn.Embedding(20, 8), nn.Linear(8, 24)

    def forward(self, words, cache):
        (batch, time), past = words.shape, cache.shape[3]
        places = torch.arange(past, past + time).float()[:, None]
        q, k, v = self.qkv(self.embedding(words)).view(batch, time, 3, 2, 4).permute(2, 0, 3, 1, 4)
        q, k = (x * places.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * places.sin() for x in (q, k))
        cache = torch.cat([cache, torch.stack([k, v])], 3)
        y = F.scaled_dot_product_attention(q, cache[0], cache[1], torch.arange(past + time) <= places)
        return y.transpose(1, 2).flatten(2)[:, -1] @ self.embedding.weight.T, cache


def words(*shape):
    return torch.randint(20, shape)


MODELS = {
    "alexnet": (lambda: nets.alexnet(2, 5), {0: "batch"}, lambda: [nets.images(2, 67)]),
    "resnet18": (lambda: nets.resnet18(2, 5), {0: "batch"}, lambda: [nets.images(2, 32), nets.images(1, 32)]),
    "tagger": (lambda: nets.Tagger(20, 8, 5), {0: "batch", 1: "time"}, lambda: [words(2, 5), words(3, 2)]),
    "encoder": (Encoder, {0: "batch", 1: "time"}, lambda: [torch.randn(3, 5, 8), torch.randn(1, 3, 8)]),
    "unet": (UNet, {0: "batch", 2: "height", 3: "width"}, lambda: [torch.randn(2, 2, 8, 12), torch.randn(1, 2, 6, 10)]),
}


@pytest.mark.parametrize(
    ("name", "exporter"), [*((name, "torchscript") for name in MODELS), ("resnet18", "dynamo"), ("encoder", "dynamo")]
)
def test_an_export(name, exporter, tmp_path):
    make, dims, draw = MODELS[name]
    inputs = draw()
    path = nets.export(make(), inputs[0], tmp_path / "model.onnx", dims, nets.EXPORTERS[exporter])
    function = assert_like_onnxruntime(path, *(x.numpy() for x in inputs))
    assert function.function.dim_names == list(dims.values())


@pytest.mark.filterwarnings("ignore")
def test_a_decoder_from_an_empty_cache_on(tmp_path):
    steps = [[words(2, time), torch.randn(2, 2, 2, past, 4)] for time, past in ((3, 5), (4, 0), (1, 4))]
    dims, path = {"words": {0: "batch", 1: "time"}, "cache": {1: "batch", 3: "past"}}, tmp_path / "model.onnx"
    torch.onnx.export(Decoder(), tuple(steps[0]), path, input_names=list(dims), dynamic_axes=dims, dynamo=False)
    assert_like_onnxruntime(path, *([x.numpy() for x in step] for step in steps))

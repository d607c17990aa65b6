import pytest
import torch
from support import INF, NAN, assert_same

import dnnc
from dnnc.ir.dtypes import F8_E4M3, F8_E5M2
from dnnc.lowering.target import Target
from dnnc.runtime import executable
from dnnc.runtime.evaluator import round_to


@pytest.mark.parametrize("dtype", [F8_E4M3, F8_E5M2], ids=str)
def test_fp8_without_the_hardware(dtype, monkeypatch):
    monkeypatch.setattr(executable, "target_of", lambda device: Target(capability=80))
    codes = torch.arange(256, dtype=torch.uint8).view(dtype.storage)
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.half).float()
    values = torch.cat([halves, halves * (1 + 2**-23), halves / 1024, torch.tensor([3e38, -INF, NAN])])
    with dnnc.interpret():
        assert_same(dnnc.ops.reorder(codes, dtype="f32"), codes.float())
        assert_same(dnnc.ops.reorder(values, dtype=dtype.name), round_to(values, dtype))
    assert "encode_f8" in dnnc.ops.reorder.kernels[0].source

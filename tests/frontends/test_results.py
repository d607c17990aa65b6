import subprocess
import sys

import pytest
import torch

from dnnc.frontends.results import expected_results

aten = torch.ops.aten


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten.add.Tensor, (meta(300, 1, 7, dtype=torch.half), meta(5, 7))),
        (aten.mul.Tensor, (meta(9, 40, 6).permute(2, 0, 1), 2.5)),
        (aten.div.Tensor, (meta(4, 0, dtype=torch.int8), meta(1, dtype=torch.int32))),
        (aten.relu.default, (meta(8, 60)[:, ::2],)),
        (aten.gt.Scalar, (meta(1, 6).expand(50, 6), 0)),
        (aten.sum.dim_IntList, (meta(70, 3, 70, dtype=torch.int8), [1], True)),
        (aten.max.dim, (meta(70, 30), 0)),
        (aten._softmax.default, (meta(70, 30, dtype=torch.half), 1, False)),
        (aten.addmm.default, (meta(11), meta(500, 30), meta(30, 11))),
        (aten.cat.default, ([meta(5, 30), meta(5, 400), meta(5, 5)], -1)),
        (aten.cat.default, ([meta(5, 30), meta(0), meta(7, 30)],)),
        (aten.cat.default, ([meta(5, 30), meta(0), meta(5, 7)], 1)),
        (aten.mul.Tensor, (meta(1, 3, 1, 1).expand(2, 3, 4, 5), meta(2, 4, 5, 3).permute(0, 3, 1, 2))),
        (aten.cat.default, ([meta(2, 4, 5, n).permute(0, 3, 1, 2) for n in (1, 3)], 1)),
        (aten.abs.default, (meta(*range(2, 11)),)),
    ],
)
def test_miniatures_agree_with_pytorch(op, args):
    def described(results):
        leaves = torch.utils._pytree.tree_leaves(results)
        return [
            (x.dtype, x.shape, x.numel() and [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1])
            for x in leaves
        ]

    assert described(expected_results(op, args, {})) == described(op(*args))


@pytest.mark.filterwarnings("error")
def test_a_miniature_does_not_run_out_of_degrees_of_freedom():
    assert expected_results(aten.var.correction, (meta(100),), {"correction": 2}).shape == ()


def test_a_first_call_does_not_import_dynamo():
    code = """import sys, torch, dnnc
with dnnc.interpret():
    dnnc.jit(lambda x: (x * 2).softmax(0).sum())(torch.ones(3))
    dnnc.nn.GRU(2, 2, 2)(torch.ones(2, 1, 2))
sys.exit("sympy" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

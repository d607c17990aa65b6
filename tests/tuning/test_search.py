from dataclasses import replace

import pytest
import torch
from support import check, compiled, tensor

import dnnc
from dnnc.tuning import search


@pytest.mark.gpu
def test_winners_are_stored_and_used():
    function = compiled("%x: f16[B, 300]", "%y = softmax(%x, axis = 1)")
    check(function, B=20000)
    with dnnc.tune(budget=60) as outcomes:
        check(function, B=20000)
    (found,) = outcomes
    assert found.after <= found.before
    assert len(found.timings) > 8
    again = compiled("%x: f16[B, 300]", "%y = softmax(%x, axis = 1)")
    with dnnc.tune() as outcomes:
        check(again, B=30000)
    assert (outcomes, again.kernels[0].config) == ([], found.config)


@pytest.mark.gpu
def test_tuning_leaves_live_data_alone():
    old = tensor([1, 1])
    with dnnc.tune() as outcomes:
        dnnc.ops.accumulate(tensor([2, 2]), old, out=old)
    assert (old.tolist(), len(outcomes)) == ([3, 3], 1)


@pytest.mark.gpu
def test_a_candidate_that_skips_writes_is_rejected(monkeypatch):
    lower = search.lower

    def cheating(region, config):
        launches = lower(region, config)
        return [replace(x, nest=replace(x.nest, blocks=1)) for x in launches] if config.warps == 8 else launches

    monkeypatch.setattr(search, "lower", cheating)
    with dnnc.tune() as outcomes:
        check(compiled("%x: f32[1000000]", "%y = abs(%x)"))
    assert {config.warps for config in outcomes[0].timings} == {4, 16}


@pytest.mark.gpu
def test_a_recurrence_keeps_its_right_candidates():
    layer, x = dnnc.nn.LSTM(8, 128, device="cuda", dtype=torch.half), torch.randn(40, 2, 8, device="cuda").half()
    with dnnc.tune(budget=20) as outcomes, torch.no_grad():
        layer(x)
    assert [len(found.timings) > 8 for found in outcomes if found.config.schedule == "recurrence"] == [True]


def test_tuning_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(dnnc.Error, match="needs a GPU"), dnnc.tune():
        pass


@pytest.mark.gpu
def test_a_backward_pass_is_tuned():
    x = torch.randn(300, 70, device="cuda", requires_grad=True)
    with dnnc.tune() as outcomes:
        dnnc.ops.softmax(x, 1).backward(x.detach())
    assert [found.name for found in outcomes] == ["softmax", "softmax_backward"]


@pytest.mark.gpu
def test_fusion_is_tuned():
    with dnnc.tune() as outcomes:
        check(compiled("%x: f16[256, 256], %w: f16[256, 256]", "%z = mish(%x)  %y = matmul(%z, %w)"))
    assert "cut" in {config.schedule for config in outcomes[0].timings}
